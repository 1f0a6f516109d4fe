"""Results that come later, on both databases."""

import pytest
from pydantic import BaseModel

from support.shop import LOOKUP, REFUND, by_order, statuses
from support.wire import calls
from toolpost import Agent, ConflictError, Context, UsageError, tool


def later(ctx):
    return ctx.defer(seconds=100)


def test_a_deferred_call_holds_no_process_and_is_completed_elsewhere(shop, provider):
    run = shop.waiting(shop.agent(later, confirm=False), REFUND, LOOKUP)
    assert statuses(run) == ["deferred", "queued"]
    elsewhere = shop.agent(later, confirm=False)
    assert elsewhere.sync.resume(run.id).status == "waiting"
    for _ in range(2):  # webhooks are sent more than once
        elsewhere.sync.complete(run.pending[0].id, result={"payout": "p1"}, by="bank")
    with pytest.raises(ConflictError, match="already completed by bank"):
        elsewhere.sync.complete(run.pending[0].id, error="It bounced.", by="bank")
    assert elsewhere.sync.resume(run.id).status == "done"
    assert (provider.last.results, len(shop.paid)) == (['{"payout":"p1"}', "delivered"], 1)


def test_an_error_means_that_nothing_happened_so_the_key_is_free(shop):
    agent = shop.agent(later, confirm=False, key=by_order)
    (call,) = shop.waiting(agent).pending
    assert statuses(agent.sync.run("Again")) == ["refused"]
    assert statuses(agent.sync.complete(call.id, error="No such account.", by="bank")) == ["failed"]
    assert statuses(agent.sync.run("Again")) == ["deferred"]


def test_the_completion_may_come_before_the_tool_has_returned(shop, provider):
    def body(ctx):
        shop.agent().sync.complete(ctx.call_id, result="early", by="bank")
        return later(ctx)

    provider.by_results({0: calls(REFUND)})
    run = shop.agent(body, confirm=False).sync.run("Go")
    assert (run.status, provider.last.results) == ("done", ["early"])


@pytest.mark.parametrize(("effect", "status"), [("write", "in_doubt"), ("read", "failed")])
def test_past_its_time_a_write_is_in_doubt_and_a_read_has_failed(shop, clock, effect, status):
    agent = shop.agent(later, effect=effect, confirm=False)
    run = shop.waiting(agent)
    clock.ahead = 101
    assert statuses(agent.sync.resume(run.id)) == [status]
    if effect == "write":
        assert statuses(agent.sync.complete(run.calls[0].id, result="late", by="bank")) == ["done"]


def test_a_call_that_is_not_deferred_cannot_be_completed(shop):
    agent = shop.agent()
    (call,) = shop.waiting(agent).pending
    with pytest.raises(ConflictError, match="not deferred: it is waiting"):
        agent.sync.complete(call.id, result="paid", by="bank")
    with pytest.raises(UsageError, match="not both"):
        agent.sync.complete(call.id, result="paid", error="no", by="bank")
    assert agent.sync.get(call.run_id).pending == [call]


def test_a_late_result_passes_the_tools_filter_and_the_masks(store):
    class Payout(BaseModel):
        reference: str

    @tool(effect="write", confirm=False)
    def pay_out(ctx: Context) -> Payout:
        return later(ctx)

    agent = Agent(None, [pay_out], store=store, secrets=["hunter2-secret"])
    call = agent.sync.call("pay_out")
    with pytest.raises(UsageError, match="does not fit"):
        agent.sync.complete(call.id, result={"iban": "DE00"}, by="bank")
    result = {"reference": "hunter2-secret", "iban": "DE00"}
    run = agent.sync.complete(call.id, result=result, by="bank")
    assert run.calls[0].result == '{"reference":"[masked]"}'
