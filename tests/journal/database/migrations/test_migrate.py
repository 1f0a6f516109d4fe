"""Stores that each release wrote open and go on. tests/fixtures/freeze.py made them."""

import json
import queue
import sqlite3
from contextlib import closing
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from mcp import Client
from procrastinate.schema import SchemaManager

from fixtures import ledger, tenants
from fixtures.freeze import ANA, mail, pay, ship, summary_of
from fixtures.tenants import BO, MO, transfer_of
from support.provider import Provider
from support.shop import statuses
from support.system import toolpost
from support.wire import calls
from toolpost import ForbiddenError, Limits, Principal, StoreError, UsageError, tool, worker
from toolpost.journal.database.migrations import migrate
from toolpost.journal.reports import costs, listings
from toolpost.journal.reports.audit import audit
from toolpost.journal.reports.pagination import Filters
from toolpost.journal.runs import leases
from toolpost.journal.store import open_store
from toolpost.machine.access import Access
from toolpost.mcp.server import Caller, ToolServer
from toolpost.runtime.agent import engine_of

CARD = "4111 1111 1111 1234"


class OldStore:
    """A frozen store, loaded. Its runs go by the names that freeze.py gave them."""

    def __init__(self, kind, request, folder, provider):
        kind, self.format = kind.split("-")
        frozen = Path(ledger.__file__).parent / f"format-{self.format}"
        self.is_postgres = kind == "postgres"
        self.provider = provider
        self.reported = json.loads((frozen / f"{kind}.json").read_bytes())
        self.ids = self.reported["ids"]
        if self.is_postgres:
            self.location = request.getfixturevalue("postgres").database(migrated=False)
            self.execute(SchemaManager.get_schema())
        else:
            self.location = str(folder / "runs.db")
        self.execute((frozen / f"{kind}.sql").read_text(encoding="utf-8"))
        self.execute("UPDATE toolpost_runs SET lease_until = 0")  # whatever this clock says
        self.agent = ledger.make_agent(provider.url, self.location)
        self.sync, self.engine = self.agent.sync, engine_of(self.agent)

    def execute(self, script):
        if self.is_postgres:
            with psycopg.connect(self.location) as connection:
                connection.execute(script)
        else:
            with closing(sqlite3.connect(self.location)) as connection:
                connection.executescript(script)

    def upgrade(self):
        """SQLite needs no step of its own."""
        if self.is_postgres:
            worker.migrate(open_store(self.location).database)
        return self

    def get(self, name):
        return self.sync.get(self.ids[name])

    def call_id(self, name, position=0):
        return self.get(name).calls[position].id

    def resume(self, name, *made, **options):
        self.script(made)
        return self.sync.resume(self.ids[name], **options)

    def start(self, *made, after=None):
        self.script(made)
        return self.sync.run("Again", principal=ANA, after=self.ids.get(after))

    def script(self, made):
        self.provider.script(*([calls(*made)] if made else []), "Done.")


