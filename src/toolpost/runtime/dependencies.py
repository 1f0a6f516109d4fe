"""The application's side of one run: its deps, and the calling of its functions."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from decimal import Decimal
from functools import cached_property
from typing import Any

from toolpost.basics.errors import ToolError
from toolpost.basics.json_text import fix_surrogates
from toolpost.basics.redact import Masker
from toolpost.machine import events as ev
from toolpost.machine.access import Principal
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.actions import value_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.interrupts import Waiter
from toolpost.tools.context import Context
from toolpost.tools.execution import call_hook

_LONGEST_NOTE = 2000

logger = logging.getLogger("toolpost")


class Charges:
    """What a tool or its hooks have charged to one call."""

    def __init__(self, call_id: str) -> None:
        self.amounts: deque[Decimal] = deque()
        self._call_id = call_id

    def take(self) -> Callable[[RunState], list[ev.Event]]:
        """The charges since the last look, as a change that counts only once."""
        taken = []
        while self.amounts:
            taken.append((os.urandom(6).hex(), self.amounts.popleft()))
        return lambda state: outcomes.charged(state.calls[self._call_id], taken)


class Dependencies:
    def __init__(self, config: AgentConfig, waiter: Waiter, deps: Any = None) -> None:
        """`deps` are the caller's own, which take the place of the agent's."""
        self.config = config
        self.waiter = waiter
        self.has_own_deps = deps is not None
        self.deps = deps if self.has_own_deps else config.deps
        self._close: Callable[..., Any] | None = None

    @cached_property
    def mask(self) -> Masker:
        return self.config.masker()

    def refresh_mask(self) -> None:
        """A key function may just have given a new secret."""
        self.mask = self.config.masker()

    async def open_deps(self, principal: Principal) -> None:
        if self.has_own_deps or self.config.deps_factory is None:
            return
        made = await call_hook(self.config.deps_factory, principal)
        if isinstance(made, AbstractAsyncContextManager):
            self.deps, self._close = await call_hook(made.__aenter__), made.__aexit__
        elif isinstance(made, AbstractContextManager):
            self.deps, self._close = await call_hook(made.__enter__), made.__exit__
        else:
            self.deps = made

    async def close_deps(self, loaded: LoadedRun) -> None:
        close, self._close = self._close, None
        try:
            if close:
                await call_hook(close, None, None, None)
        except Exception as error:
            self.log_error(loaded, "Closing the deps raised", error)

    def context(
        self,
        state: RunState,
        call: CallState,
        arguments: dict[str, Any],
        seconds: float,
        charges: Charges,
        report: Callable[[str], None] = lambda text: None,
    ) -> Context:
        return Context(
            arguments=arguments,
            principal=state.principal,
            deps=self.deps,
            run_id=state.id,
            call_id=call.id,
            deadline=time.time() + seconds,
            result=value_of(call.parent) if call.parent and call.is_undo else None,
            _toolset=state.toolset,
            _idempotency_key=call.idempotency_key,
            _bound=call.values.bound if call.values else None,
            _charges=charges.amounts,
            _report=report,
        )

    def masked(self, text: str) -> str:
        """Without secrets, and fit to journal."""
        return self.mask(fix_surrogates(text))

    def note_of(self, error: ToolError) -> str:
        return self.masked(getattr(error, "note", ""))[:_LONGEST_NOTE]

    def log_error(self, loaded: LoadedRun, what: str, error: BaseException) -> None:
        """The traceback is for the developer. The model never sees it."""
        text = loaded.masker.known(self.mask.traceback(error))
        logger.error("%s (%s)\n%s", what, loaded.run.id, text)
