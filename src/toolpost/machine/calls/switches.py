"""The stop switch: which calls one covers, and what becomes of them."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from toolpost.basics.errors import ConflictError, ForbiddenError
from toolpost.machine import events as ev
from toolpost.machine.access import Access
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import RunState


class Switch(NamedTuple):
    """One time that something was switched off. None stands for every agent, tenant or write."""

    agent: str | None
    tenant: str | None
    tool: str | None
    by: str = ""
    reason: str = ""
    at: float = 0
    given_as: str | None = None  # the tool's other name, under which it was switched off


def tenant_to_switch(access: Access, tenant: str | None) -> str | None:
    """Only operators use the switch, and one who belongs to a tenant only there."""
    if not (access.is_operator or (access.trusted and access.is_bare_name)):
        raise ForbiddenError("Only an operator may switch tools off and on.")
    if access.tenant is not None and tenant not in (None, access.tenant):
        raise ForbiddenError("An operator switches tools off and on in their own tenant alone.")
    return tenant if access.tenant is None else access.tenant


def check_nothing_wider(wanted: Switch, off: Iterable[Switch]) -> None:
    """Switching on what was not itself switched off must not look as if it had worked."""
    for switch in off:
        is_of_agent = wanted.agent is None or switch.agent in (None, wanted.agent)
        has_tool = switch.tool in (None, wanted.tool) or wanted.tool is None
        has_tenant = switch.tenant in (None, wanted.tenant) or wanted.tenant is None
        if is_of_agent and has_tool and has_tenant:
            what = switch.given_as or switch.tool or "every write"
            where = switch.tenant or "every tenant"
            raise ConflictError(
                f"Nothing was switched on. {switch.by} switched off {what} for {where}, "
                "so switch on exactly that."
            )


def covering(
    switches: Iterable[Switch], state: RunState, call: CallState, names: Collection[str] = ()
) -> Switch | None:
    """`names` are all that the call's tool has had. Undoing goes on, since it mends the damage.

    An action's switch covers its steps too, since it can pause for days between them.
    """
    tools = (call.tool, *names, call.parent and call.parent.tool)
    for switch in () if call.is_undo else switches:
        is_of_tool = call.has_effect if switch.tool is None else switch.tool in tools
        is_of_tenant = switch.tenant in (None, state.opened.tenant)
        if is_of_tool and is_of_tenant and switch.agent in (None, state.opened.agent):
            return switch
    return None


def check_is_on(
    switches: Iterable[Switch], state: RunState, call: CallState, names: Collection[str]
) -> None:
    """An expired call is asked again only once, which a refusal would use up."""
    if covering(switches, state, call, names):
        raise ConflictError(f"{call.id} cannot be asked again while its tool is switched off.")


def when_off(call: CallState, switch: Switch) -> ev.Event:
    """For a call that has come to be judged."""
    if call.awaits_receipt:
        return ev.Postponed(call.id, 0, is_last=True)
    if call.attempts and call.has_effect:
        return ev.Doubted(call.id, "It was interrupted, and its tool is now switched off.")
    if call.hold and not call.attempts:
        return ev.Halted(call.id)
    note = f"{switch.by} switched it off. {switch.reason}".strip()
    words = "Not run: this has been switched off for now. Do not try another way."
    return ev.Refused(call.id, words, "disabled", note)


def after_switching(state: RunState, switches: Collection[Switch], now: float) -> list[ev.Event]:
    """Bring a run's waiting and approved calls into line with the switches that are now off."""
    events: list[ev.Event] = []
    for call in state.open_calls:
        if call.status not in ("waiting", "approved") or call.has_expired(now):
            continue
        is_off = covering(switches, state, call) is not None
        if is_off and call.halted_at is None:
            events.append(ev.Halted(call.id))
        elif call.halted_at is not None and not is_off:
            events.append(ev.Continued(call.id))
    return events
