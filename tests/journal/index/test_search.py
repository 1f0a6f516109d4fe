import time
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from support.wire import calls
from toolpost import Agent, Price, Principal, tool
from toolpost.journal.index import daily_costs, indexing, search
from toolpost.journal.reports import costs
from toolpost.journal.reports.pagination import Filters
from toolpost.machine.access import OPERATOR, Access
from toolpost.runtime.agent import engine_of

ANA, BO = Principal("ana", tenant="acme"), Principal("bo", tenant="acme")
FINANCE = Principal("li", {"finance"}, tenant="acme")
ROOT = Principal("root", {OPERATOR})


@tool(effect="read", sensitive={"card"})
def lookup(order: str, card: str = "") -> str:
    return "delivered"


@tool(effect="write", approver="finance", cost="0.1")
def refund(order: str) -> str:
    return "paid as TX-77"


class Desk:
    def __init__(self, provider, store):
        self.provider = provider
        self.agent = Agent(provider.model(price=Price(3, 15)), [lookup, refund], store=store)
        self.engine = engine_of(self.agent)

    def ask(self, who, prompt, *made, **options):
        self.provider.script(*([calls(*made)] if made else []), "Done.")
        return self.agent.sync.run(prompt, principal=who, **options)

    def stale(self):
        return self.engine.read_now(indexing.read_stale, self.agent.name)

    def store(self, entries):
        self.engine.database.write_now(lambda t: indexing.store(t, entries))

    def page(self, query, who, start=None, size=50, **filters):
        if entries := self.stale():
            self.store(entries)
        access = Access.of_visitor(who, self.agent.name)
        return self.engine.read_now(query, access, Filters(**filters), start, size)

    def runs(self, who=ROOT, **filters):
        return [found.run.id for found in self.page(search.runs, who, **filters).items]

    def calls(self, query, who, **filters):
        return [call.id for _, call in self.page(query, who, **filters).items]

    def rows(self, table):
        return self.engine.read_now(lambda t: t.rows(f"SELECT * FROM toolpost_{table}"))


@pytest.fixture
def desk(provider, store):
    return Desk(provider, store)


def test_runs_are_found_by_words_tool_person_and_date(desk):
    teapot = desk.ask(ANA, "茶壶碎了，请退款", ("refund", {"order": "A1001"})).id
    between = time.time()
    parcel = desk.ask(BO, "Where is my Parcel?", ("lookup", {"order": "ORD-1001-7"})).id
    expected = {
        "a1001": [teapot],
        "Ａ１００１": [teapot],
        "1001": [parcel, teapot],
        "ord-1001-7": [parcel],
        "茶壶": [teapot],
        "壶茶": [],
        "parcel 1001": [parcel],
        "parcel 茶壶": [],
        "100": [],
        "%": [],
        "\0\ud800": [],
    }
    assert {text: desk.runs(text=text) for text in expected} == expected
    assert desk.runs(tool="refund") == desk.runs(principal="ana") == [teapot]
    assert desk.runs(until=between) == desk.runs(status="waiting", text="1001") == [teapot]
    assert desk.runs(since=between, text="1001") == [parcel]

    desk.agent.sync.approve(desk.agent.sync.get(teapot).pending[0].id, by=FINANCE)
    desk.agent.sync.resume(teapot)
    assert desk.runs(text="TX-77") == [teapot]


def test_search_matches_nothing_that_its_reader_may_not_see(desk):
    made = [("lookup", {"order": "PRIVATE9"}), ("refund", {"order": "A1"})]
    run = desk.ask(ANA, "Refund please", *made)
    assert desk.runs(ANA, text="PRIVATE9") == [run.id]
    strangers = [BO, FINANCE, Principal("ana", {OPERATOR, "finance"}, tenant="other")]
    assert [desk.runs(who, text="refund") for who in strangers] == [[], [], []]
    assert desk.runs(strangers[2], tenant="acme") == []
    assert desk.calls(search.pending, strangers[2]) == []
    assert desk.calls(search.pending, FINANCE, text="please A1") == [run.pending[0].id]
    assert desk.calls(search.pending, FINANCE, text="PRIVATE9") == []


def test_a_value_stops_matching_once_a_later_turn_shows_it_to_be_sensitive(desk):
    first = desk.ask(ANA, "My card is 62220202")
    assert desk.runs(text="62220202") == [first.id]
    desk.ask(ANA, "Use it", ("lookup", {"order": "A1", "card": "62220202"}), after=first)
    assert desk.runs(text="62220202") == desk.runs(text="masked") == []


def test_pages_give_every_match_once_and_decisions_belong_to_their_maker(desk):
    runs = [
        desk.ask(ANA, "退款" if n % 2 else "款退", ("refund", {"order": "A"})) for n in range(9)
    ]
    for run in runs:
        desk.agent.sync.deny(run.pending[0].id, by=FINANCE)
    wanted = runs[1::2][::-1]
    for query, who, id_of in (
        (search.runs, ANA, lambda found: found.run.id),
        (search.decided, FINANCE, lambda found: found[0].run.id),
    ):
        page = desk.page(query, who, size=3, text="退款")
        rest = desk.page(query, who, start=page.next, size=3, text="退款")
        assert [id_of(item) for item in page.items + rest.items] == [run.id for run in wanted]
        assert rest.next is None
    assert desk.calls(search.decided, Principal("li", {OPERATOR})) == []


def test_booked_spending_equals_the_report_through_changes_erasure_and_purging(desk):
    def check():
        desk.runs()
        assert desk.stale() == []
        for access in (Access.of_whole_store(), Access.of_owner(BO)):
            booked = Counter()
            for item in desk.engine.read_now(daily_costs.by_day, access, 0):
                day = datetime.fromtimestamp(item.day * daily_costs.DAY, UTC).date().isoformat()
                booked[day] += Decimal(item.cost)
            report = desk.engine.read_now(costs.totals, access, ["day"])
            assert booked == {t.group["day"]: t.model_cost + t.tool_cost for t in report}
        return bool(report)

    runs = [desk.ask(who, "Refund", ("refund", {"order": "A1"})) for who in (ANA, BO)]
    assert check()
    for run in runs:
        desk.agent.sync.approve(run.pending[0].id, by=FINANCE)
        entries = desk.stale()
        desk.store(entries)
        desk.store(entries)  # as a second server would
        desk.agent.sync.resume(run.id)
        assert check()
    desk.agent.sync.erase(BO)
    assert check()
    desk.engine.purge(Access.of_whole_store(), time.time() + 1)
    assert not check()
    assert [desk.rows(name) for name in ("words", "deciders", "indexed", "spending")] == [[]] * 4


def test_words_that_were_read_before_an_erasure_are_not_stored_after_it(desk):
    desk.ask(ANA, "zanzibar")
    entries = desk.stale()
    desk.store(entries)
    assert "zanzibar" in {row["word"] for row in desk.rows("words")}
    desk.agent.sync.erase(ANA)
    desk.store(entries)
    assert "zanzibar" not in {row["word"] for row in desk.rows("words")}
