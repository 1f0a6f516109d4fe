"""Switching tools off and on. machine/calls/switches.py has the rules."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from toolpost.basics.errors import UsageError
from toolpost.journal.claims import switches, tool_history
from toolpost.journal.database.base import Database, Transaction
from toolpost.journal.runs.append import amend
from toolpost.journal.runs.read import DamagedError
from toolpost.machine.access import Access, validate_name
from toolpost.machine.calls.switches import (
    Switch,
    after_switching,
    check_nothing_wider,
    tenant_to_switch,
)
from toolpost.runtime.decisions import validate_reason

if TYPE_CHECKING:
    from toolpost.runtime.config import AgentConfig

logger = logging.getLogger("toolpost")


class StopSwitch:
    def __init__(
        self, database: Database, config: "AgentConfig | None", changed: Callable[[], None]
    ) -> None:
        """With no `config`, it covers every agent of the store."""
        self._database = database
        self._config = config
        self._changed = changed

    async def disable(
        self, access: Access, tool: str | None, tenant: str | None, reason: str | None
    ) -> None:
        switch = self._switch(access, tool, tenant)._replace(
            reason=validate_reason(reason, self._config)
        )
        is_known = tool is None or bool(self._config and tool in self._config.tools_by_any_name)

        def disable(transaction: Transaction) -> None:
            if not (is_known or switches.is_known_tool(transaction, tool or "")):
                raise UsageError(f"Nothing was switched off: there is no tool {tool!r}.")
            switches.switch_off(transaction, switch)

        await self._flip(switch, disable, "off")

    async def enable(self, access: Access, tool: str | None, tenant: str | None) -> None:
        switch = self._switch(access, tool, tenant)

        def enable(transaction: Transaction) -> None:
            if not switches.switch_on(transaction, switch):
                check_nothing_wider(switch, switches.off(transaction))

        await self._flip(switch, enable, "on")

    def _switch(self, access: Access, tool: str | None, tenant: str | None) -> Switch:
        for name, what in ((tool, "A tool's name"), (tenant, "A tenant")):
            if name is not None:
                validate_name(name, what)
        agent = self._config.name if self._config else None
        by = access.person.id if access.person else ""
        return Switch(agent, tenant_to_switch(access, tenant), tool, by)

    async def _flip(self, switch: Switch, change: Callable[[Transaction], None], how: str) -> None:
        def flip(transaction: Transaction) -> None:
            transaction.exclude_other_writers()
            if self._config:
                tool_history.note_renames(transaction, self._config.name, self._config.renames)
            change(transaction)
            off = switches.off(transaction)
            align = partial(after_switching, switches=off, now=transaction.now())
            for run_id in switches.runs_with_held_calls(transaction, switch.tenant):
                with suppress(DamagedError):
                    amend(transaction, run_id, align)

        await self._database.write(flip)
        logger.info("%s switched %s %s.", switch.by, switch.tool or "every write", how)
        self._changed()
