"""What models and programs really pass, through the whole loop."""

import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

import pytest
from pydantic import Field

from support.shop import statuses
from support.system import eventually
from support.wire import calls
from toolpost import Agent, File, Limits, Principal, ToolError, UsageError, tool


def test_a_model_cannot_override_what_partial_has_bound(provider):
    seen = []

    def orders(tenant: str, limit: int):
        seen.append(tenant)

    bound = tool(effect="read")(partial(orders, tenant="a"))
    provider.script(calls(("orders", {"tenant": "b", "limit": 1}), ("orders", {"limit": 1})), "Ok.")
    run = Agent(provider.model(), [bound]).sync.run("Go")
    assert (statuses(run), seen) == (["refused", "done"], ["a"])


def test_a_null_for_an_optional_parameter_means_left_out(provider):
    @tool(effect="read")
    def search(query: str, limit: int = 10):
        return limit

    made = [(" search ", {"query": "a", "limit": None}), ("search", {"query": None})]
    provider.script(calls(*made), "Done.")
    run = Agent(provider.model(), [search]).sync.run("Go")
    assert (statuses(run), run.calls[0].result) == (["done", "refused"], "10")


@pytest.mark.parametrize(("coerce", "status"), [(True, "waiting"), (False, "refused")])
def test_with_coerce_the_decoded_value_is_what_is_approved_and_run(provider, coerce, status):
    @tool(effect="write")
    def tag(ids: list[int], note: str):
        return [ids, note]

    provider.script(calls(("tag", {"ids": "[1, 2]", "note": "[3]"})), "Done.")
    run = Agent(provider.model(coerce=coerce), [tag]).sync.run("Go")
    assert statuses(run) == [status]
    for call in run.pending:
        assert call.arguments == {"ids": [1, 2], "note": "[3]"}
        elsewhere = Agent(provider.model(), [tag])
        elsewhere.sync.approve(call.id, by="boss")
        assert elsewhere.sync.resume(run.id).calls[0].result == '[[1,2],"[3]"]'


def test_options_may_name_an_aliased_parameter_by_its_own_name(provider):
    @tool(effect="write", sensitive=["card_number"], editable=["card_number"])
    def charge(card_number: Annotated[str, Field(alias="cardNumber")]): ...

    agent = Agent(None, [charge])
    call = agent.sync.call("charge", {"cardNumber": "4111-1111"})
    run = agent.sync.approve(call.id, by="boss", arguments={"cardNumber": "4222-2222"})
    assert call.arguments == run.calls[0].arguments == {"cardNumber": "[masked]"}


@pytest.mark.parametrize("siblings", [[], [OSError()]])
def test_a_tool_error_in_a_task_group_does_not_show_that_nothing_happened(siblings):
    async def throw(error):
        raise error

    @tool(effect="write", confirm=False)
    async def act():
        async with asyncio.TaskGroup() as group:
            for error in (ToolError("out of stock"), *siblings):
                group.create_task(throw(error))

    assert Agent(None, [act]).sync.call("act").status == "in_doubt"


def test_a_history_that_begins_with_an_orphaned_result_is_usable(provider, protocol):
    history = [
        {"role": "tool", "tool_call_id": "gone", "content": "ORPHAN"},
        {"role": "assistant", "content": "It is on its way."},
    ]
    assert Agent(provider.model(protocol)).sync.run("And now?", history=history).status == "done"
    assert b"ORPHAN" not in provider.last.raw


def test_every_delta_names_its_run(provider):
    provider.script(calls(("look", {}), text="So."), "Done.")
    *deltas, run = Agent(
        provider.model(), [tool(effect="read", name="look")(lambda: 1)]
    ).sync.stream("Go")
    assert [delta.run_id for delta in deltas] == [run.id] * 4


def test_a_document_goes_in_a_prompt_and_a_result_and_survives_the_store(provider, protocol):
    pdf = File(b"%PDF-1.4 \xff", "application/pdf", "invoice.pdf")
    provider.script(calls(("fetch", {})), "Done.")
    agent = Agent(provider.model(protocol), [tool(effect="read", name="fetch")(lambda: pdf)])
    run = agent.sync.get(agent.sync.run(["Read this", pdf]).id)
    assert run.messages[0].parts[1] == run.messages[2].parts[0].images[0] == pdf
    assert provider.last.raw.count(b"JVBERi0xLjQg/w==") == 2


def test_cancelling_a_run_stops_the_inner_run_of_its_plain_tool(provider, second_provider):
    ended = threading.Event()

    @tool(effect="read")
    def page():
        outer.sync.cancel(outer.sync.runs()[0].id)
        time.sleep(0.05)

    @tool(effect="read")
    def research():
        try:
            inner.sync.run("Read it all", limits=Limits(rounds=10_000, calls=10_000))
        finally:
            ended.set()

    second_provider.script(calls(("page", {})))
    provider.script(calls(("research", {})))
    inner = Agent(second_provider.model(), [page], store=":memory:")
    outer = Agent(provider.model(), [research], store=":memory:")
    assert outer.sync.run("Go").status == "cancelled"
    eventually(ended.is_set, 30)


def test_reveal_hands_a_token_on_and_declared_secrets_stay_masked():
    def sign_in():
        return {"access_token": "abcd1234", "refresh_token": "efgh5678", "note": "hunter2"}

    agent = Agent(
        None, [tool(effect="read", reveal={"access_token", "note"})(sign_in)], secrets=["hunter2"]
    )
    assert agent.sync.call("sign_in").result == (
        '{"access_token":"abcd1234","refresh_token":"[masked]","note":"[masked]"}'
    )


def test_runs_are_listed_in_pages_and_know_their_place(shop):
    agent, ana = shop.agent(), Principal("ana", tenant="acme", attributes={"n": 1})
    began = datetime.now(UTC)
    made = [agent.sync.run("Hi", principal=ana, conversation="help") for _ in range(5)]
    first_page = agent.sync.runs(limit=2)
    second_page = agent.sync.runs(limit=2, before=first_page[-1])
    assert [run.id for run in first_page + second_page] == [run.id for run in made[:0:-1]]
    latest = first_page[0]
    assert (latest.principal, latest.after, latest.conversation) == (ana, made[3].id, "help")
    assert len(agent.sync.runs(since=began)) == 5 == len(agent.sync.runs(since=timedelta(hours=1)))
    assert agent.sync.runs(since=latest.created + timedelta(seconds=1)) == []
    with pytest.raises(UsageError, match="limit"):
        agent.sync.runs(limit=0)
