"""A copy of an agent for tests: a store of its own, no notices, and a clock that can be moved."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from toolpost.basics.errors import UsageError
from toolpost.client.model import Model
from toolpost.journal.database.sqlite import Sqlite
from toolpost.journal.store import Store
from toolpost.runtime.agent import Agent, engine_of
from toolpost.runtime.config import validate_models
from toolpost.runtime.engine import Engine
from toolpost.runtime.results import OutputT


class Sandbox(Agent[OutputT]):
    """An `Agent`, with `advance`."""

    def __init__(
        self, agent: Agent[OutputT], model: Model | str | Sequence[Model | str] | None, deps: Any
    ) -> None:
        config = engine_of(agent).config
        config = replace(config, notify=(), raises_hook_errors=True, loaded=time.time())
        if model is not None:
            config = replace(config, models=validate_models(model))
        if deps is not None:
            config = replace(config, deps=deps, deps_factory=None)
        self.name = agent.name
        self._database = Sqlite(":memory:")
        self._engine = Engine(Store(self._database), config)

    def advance(self, by: timedelta) -> None:
        """Let time pass at once, for quotas' windows, expiries and escalations."""
        if not (isinstance(by, timedelta) and by >= timedelta(0)):
            raise UsageError("advance takes a timedelta that is not negative.")
        self._database.move_clock(by.total_seconds())
