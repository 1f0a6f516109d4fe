import sqlite3
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from support.journal import VALUES, Journal, values_of
from support.machine import apply, exchange, held, new_run, way_to, with_call
from toolpost import Agent, tool
from toolpost.journal.claims import repeats
from toolpost.journal.runs.read import load_state
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import Facts, Peer, needs_claims
from toolpost.machine.calls.identity import Action, idempotency_key_from
from toolpost.machine.calls.quotas import Use
from toolpost.machine.calls.transitions import run_of
from toolpost.runtime.agent import engine_of

KEYED = values_of(key="A1")
ANOTHER = values_of("another")
DRAW = ev.QuotaCharge("refunds", "tenant", Decimal(5), window=60, amount=Decimal(2))
GIVEN = '{"order":"A1"}'


@pytest.fixture
def journal(store):
    return Journal(":memory:" if store.endswith(".db") else store)


def asked(journal, run_id, tool="pay", **options):
    return journal.ask(journal.open(run_id, **options), tool)


def done(journal, call_id, values=VALUES, result="paid", **facts):
    assert journal.judge(call_id, values, **facts) == "running"
    journal.append(run_of(call_id), ev.Returned(call_id, result))
    return call_id


# What is claimed


def test_most_reads_need_no_claims_and_nor_does_another_attempt():
    def are_needed(status, tool, **facts):
        return needs_claims(with_call(status, tool)[1], Facts(effect=None, **facts))

    assert not are_needed("queued", "look")
    assert not are_needed("running", "put")
    assert are_needed("queued", "mail")
    assert are_needed("queued", "look", draws=(DRAW,))
    assert are_needed("queued", "look", action=Action(names=["look"]))


def test_a_call_stands_in_the_way_if_it_may_happen_did_happen_or_was_denied_by_a_person():
    standing = ["queued", "waiting", "approved", "running", "in_doubt", "done", "denied"]
    for status in (*standing, "failed", "refused", "expired", "skipped"):
        assert with_call(status)[1].is_rival == (status in standing)
    state, call = with_call()
    apply(state, ev.Denied(call.id, "again", "call_b_1_1"))
    assert not call.is_rival


def test_a_run_is_flushed_before_its_claims_are_read_only_if_they_depend_on_it():
    assert not repeats.depend_on([ev.Paused()], Facts(effect="write"))
    assert repeats.depend_on([ev.Paused(), held()], Facts(effect="write"))
    assert repeats.depend_on([], Facts(effect="write", draws=(DRAW,)))


def test_direct_calls_can_share_a_turn():
    assert [new_run(turn=turn).turn for turn in (None, "t")] == ["run_a", "t"]


def test_a_write_meets_the_same_writes_of_its_own_conversation_alone(journal):
    first = done(journal, asked(journal, "run_a"))
    done(journal, journal.ask("run_a"), ANOTHER)
    done(journal, journal.ask("run_a", "look"), ANOTHER)
    earlier = Peer(first, "done", True, order=1, arguments=GIVEN, result="paid", own_result="paid")
    earlier = earlier._replace(idempotency_key=idempotency_key_from(first))
    found = journal.claims_on(journal.ask("run_a"))
    assert found.peers[0].started
    earlier = earlier._replace(started=found.peers[0].started)
    assert (found.peers, found.last_write) == ([earlier], 2)
    branch = asked(journal, "run_b", conversation="run_a")
    assert journal.claims_on(branch).peers == [earlier._replace(same_turn=False)]
    assert journal.claims_on(asked(journal, "run_c")).peers == []
    assert not journal.claims_on(branch, ev.Values()).peers


