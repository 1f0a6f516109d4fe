"""Values are planted wherever words can go, and then sought in every table and every view."""

import json
import random
import re
from datetime import timedelta

import pytest

from support.wire import calls
from toolpost import Agent, Context, Price, Principal, Quota, ToolError, UsageError, tool
from toolpost.basics.redact import Masker, StreamMasker
from toolpost.journal.claims import quotas
from toolpost.journal.database import tables
from toolpost.journal.index import indexing
from toolpost.journal.reports import listings
from toolpost.journal.reports.audit import audit
from toolpost.journal.reports.pagination import Filters
from toolpost.journal.runs.read import load_run
from toolpost.machine import views
from toolpost.machine.access import Access
from toolpost.replay.file import export
from toolpost.replay.store import StoredRuns
from toolpost.runtime.agent import engine_of

TABLES = set(re.findall(r"CREATE TABLE (\w+) \(", "".join(tables.SCRIPTS)))


def never_delivered(notice):
    raise ConnectionError


def talkative(provider, store, sensitive=()):
    """Each of its hooks, and its tool, repeats the value."""

    def value(ctx):
        return ctx.arguments["value"]

    def check(ctx):
        if ctx.arguments["ending"] == "refused":
            raise ToolError(f"Not for {value(ctx)}")
        return True

    cap = Quota(
        "cap", 5, per=value, amount=lambda ctx: 9 if ctx.arguments["ending"] == "over" else 1
    )

    @tool(
        effect="write",
        check=check,
        key=lambda ctx: [value(ctx), ctx.arguments["ending"]],
        summary=lambda ctx: f"Send to {value(ctx)}",
        quotas=[cap],
        editable={"memo"},
        sensitive=sensitive,
    )
    def send(ctx: Context, value: str, ending: str, memo: str | int = ""):
        """Send."""
        if ending == "declined":
            raise ToolError(f"No {value}")
        if ending in ("settled", "not settled"):
            raise TimeoutError
        return ctx.defer() if ending == "completed" else {"sent": value}

    budget = Quota("b", 9, timedelta(days=1), per=lambda ctx: ctx.principal.attributes.get("mail"))
    return Agent(
        provider.model(price=Price(1, 1)),
        [send],
        store=store,
        instructions=lambda who, deps: f"Help {who.attributes.get('mail')}",
        budgets=[] if sensitive else [budget],
        notify=[never_delivered],
    )


def converse(agent, provider, who, value, typed, seed):
    """One turn for each way in which a call can end, in a seeded order."""
    endings = ["refused", "over", "denied", "edited", "declined", "settled", "not settled"]
    endings += ["completed", "released", "no such tool"]
    random.Random(seed).shuffle(endings)
    for ending in endings:
        name = value if ending == "no such tool" else "send"
        memo = int(value) if value.isdigit() else typed
        made = calls((name, {"value": value, "ending": ending, "memo": memo}))
        provider.script(made, f"About {typed}")
        run = agent.run(f"I am {typed}", principal=who, conversation=who.attributes["chat"])
        id, words = run.calls[0].id, f"It was {typed}."
        if ending == "denied":
            agent.deny(id, by="li", reason=words)
        elif run.pending:
            agent.approve(id, by="li", arguments={"memo": words} if ending == "edited" else None)
        agent.resume(run.id)
        if ending in ("settled", "not settled"):
            agent.settle(id, happened=ending == "settled", result=words, by="li")
        elif ending == "completed":
            agent.complete(id, result=words, by="bank")
        elif ending == "released":
            agent.release(id, by="li", reason=words)
        assert agent.resume(run.id).status == "done"


def every_table(engine):
    def read(transaction):
        rows = [dict(row) for table in TABLES for row in transaction.rows(f"SELECT * FROM {table}")]
        return json.dumps(rows, ensure_ascii=False, default=str)

    return engine.read_now(read)


def index(engine):
    engine.database.write_now(lambda t: indexing.store(t, indexing.read_stale(t, "agent")))


@pytest.mark.parametrize("removal", ["erase", "purge"])
def test_what_is_removed_is_in_no_table(provider, store, removal):
    agent, planted = talkative(provider, store), "plantedword"
    engine = engine_of(agent)
    who = Principal("ana", attributes={"mail": planted, "chat": planted})
    converse(agent.sync, provider, who, planted, planted, seed=1)
    index(engine)
    assert planted in every_table(engine)
    if removal == "erase":
        agent.sync.erase(who)
    else:
        engine.purge(Access.of_whole_store(), before=engine.database.now() + 1)
    index(engine)
    assert planted not in every_table(engine)


@pytest.mark.parametrize(
    ("value", "typed"),
    [
        ("4242424242424242", "4242 4242 4242 4242"),
        ("138-0013-8000", "１３８００１３８０００"),
        ("314", "314"),
        ("李明", "李明"),
        ("ana@example.org", "ana@example.org"),
    ],
)
def test_a_sensitive_value_is_in_no_view(provider, value, typed):
    agent = talkative(provider, ":memory:", sensitive={"value"})
    engine = engine_of(agent)
    converse(
        agent.sync, provider, Principal("ana", attributes={"chat": "c"}), value, typed, len(value)
    )
    runs = engine.read_now(listings.runs, Access.of_whole_store())
    shown = [
        runs,
        [views.run_record(engine.read_now(load_run, run["id"])) for run in runs],
        list(audit(engine.database, Access.of_whole_store(), Filters())),
        engine.read_now(quotas.report, Access.of_whole_store(), None),
        engine.read_now(lambda t: t.column("body", "SELECT body FROM toolpost_notices")),
        json.loads(export(list(StoredRuns(engine.database, Access.of_whole_store())))),
    ]
    for view in shown:
        text = json.dumps(view, ensure_ascii=False)
        for spelling in (value, typed):
            assert not re.search(rf"(?<![\w.-]){re.escape(spelling)}(?![\w+-])", text), text


def test_a_stream_is_masked_as_its_whole_text_is_wherever_it_is_cut():
    masker = Masker(["hunter2-secret"], sensitive=["4242424242424242", "314", "李明"])
    text = (
        "李明: 4242 4242-4242 4242, code 314 (not 93145 or 3141), hunter2-secret; 4242 42 end 314"
    )
    assert masker.known(text).count("[masked]") == 5
    for seed in range(300):
        cuts = sorted(random.Random(seed).sample(range(len(text)), 1 + seed % 40))
        stream = StreamMasker(masker)
        pieces = [stream.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(pieces) + stream.flush() == masker.known(text), cuts


def test_a_secret_in_a_calls_arguments_or_an_edit_is_refused_and_never_altered(versions):
    agent = Agent(
        None, [versions.tool(editable={"order"})], store=versions.store, secrets=["north"]
    )
    with pytest.raises(UsageError, match="secrets"):
        agent.sync.call("refund", '{"order": "4 n\\u006frth road"}')
    call = agent.sync.call("refund", {"order": "A1"})
    with pytest.raises(UsageError, match="secrets"):
        agent.sync.approve(call.id, by="li", arguments={"order": "north"})
