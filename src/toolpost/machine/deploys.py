"""Old and new versions of an application side by side: whose policy is today's.

A process is as new as the moment when it loaded its agent, so a rollback counts as a deploy.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from toolpost.machine.calls.transitions import CallState
from toolpost.machine.resume import due
from toolpost.machine.state import RunState

HANDOVER_SECONDS = 60.0  # for which a run is left to a process that suits it better


class Deployment(NamedTuple):
    """One process's version of the application."""

    loaded: float  # on the store's clock
    definitions: Mapping[str, str]  # a digest of each tool, under every name that it has had


def needs_review(call: CallState, loaded: float) -> bool:
    """Whether a person was asked about the call by an older process than this one."""
    if call.hold is None or call.status not in ("waiting", "approved"):
        return False
    return call.hold.deployed < loaded


def tools_changed_by_newer(state: RunState, own: Deployment, tools: Collection[str]) -> set[str]:
    """Those of `tools` that a newer process, which has had this run, defines in another way."""
    offers = state.toolset.offers
    seen = [(n, offers[n].definition, state.opened.deployed) for n in tools if n in offers]
    for call in state.open_calls:
        if call.hold:
            seen.append((call.tool, call.hold.definition, call.hold.deployed))
    return {
        name
        for name, definition, deployed in seen
        if deployed > own.loaded and definition != own.definitions.get(name)
    }


def tools_in_use(state: RunState, by_worker: bool) -> set[str]:
    """A worker has a choice of runs, so it looks at all that the model may yet call."""
    in_use = {call.tool for call in state.open_calls if call.offer}
    if by_worker and not state.opened.direct:
        return in_use | set(state.toolset.offers)
    return in_use


def may_be_left(state: RunState, now: float) -> bool:
    """Once a run has waited this long, no better process is coming, and any judges it."""
    return now - max(state.updated, due(state) or 0) < HANDOVER_SECONDS


def possible_former_names(names: Collection[str], rosters: Iterable[Collection[str]]) -> list[str]:
    """The tools that an agent has had, but never together with the one that has these `names`."""
    ever: set[str] = set()
    together: set[str] = set()
    for roster in rosters:
        ever.update(roster)
        if any(name in roster for name in names):
            together.update(roster)
    return sorted(ever - together)
