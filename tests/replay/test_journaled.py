"""What the journal keeps for a replay's sake."""

from toolpost import Agent, Quota, tool
from toolpost.journal.runs.read import events_of
from toolpost.runtime.agent import engine_of


def test_each_verdict_keeps_the_total_that_it_met():
    @tool(effect="read", quotas=[Quota("looks", 2)])
    def look() -> str:
        return "ok"

    agent = Agent(None, [look], store=":memory:")
    runs = [agent.sync.call(look).run_id for _ in range(3)]
    events = [event for run in runs for event in engine_of(agent).read_now(events_of, run)]
    met = [(type(e).__name__, e.draws[0].used) for e in events if hasattr(e, "draws")]
    assert met == [("Started", 0), ("Started", 1), ("Refused", 2)]