def test_words_are_read_for_the_latest_peer_and_for_those_of_this_turn(journal):
    def done_again(call_id):
        started = [ev.Admitted(call_id, VALUES), ev.Started(call_id, attempt=call_id)]
        journal.append(run_of(call_id), *started, ev.Returned(call_id, "paid"))

    done_again(asked(journal, "run_a"))
    done_again(asked(journal, "run_b", conversation="run_a"))
    done_again(asked(journal, "run_c", conversation="run_a"))
    waiting = asked(journal, "run_d", conversation="run_a")
    journal.append("run_d", held(waiting, VALUES))
    found = journal.claims_on(journal.ask("run_a")).peers
    results = [(1, "paid"), (2, None), (3, "paid"), (0, None)]
    assert [(peer.order, peer.result) for peer in found] == results
    assert waiting not in [peer.id for peer in journal.claims_on(waiting).peers]


def test_a_key_holds_across_conversations_and_shows_its_words_to_its_owner_alone(journal):
    first = asked(journal, "run_a", ("save", {"card": "4111-1111"}))
    journal.judge(first, KEYED)
    own, other = asked(journal, "run_b"), asked(journal, "run_c", principal="li")
    assert journal.claims_on(own, KEYED).key_holders == [Peer(first, "running")]
    journal.append("run_a", ev.Returned(first, "Saved 4111-1111"))
    masked = Peer(
        first,
        "done",
        arguments='{"card":"[masked]"}',
        result="Saved [masked]",
        own_result="Saved [masked]",
    )
    masked = masked._replace(idempotency_key=idempotency_key_from(KEYED.key))
    assert journal.claims_on(own, KEYED).key_holders == [masked]
    assert journal.claims_on(other, KEYED).key_holders == [Peer(first, "done")]


def test_a_peer_with_the_same_key_may_have_other_arguments(journal):
    done(journal, asked(journal, "run_a"), KEYED)
    (peer,) = journal.claims_on(journal.ask("run_a"), values_of("other", key="A1")).peers
    assert peer.same_arguments is False


def test_a_key_outlives_its_runs_words(journal):
    first = done(journal, asked(journal, "run_a", erased=True), KEYED)
    again = asked(journal, "run_b")
    for damage in ("seq = 0", "seq = 2", "seq > 0"):
        journal.execute(f"DELETE FROM toolpost_events WHERE run_id = 'run_a' AND {damage}")
        assert journal.claims_on(again, KEYED).key_holders == [Peer(first, "done")]


def test_a_quota_is_read_with_the_claims(journal):
    done(journal, asked(journal, "run_a"), draws=(DRAW,))
    found = journal.claims_on(asked(journal, "run_b"), draws=(DRAW,))
    assert found.uses == {"refunds": Use(Decimal(2))}


@pytest.mark.parametrize("undoing", ["failed", "released"])
def test_a_write_that_did_not_happen_or_was_undone_frees_what_it_held(journal, undoing):
    first = asked(journal, "run_a")
    journal.judge(first, KEYED)
    released = [ev.Returned(first, "paid"), ev.Released(first, "li")]
    journal.append("run_a", *([ev.Failed(first, "no")] if undoing == "failed" else released))
    assert journal.column("serial", "toolpost_calls") == [None]
    found = journal.claims_on(journal.ask("run_a"), KEYED)
    assert (found.peers, found.key_holders) == ([], [])


def test_a_write_that_turns_out_to_have_happened_takes_its_claims_back(journal):
    def wrongly_settled(run_id):
        call_id = asked(journal, run_id)
        journal.judge(call_id, KEYED)
        journal.append(run_id, ev.Doubted(call_id, "why"), ev.SettledFailed(call_id, "no", "li"))
        return call_id

    first, second = wrongly_settled("run_a"), wrongly_settled("run_b")
    journal.append("run_a", ev.Contradicted(first, "paid"))
    journal.append("run_b", ev.Contradicted(second, "paid"), ev.Paused())
    journal.append("run_b", ev.Released(second, "li"))
    found = journal.claims_on(journal.ask("run_a"), KEYED)
    assert ([each.id for each in found.key_holders], found.last_write) == ([first], 1)


