"""When a run that rests needs a driver again, and what a resume changes."""

from collections.abc import Container

from msgspec.structs import replace

from toolpost.basics.errors import UsageError
from toolpost.machine import events as ev
from toolpost.machine.access import Principal
from toolpost.machine.decide import Reconcile, Rest, decide
from toolpost.machine.limits import Limits
from toolpost.machine.state import UNFINISHED, RunState


def due(state: RunState) -> float | None:
    """When a worker must next advance the run: 0 is at once, and None is after someone acts."""
    if state.opened.own_deps:
        return None
    if state.status == "in_doubt" and state.awaits_reconcile and not state.ended:
        return 0
    if state.status not in ("running", "waiting") and not state.being_undone:
        return None
    if not isinstance(decide(state, state.clock), Rest | Reconcile):
        return 0
    return min(filter(None, (call.next_timer for call in state.open_calls)), default=None)


def reopens(state: RunState, limits: Limits | None) -> bool:
    """Whether a resume takes back the run's ending."""
    ended = state.ended
    if ended is None or state.cancelled or state.opened.erased or state.is_undoing:
        return False
    if ended.status == "stopped":
        return limits is not None or ended.cause == "budget"
    return ended.status == "failed"


def resumed(
    state: RunState, principal: Principal | None, limits: Limits | None, trace: str | None = None
) -> list[ev.Event]:
    """A principal brings current scopes and attributes."""
    if principal is None:
        events: list[ev.Event] = [ev.Resumed(limits, trace=trace)]
    else:
        scopes = tuple(sorted(principal.scopes))
        events = [ev.Resumed(limits, scopes, trace, principal.attributes)]
    if state.ended and not reopens(state, limits):  # a call in doubt is all that is left to do
        events.append(state.ended)
    return events


def reopened(
    state: RunState, limits: Limits | None, principal: Principal | None = None
) -> list[ev.Event]:
    """A resume that leaves the advancing to a worker, which has no deps but the agent's."""
    if not reopens(state, limits):
        return []
    check_deps(state, has_own_deps=False)
    return resumed(state, principal, limits)


def renewed(state: RunState, allowance: Limits) -> Limits:
    """Limits under which a stopped run has the whole `allowance` ahead of it again."""
    return replace(
        state.limits,
        rounds=state.rounds + allowance.rounds,
        calls=state.calls_made + allowance.calls,
        seconds=state.elapsed + allowance.seconds,
        tokens=allowance.tokens and state.tokens + allowance.tokens,
        cost=allowance.cost and state.spent + allowance.cost,
    )


def check_deps(state: RunState, has_own_deps: bool) -> None:
    """A run that was given its own deps is never advanced with the agent's."""
    if state.opened.own_deps and not has_own_deps:
        raise UsageError(
            f"{state.id} was started with its own deps, so it goes on only with resume(deps=...). "
            "Give the agent a deps_factory to let any process advance its runs."
        )


def has_work(
    state: RunState,
    now: float,
    principal: Principal | None,
    limits: Limits | None,
    reconcilable: Container[str],
) -> bool:
    """Whether a resume could change anything. `reconcilable` names the tools with that hook."""
    if reopens(state, limits) or (limits and state.status == "waiting"):
        return True
    if principal and state.status in UNFINISHED and principal != state.principal:
        return True
    if any(call.next_timer is not None and call.next_timer <= now for call in state.open_calls):
        return True
    step = decide(state, state.clock)  # time with no driver does not count
    if isinstance(step, Reconcile):
        return step.call.tool in reconcilable
    return not isinstance(step, Rest)