@pytest.fixture(scope="module", params=["sqlite-1", "postgres-1", "sqlite-2", "postgres-2"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model():
    yield (made := Provider())
    made.close()


@pytest.fixture(scope="module")
def old(kind, request, tmp_path_factory, model):
    """An upgraded store that tests share, so each moves only runs of its own."""
    return OldStore(kind, request, tmp_path_factory.mktemp("old"), model).upgrade()


@pytest.fixture
def fresh(kind, request, tmp_path, model):
    """A store of the test's own, still in its old format."""
    return OldStore(kind, request, tmp_path, model)


@pytest.fixture(autouse=True)
def nothing_done():
    ledger.done.clear()


# What was stored reads as it did


def test_runs_calls_and_costs_read_as_the_release_reported_them(fresh):
    fresh.upgrade()
    assert {name: summary_of(fresh.get(name)) for name in fresh.ids} == fresh.reported["runs"]

    records = {
        record["id"]: record
        for record in audit(fresh.engine.database, Access.of_whole_store(), Filters())
    }
    assert len(records) == len(fresh.reported["audit"])
    for before in fresh.reported["audit"]:
        if before["status"] not in ("waiting", "approved", "deferred"):
            before["expires"] = None  # the release went on showing a deadline that had no meaning
        if before["result"] == "verify did 314":  # the release left a short sensitive value bare
            before["result"] = "verify did [masked]"
        if (before["result"] or "").startswith("A person changed"):  # now told to the model alone
            before["result"] = before["result"].partition("\n")[2]
        assert {name: records[before["id"]][name] for name in before} == before

    totals = fresh.engine.read_now(
        costs.totals, Access.of_whole_store(), ["day", "model", "tool", "principal"]
    )
    for before, total in zip(fresh.reported["costs"], totals, strict=True):
        before["calls"] += before["tool"] == "look"  # a release had no row for a crashed read
        before |= {name: Decimal(before[name] or 0) for name in ("model_cost", "tool_cost")}
        now = asdict(total) | total.group
        assert {name: now[name] for name in before} == before


def test_the_old_runs_belong_to_the_tenant_with_no_name(old):
    assert old.sync.get(old.ids["paid"], ANA).principal == ANA
    assert old.sync.runs(principal=Principal("ana", tenant="acme")) == []


def test_a_list_of_tools_is_stored_once(old):
    def bodies(transaction, table):
        return transaction.column("body", f"SELECT body FROM toolpost_{table}")

    toolsets = old.engine.read_now(bodies, "toolsets")
    assert len(set(toolsets)) == len(toolsets)
    assert not any("Pay an order." in body for body in old.engine.read_now(bodies, "events"))


def test_a_sensitive_value_is_masked_in_every_turn_and_branch(old):
    rows = old.engine.read_now(listings.runs, Access.of_whole_store())
    titles = {row["id"]: row["title"] for row in rows}
    assert titles[old.ids["card told"]].startswith("My card is ")
    assert CARD not in str(titles)
    assert CARD not in str(old.get("card saved").calls)


# Approvals


def test_waiting_calls_can_be_decided(old):
    payment, shipment = old.get("waiting").pending
    old.sync.approve(payment.id, by="boss")
    old.sync.deny(shipment.id, by="boss")
    assert statuses(old.resume("waiting")) == ["done", "denied"]
    assert ledger.done == [("pay", "waiting")]


def test_a_waiting_call_keeps_its_approver(old):
    call_id = old.call_id("waiting for finance")
    with pytest.raises(ForbiddenError):
        old.sync.approve(call_id, by="boss")
    old.sync.approve(call_id, by=Principal("li", {"finance"}))
    assert statuses(old.resume("waiting for finance")) == ["done"]


def test_an_approved_call_runs_once_and_is_charged(old):
    run = old.resume("approved")
    assert (run.text, run.cost.tools) == ("Done.", Decimal("0.75"))
    assert ledger.done == [("pay", "approved")]


def test_the_twin_of_an_approved_call_is_a_repeat(old):
    first, second = old.resume("approved twins").calls
    assert (second.repeat_of, ledger.done) == (first.id, [("ship", "twin")])


@pytest.mark.parametrize("name", ledger.DEFINITIONS)
def test_an_approval_outlives_new_ways_of_describing_its_tool(old, name):
    (call,) = old.resume(name).calls
    no_longer_fits = old.format == "1" and name in ("with_aliased_parameter", "with_keyword")
    was_refused = name == "with_aliased_parameter"  # by format 2, which offered the alias
    if no_longer_fits or was_refused:  # format 1 offered a bound parameter, and no alias
        assert (call.status in ("refused", "waiting"), ledger.done) == (True, [])
    else:
        assert (call.status, len(ledger.done)) == ("done", 1)


def test_an_approved_call_that_no_longer_fits_is_refused(fresh):
    @tool(effect="write")
    def ship(order: str, carrier: str):
        """Ship an order, and charge for it."""

    agent = ledger.make_agent(fresh.provider.url, fresh.upgrade().location, [ship])
    fresh.script([])
    call = agent.sync.resume(fresh.ids["approved twins"]).calls[0]
    assert (call.status, "changed" in call.result) == ("refused", True)


def test_a_denial_stands_for_the_rest_of_its_run(old):
    first, second = old.resume("denied", ship("denied")).calls
    assert (second.status, second.repeat_of) == ("denied", first.id)
    assert "Too soon" in second.result


def test_a_run_with_its_own_deps_still_needs_them(old):
    with pytest.raises(UsageError, match="own deps"):
        old.resume("own deps")
    assert statuses(old.resume("own deps", deps="its own")) == ["done"]


# Crashes and doubt


def test_a_write_that_crashed_is_in_doubt_until_it_is_settled(old):
    assert old.resume("crashed").status == "in_doubt"
    assert statuses(old.start(pay("crashed"))) == ["refused"]
    old.sync.settle(old.call_id("crashed"), happened=True, by="boss")
    assert (old.resume("crashed").status, ledger.done) == ("done", [])


def test_an_attempt_that_a_process_vouched_for_is_not_taken_for_dead(old):
    assert old.engine.read_now(leases.liveness, old.call_id("crashed")) != "over"
    assert old.engine.read_now(leases.liveness, old.call_id("keyless in doubt")) == "over"


@pytest.mark.parametrize("name", ["crashed read", "crashed idempotent"])
def test_other_calls_that_crashed_are_tried_again(old, name):
    assert statuses(old.resume(name)) == ["denied", "done"]
    assert [given for _, given in ledger.done] == [name]


def test_a_call_in_doubt_holds_its_key_until_it_did_not_happen(old):
    assert statuses(old.start(pay("raises in doubt"))) == ["refused"]
    old.sync.settle(old.call_id("in doubt"), happened=False, by="boss")
    assert old.resume("in doubt").status == "done"
    assert statuses(old.start(pay("raises in doubt"))) == ["waiting"]


def test_a_keyless_write_that_is_settled_as_done_is_a_repeat(old):
    old.sync.settle(old.call_id("keyless in doubt"), happened=True, by="boss")
    first, second = old.resume("keyless in doubt", mail("raises keyless")).calls
    assert (second.repeat_of, ledger.done) == (first.id, [])


def test_stopped_and_failed_runs_go_on_and_cancelled_ones_do_not(old):
    for name in ("stopped", "failed", "truncated"):
        assert old.resume(name, limits=Limits()).status == "done"
    assert old.resume("cancelled", limits=Limits()).status == "cancelled"


# Repeats


@pytest.mark.parametrize(
    ("name", "made"),
    [
        ("paid", pay("paid")),
        ("settled done", pay("raises settled done")),
        ("late", ("slow", {"order": "late"})),
    ],
)
def test_the_key_of_a_finished_write_still_holds(old, name, made):
    (call,) = old.start(made).calls
    earlier = old.get(name).calls[-1]
    assert (call.repeat_of, ledger.done) == (earlier.id, [])
    assert earlier.result in call.result


def test_the_key_of_a_write_that_did_not_happen_is_free(old):
    assert statuses(old.start(pay("raises settled failed"))) == ["waiting"]


def test_a_write_of_an_earlier_turn_or_another_branch_needs_a_person(old):
    for name, to in (("first turn", "first"), ("branch", "branch")):
        (call,) = old.start(mail(to), after="second turn").pending
        assert call.repeat_of == old.call_id(name)
    assert ledger.done == []


def test_a_repeat_that_a_person_was_shown_is_not_asked_about_again(fresh):
    fresh.upgrade().sync.approve(fresh.call_id("asked again"), by="boss")
    assert [fresh.resume(name).status for name in ("asked again", "approved again")] == ["done"] * 2
    assert ledger.done == [("mail", "first"), ("mail", "branch")]


def test_finished_writes_are_recognised_however_their_tools_are_now_described(old):
    before = old.get("definitions done").calls
    as_now_offered = ledger.DEFINITIONS | {"with_aliased_parameter": {"orderId": "D4"}}
    again = old.start(*as_now_offered.items(), after="definitions done").calls
    assert [call.repeat_of for call in again] == [
        call.id if call.status == "done" else None for call in before
    ]


@pytest.mark.parametrize(
    ("name", "made"), [("mailed, then waiting", mail("once")), ("older branch", ship("last"))]
)
def test_the_latest_write_of_a_run_is_a_plain_repeat(old, name, made):
    old.sync.deny(old.call_id(name, 1), by="boss")
    first, _, again = old.resume(name, made).calls
    assert (again.status, again.repeat_of, ledger.done) == ("done", first.id, [])


def test_a_start_key_gives_its_run(old):
    run = old.sync.run("keyed start", principal=ANA, key="first message", tools=[])
    assert run.id == old.ids["keyed start"]


async def test_an_mcp_client_that_asks_again_gets_its_pending_call(old):
    call_id = (await old.agent.get(old.ids["mcp waiting"])).pending[0].id
    async with Client(ToolServer(old.engine, lambda _: Caller(ANA)).server) as client:
        assert call_id in (await client.call_tool(*pay("mcp"))).content[0].text
        await old.agent.approve(call_id, by="boss")
        assert (await client.call_tool(*pay("mcp"))).content[0].text == "pay did mcp"
    assert ledger.done == [("pay", "mcp")]


# What format 2 added


@pytest.fixture
def acme(fresh):
    if fresh.format == "1":
        pytest.skip("format 1 had no tenants")
    return tenants.make_agent(fresh.provider.url, fresh.upgrade().location).sync


def test_every_key_is_kept_and_knows_its_arguments_and_its_spelling(acme):
    def status(*made, **options):
        call = acme.call(*transfer_of(*made, **options), BO)
        return call.status, call.repeat_of is not None

    assert status("INV-1") == status("purged") == status("INV-7") == ("done", True)
    assert status("INV-1", 11) == status("deferred INV-3") == ("refused", True)
    assert status("inv-1") == ("waiting", True)
    assert ledger.done == []
    assert status("INV-4") == ("done", False)


def test_a_call_in_doubt_keeps_the_idempotency_key_that_it_was_sent_with(fresh, acme):
    in_doubt, not_sent = fresh.get("transfer in doubt").calls + fresh.get("not sent").calls
    assert in_doubt.idempotency_key == in_doubt.id
    assert acme.call(*transfer_of("raises INV-5"), BO).idempotency_key == not_sent.id


def test_a_rename_or_a_new_parameter_in_the_same_deploy_forgets_no_write(fresh, acme):
    @tool(effect="write", confirm=False, key=lambda ctx: ctx.arguments["invoice"])
    def pay_invoice(invoice: str):
        """Pay an invoice."""

    @tool(effect="write", confirm=False, name="mail")
    def longer_mail(to: str, copies: int = 1):
        """Send a letter."""

    agent = tenants.make_agent(fresh.provider.url, fresh.location, [pay_invoice, longer_mail]).sync
    for invoice in ("INV-1", "purged"):
        assert agent.call("pay_invoice", {"invoice": invoice}, BO).status == "waiting"
    assert agent.call(*mail("raises named"), BO, conversation="ticket").status == "refused"
    assert agent.call(*mail("imported"), BO, conversation="imported").status == "waiting"


def test_approvals_edits_and_deferrals_go_on(fresh, acme):
    acme.approve(fresh.call_id("endorsed"), by=MO)
    assert statuses(acme.resume(fresh.ids["endorsed"])) == ["done"]
    for amount, status in ((9, "done"), (7, "done"), (8, "refused")):
        assert acme.call("credit", {"order": "C2", "amount": amount}, BO).status == status
    assert statuses(acme.complete(fresh.call_id("deferred"), result="Paid.", by="bank")) == ["done"]
    assert ledger.done == [("credit", "C1")]


def test_an_undelivered_notice_is_delivered(fresh, acme):
    fresh.execute("UPDATE toolpost_notices SET due = 0")
    inbox = queue.SimpleQueue()
    agent = tenants.make_agent(fresh.provider.url, fresh.location, notify=[inbox.put])
    engine_of(agent).changed()
    assert inbox.get(timeout=30).call.id == fresh.call_id("undelivered")


# The migration itself

DAMAGES = {
    "first turn": "UPDATE toolpost_events SET body = '5' WHERE seq = 1",
    "paid": "UPDATE toolpost_events SET body = '{' WHERE seq = 3",
    "approved": "DELETE FROM toolpost_events WHERE seq = 3",
    "denied": "DELETE FROM toolpost_events WHERE seq > 0",
    "in doubt": "UPDATE toolpost_events SET body = '[]' WHERE seq = 4",
}


def test_damaged_runs_are_kept_and_stop_nothing_else(fresh, caplog):
    for name, damage in DAMAGES.items():
        fresh.execute(f"{damage} AND run_id = '{fresh.ids[name]}'")
    fresh.upgrade()
    assert statuses(fresh.resume("approved twins")) == ["done", "done"]
    assert all(fresh.ids[name] in caplog.text for name in DAMAGES)
    with pytest.raises(StoreError, match="damaged"):
        fresh.resume("approved")
    assert fresh.start(pay("paid")).calls[0].repeat_of
    own = [each for each in fresh.reported["audit"] if each["agent"] != "agent"]
    others = {each["run_id"] for each in own}
    assert len(fresh.sync.runs()) == len(fresh.ids) + 1 - len(DAMAGES) - len(others)

    totals = fresh.engine.read_now(
        costs.totals, Access.of_whole_store(agent="agent"), ["day", "principal"]
    )
    spent_before = sum(
        Decimal(total["tool_cost"])
        for total in fresh.reported["costs"]
        if total["principal"] == "ana"
    )
    assert sum(total.tool_cost for total in totals) == spent_before
    assert {total.group["principal"] for total in totals} == {"ana"}


def test_a_migration_that_fails_halfway_changes_nothing(fresh, monkeypatch):
    def convert_and_fail(transaction, version, convert=migrate.convert_runs):
        convert(transaction, version)
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="disk is full"):
        patch.setattr(migrate, "convert_runs", convert_and_fail)
        fresh.upgrade().get("approved")
    fresh.execute(
        {"1": "SELECT epoch FROM toolpost_runs", "2": "SELECT identity FROM toolpost_calls"}[
            fresh.format
        ]
    )
    assert statuses(fresh.upgrade().upgrade().resume("approved")) == ["done"]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO toolpost_runs (id, epoch) VALUES ('run_1', 1)",
        "UPDATE toolpost_runs SET epoch = epoch + 1",
        "UPDATE toolpost_runs SET head = head + 1 WHERE epoch = coalesce(NULL, epoch)",
    ],
    ids=["start", "take", "append"],
)
def test_a_process_of_the_release_can_no_longer_write(old, statement):
    """Each statement names the column that the release's own does."""
    old.get("paid")
    with pytest.raises((sqlite3.OperationalError, psycopg.errors.UndefinedColumn), match="epoch"):
        old.execute(statement)


def test_a_process_of_format_2_can_no_longer_write_a_call(old):
    old.get("paid")
    with pytest.raises(
        (sqlite3.OperationalError, psycopg.errors.UndefinedColumn), match="identity"
    ):
        old.execute("UPDATE toolpost_calls SET identity = NULL")


def test_postgresql_asks_to_be_migrated(postgres, request, tmp_path, model):
    store = OldStore("postgres-1", request, tmp_path, model)
    with pytest.raises(StoreError, match=r"older format 1.*toolpost migrate"):
        store.get("paid")
    toolpost("migrate", "--store", store.location)
    assert store.get("paid").status == "done"