def test_every_call_of_one_append_has_its_claims_brought_up_to_date(journal):
    state = journal(load_state, journal.open())
    read, failed, paid = (f"call_a_1_{position}" for position in (1, 2, 3))
    made = exchange(state, "look", "pay", "pay")
    journal.append("run_a", *made, *way_to("done", read), *way_to("failed", failed))
    assert journal.column("id", "toolpost_attempts") == ["first"]
    late = [ev.Charged(id, Decimal(1)) for id in (read, failed)]
    journal.append("run_a", *late, ev.Admitted(paid, KEYED), ev.Started(paid, "second"))
    assert journal.column("call_id", "toolpost_keys") == [paid]
    assert [call.id for call in journal(repeats.side_effects, state)] == [paid]


def test_a_conversations_side_effects_are_listed_from_every_branch(journal):
    first = done(journal, asked(journal, "run_a"))
    waiting = asked(journal, "run_b", conversation="run_a")
    done(journal, asked(journal, "run_c"))
    state = journal(load_state, "run_a")
    assert [call.id for call in journal(repeats.side_effects, state)] == [first, waiting]


# When two do it at once


def test_of_writes_that_spell_one_key_in_several_ways_at_once_one_starts(journal):
    spellings = ["A1", "a1", "A1 ", " a1", "Ａ１", "A1"]
    racers = [asked(journal, f"run_{n}") for n in range(len(spellings))]
    with ThreadPoolExecutor(len(racers)) as pool:
        ends = list(pool.map(journal.judge, racers, [values_of(key=each) for each in spellings]))
    assert ends.count("running") == 1


def test_of_the_same_keyless_write_in_concurrent_turns_one_starts(journal):
    racers = [asked(journal, f"run_{n}", conversation="run_0") for n in range(6)]
    with ThreadPoolExecutor(len(racers)) as pool:
        assert sorted(pool.map(journal.judge, racers)) == ["refused"] * 5 + ["running"]


def test_verdicts_take_turns_by_conversation():
    class Recording(list):
        serialise = list.append

    names = Recording()
    for run_id, conversation in (("run_a", "run_a"), ("run_b", "run_a"), ("run_c", "run_c")):
        repeats.lock_claims(names, new_run(run_id, conversation=conversation), Facts(effect=None))
    assert names[0] == names[1] != names[2]


# Before a write runs


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_started_is_synced_to_disk_before_the_tool_runs(monkeypatch, effect):
    """SQLite syncs its log at a commit only under `synchronous = FULL`."""
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    @tool(effect=effect, confirm=False)
    def pay():
        statements.append("the tool runs")
        if statements.count("the tool runs") == 1:
            raise TimeoutError  # so that an idempotent call is started a second time

    monkeypatch.setattr(sqlite3, "connect", traced)
    Agent(None, [pay], store="runs.db").sync.call(pay)

    mode, is_starting, is_on_disk, runs = None, False, False, []
    for statement in statements:
        if statement.startswith("PRAGMA synchronous"):
            mode = statement.split()[-1]
        elif '"type":"started"' in statement:
            is_starting = True
        elif statement == "COMMIT" and is_starting:
            is_starting, is_on_disk = False, mode == "FULL"
        elif statement == "the tool runs":
            runs.append(is_on_disk)
            is_on_disk = False
    assert runs == [True] * (2 if effect == "idempotent" else 1)


def test_an_approval_does_not_cover_other_arguments(store):
    paid = []

    @tool(effect="write")
    def pay(amount: int):
        paid.append(amount)

    agent = Agent(None, [pay], store=store)
    call = agent.sync.call(pay, {"amount": 1234567890123456789})
    agent.sync.approve(call.id, by="boss")
    altered = "UPDATE toolpost_events SET body = replace(body, '1234567890123456789', '9')"
    engine_of(agent).database.write_now(lambda transaction: transaction.execute(altered))
    (call,) = agent.sync.resume(call.run_id).calls
    assert (call.arguments, call.status, paid) == ({"amount": 9}, "waiting", [])
