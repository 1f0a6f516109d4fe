"""A write is the same write, and a pending call is judged afresh, across deploys."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import pytest

from support.deploys import by_order
from support.system import eventually
from support.wire import calls
from toolpost import Agent, ConflictError, Limits, Principal, UsageError, tool
from toolpost.journal.reports import listings
from toolpost.journal.store import open_store
from toolpost.machine import deploys
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of
from toolpost.runtime.engine import UnavailableError

A1 = {"order": "A1"}
KEYED = {"key": by_order, "confirm": False}
SUPPORT, FINANCE = Principal("li", {"support"}), Principal("mo", {"finance"})


def inbox(store):
    page = engine_of(Agent(None, store=store)).read_now(listings.pending, Access.of_whole_store())
    return [call.id for _, call in page.items]


# What a write is


def test_a_key_that_a_vanished_tool_holds_is_put_to_a_person(versions):
    old = versions.deploy(**KEYED)
    first = old.call("refund", A1)
    new = versions.deploy(name="refund_order", **KEYED)
    again = new.call("refund_order", A1)
    assert (again.status, again.repeat_of, "renamed" in again.note) == ("waiting", first.id, True)
    assert new.call("refund_order", {"order": "A2"}).status == "done"
    assert old.call("refund", {"order": "A2"}).status == "waiting"  # it still runs beside the new
    new.approve(again.id, by="li")
    assert new.resume(again.run_id).calls[0].status == "done"


def test_tools_that_the_agent_has_had_together_keep_their_keys_apart(versions):
    versions.deploy(versions.tool(name="ship", **KEYED), **KEYED).call("refund", A1)
    assert versions.deploy(name="ship", **KEYED).call("ship", A1).status == "done"


def test_formerly_gives_a_tool_the_old_names_keys_calls_and_idempotency_keys(versions):
    old = versions.deploy(key=by_order)
    paid, waiting = old.call("refund", A1), old.call("refund", {"order": "A2"})
    old.approve(paid.id, by="li")
    old.resume(paid.run_id)
    new = versions.deploy(name="refund_order", formerly=["refund"], key=by_order)
    again = new.call("refund_order", A1)
    assert (again.status, again.repeat_of) == ("done", paid.id)
    new.approve(waiting.id, by="li")
    new.resume(waiting.run_id)
    assert versions.paid == [("A1", paid.idempotency_key), ("A2", waiting.idempotency_key)]


def test_a_former_name_belongs_to_one_tool_and_its_order_matters(versions):
    with pytest.raises(UsageError, match="'refund' is claimed twice"):
        versions.deploy(versions.tool(name="other", formerly=["refund"]))
    with pytest.raises(UsageError, match="oldest first"):
        versions.tool(formerly={"a", "b"})


@pytest.mark.parametrize(
    ("first", "again"), [("A1", "a1"), ("A1", " A1\t"), ("Ａ１", "A1"), (7, "7")]
)
def test_a_key_in_another_spelling_is_put_to_a_person(versions, first, again):
    agent = versions.deploy(**KEYED)
    ends = [agent.call("refund", {"order": order}).status for order in (first, again, "B1")]
    assert ends == ["done", "waiting", "done"]


def test_a_held_key_with_no_folded_form_is_still_found_in_capitals(versions):
    agent = versions.deploy(**KEYED)
    agent.call("refund", A1)
    with_no_folded_form = (
        "UPDATE toolpost_keys SET folded_key = NULL"  # as a migration can leave it
    )
    open_store(versions.store).database.write_now(lambda t: t.execute(with_no_folded_form))
    assert agent.call("refund", {"order": "a1"}).status == "waiting"


def test_an_editor_does_not_approve_a_repeat_that_they_were_not_shown(versions):
    agent = versions.deploy(key=by_order, editable={"amount"})
    first, second = (agent.call("refund", {"order": each, "amount": 9}) for each in ("A1", "a1"))
    agent.approve(first.id, by="li")
    agent.resume(first.run_id)
    (edited,) = agent.approve(second.id, by="li", arguments={"amount": 5}).calls
    assert (edited.status, edited.repeat_of, edited.approved_by) == ("waiting", first.id, [])
    assert agent.approve(second.id, by="li").calls[0].status == "approved"


def test_the_same_key_with_other_arguments_is_refused_but_an_edit_counts_as_the_same(versions):
    agent = versions.deploy(key=by_order, editable={"amount"})
    first = agent.call("refund", A1 | {"amount": 100})
    agent.approve(first.id, by="li", arguments={"amount": 20})
    agent.resume(first.run_id)
    *same, other = (agent.call("refund", A1 | {"amount": amount}) for amount in (100, 20, 80))
    assert [(each.status, each.repeat_of) for each in same] == [("done", first.id)] * 2
    assert (other.status, other.repeat_of, '"amount":20' in other.result) == (
        "refused",
        first.id,
        True,
    )


@pytest.mark.parametrize(
    ("before", "given", "after", "again"),
    [
        (..., {}, None, {}),
        (..., {}, "x", {"memo": "x", "amount": 5}),
        ("x", {}, "y", {}),
        ("x", {}, "y", {"memo": "x"}),
        ("x", {"memo": "x"}, "y", {"memo": "x"}),
        ("x", {}, ..., {}),
    ],
)
def test_no_change_of_a_default_makes_a_keyless_write_a_new_one(
    versions, before, given, after, again
):
    versions.answers = [TimeoutError()]
    versions.deploy(default=before, confirm=False).call("refund", A1 | given, conversation="c")
    later = versions.deploy(default=after, confirm=False)
    assert later.call("refund", A1 | again, conversation="c").status == "refused"
    assert later.call("refund", A1 | {"amount": 6}, conversation="c").status == "done"


def test_a_keyless_write_is_asked_about_after_a_rename_or_a_new_key(versions):
    versions.deploy(confirm=False).call("refund", A1, conversation="c")
    assert versions.deploy(**KEYED).call("refund", A1, conversation="c").status == "waiting"
    renamed = versions.deploy(name="other", confirm=False)
    assert renamed.call("other", A1, conversation="c").status == "waiting"


def test_imported_history_counts_by_key_and_whenever_it_came(versions, provider):
    made = {
        "id": "c",
        "type": "function",
        "function": {"name": "old", "arguments": '{"order":"a1"}'},
    }
    history = [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "Refunded."},
    ]
    agent = versions.deploy(model=provider.model("chat"), formerly=["old"], **KEYED)
    agent.call("refund", {"order": "B1"}, conversation="c")
    provider.script("Hello.")
    agent.run("Hi", history=[{"role": "user", "content": "Refund"}, *history], conversation="c")
    assert agent.call("refund", A1, conversation="c").repeat_of == "history"


# Pending calls


def test_a_waiting_call_obeys_a_key_that_a_deploy_adds(versions):
    waiting = versions.deploy().call("refund", A1)
    new = versions.deploy(key=by_order)
    for call in (new.call("refund", A1), waiting):
        new.approve(call.id, by="li")
        new.resume(call.run_id)
    assert versions.orders == ["A1"]


def test_a_new_default_is_shown_to_the_approver_before_it_runs(versions):
    call = versions.deploy(default="USD").call("refund", A1)
    new = versions.deploy(default="EUR")
    with pytest.raises(ConflictError, match="changed the values"):
        new.approve(call.id, by="li")
    (shown,) = new.get(call.run_id).pending
    assert shown.arguments["memo"] == "EUR"
    with pytest.raises(ConflictError, match="changed since it was shown"):
        new.approve(call.id, by="li", version=call.version)
    new.approve(call.id, by="li", version=shown.version)
    assert new.resume(call.run_id).status == "done"


@pytest.mark.parametrize("form", ["text", "hook", "hook that looks alike"])
def test_two_versions_side_by_side_neither_undo_each_other_nor_ask_in_a_loop(versions, form):
    def approver(scope):
        return {"text": scope, "hook": lambda ctx: scope}.get(form, partial(lambda s, _: s, scope))

    old, new = (versions.deploy(approver=approver(scope)) for scope in ("support", "finance"))
    call = old.call("refund", A1)
    for agent in (new, old) * 3:
        (shown,) = agent.resume(call.run_id).pending
    assert shown.version == 2
    old.approve(call.id, by=FINANCE)
    for agent in (old, new, old):
        for asked in agent.resume(call.run_id).pending:
            assert (form, asked.version) == ("hook that looks alike", 3)  # once for each policy
            agent.approve(asked.id, by=SUPPORT)
    assert versions.orders == ["A1"]


async def test_an_older_worker_leaves_a_newer_call_until_nobody_else_comes(versions, monkeypatch):
    old, new = (
        Agent(None, [versions.tool(**o)], store=versions.store) for o in ({}, {"default": ""})
    )
    call = await new.call("refund", A1 | {"memo": "x"})
    await old.approve(call.id, by="li")
    with pytest.raises(UnavailableError, match="newer deploy"):
        await engine_of(old).advance_due(call.run_id)
    assert (await old.resume(call.run_id)).calls[0].status == "approved"
    monkeypatch.setattr(deploys, "HANDOVER_SECONDS", 0)
    assert (await old.resume(call.run_id)).calls[0].status == "refused"


@tool(effect="write", name="refund", key=by_order)
def with_currency(order: str, currency: str):
    """Refund."""


def test_a_call_that_no_longer_fits_blocks_nothing(versions):
    void = versions.deploy(key=by_order).call("refund", A1, conversation="c")
    new = Agent(None, [with_currency], store=versions.store).sync
    call = new.call("refund", A1 | {"currency": "EUR"}, conversation="c")
    assert (call.status, inbox(versions.store)) == ("waiting", [call.id])
    with pytest.raises(ConflictError, match="no longer fits"):
        new.approve(void.id, by="li")


async def test_a_server_clears_its_inbox_of_calls_that_no_longer_fit(versions):
    await Agent(None, [versions.tool()], store=versions.store).call("refund", A1)
    engine = engine_of(Agent(None, [with_currency], store=versions.store))
    reviewing = asyncio.create_task(engine.keep_reviewing())
    await asyncio.to_thread(eventually, lambda: inbox(versions.store) == [])
    reviewing.cancel()
    with suppress(asyncio.CancelledError):
        await reviewing


def test_an_expired_call_is_in_no_inbox_and_blocks_nothing(versions, provider):
    agent = versions.deploy(model=provider.model("chat"))
    provider.script(calls(("refund", A1)))
    agent.run("Go", conversation="c", limits=Limits(approval_seconds=0.01))
    time.sleep(0.02)
    call = agent.call("refund", A1, conversation="c")
    assert (call.status, inbox(versions.store)) == ("waiting", [call.id])


def test_an_agent_with_no_tools_decides_calls_and_judges_none(versions):
    call = versions.deploy().call("refund", A1)
    bare = Agent(None, store=versions.store).sync
    assert bare.approve(call.id, by="li").calls[0].status == "approved"
    with pytest.raises(UsageError, match="needs the tool refund"):
        bare.resume(call.run_id)


def test_a_resume_takes_away_the_last_attribute_too(versions):
    agent = versions.deploy(check=lambda ctx: "verified" in ctx.principal.attributes)
    call = agent.call("refund", A1, Principal("ana", attributes={"verified": True}))
    agent.approve(call.id, by="li")
    assert agent.resume(call.run_id, Principal("ana")).calls[0].status == "refused"
