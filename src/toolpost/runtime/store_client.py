"""What can be done to runs with the store alone: reading, deciding and removing."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from toolpost.basics.errors import UsageError
from toolpost.journal import removal
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.read import earlier_turns
from toolpost.journal.store import Store
from toolpost.machine.access import NO_TENANT, Access, Principal
from toolpost.machine.state import RunState
from toolpost.runtime.decisions import Decisions
from toolpost.runtime.stop_switch import StopSwitch
from toolpost.system.threads import workers

if TYPE_CHECKING:
    from toolpost.runtime.config import AgentConfig

P = ParamSpec("P")
T = TypeVar("T")

_HEALTH_SECONDS = 3.0


class StoreClient:
    """The part of the engine that needs no tools, so commands that have no app use it alone."""

    def __init__(self, store: Store, config: "AgentConfig | None" = None) -> None:
        self.store = store
        self.database = store.database
        self.listeners: list[Callable[[], None]] = []  # told when this process has changed a run
        self.decisions = Decisions(store.database, config, self.changed)
        self.stop_switch = StopSwitch(store.database, config, self.changed)

    def changed(self) -> None:
        for listener in self.listeners:
            listener()

    async def read(
        self,
        query: Callable[Concatenate[Transaction, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        """Run one of the journal's queries, as in `read(listings.runs, access, limit=50)`."""
        return await self.database.read(lambda t: query(t, *arguments, **keywords))

    def read_now(
        self,
        query: Callable[Concatenate[Transaction, P], T],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> T:
        return self.database.read_now(lambda t: query(t, *arguments, **keywords))

    def all_turns_before(self, state: RunState) -> list[RunState]:
        return self.read_now(earlier_turns, state, whole=True)

    async def check_writable(self) -> None:
        """Raises StoreError, and soon, unless the store takes a write."""
        await workers.run(self.database.write_now, leases.probe, False, _HEALTH_SECONDS)

    async def erase(
        self,
        principal: Principal | None,
        label: tuple[str, str] | None = None,
        tenant: str | None = None,
    ) -> int:
        """A person's runs, or those of one tenant that have a label. Gives their number."""
        if (principal is None) == (label is None):
            raise UsageError("erase needs either the principal or the label whose words must go.")
        whose = Access.of_whole_store(tenant=tenant or NO_TENANT)
        if principal:
            whose = Access.of_owner(principal)
        batches = await self.database.write(lambda t: removal.begin_erasing(t, whose, label))
        for run_ids in batches:
            began = time.monotonic()
            await self.database.write(partial(removal.erase, run_ids=run_ids))
            await asyncio.sleep(_pause_after(began))
        await workers.run(self.database.scrub)
        return sum(map(len, batches))

    def purge(self, access: Access, before: float) -> int:
        """Gives the number of runs."""
        removed, began = 0, time.monotonic()
        while count := self.database.write_now(lambda t: removal.purge(t, access, before)):
            removed += count
            time.sleep(_pause_after(began))
            began = time.monotonic()
        self.database.scrub()
        return removed


def _pause_after(began: float) -> float:
    """Removal leaves the store to other writers for two thirds of the time."""
    return 2 * (time.monotonic() - began)
