"""Running the function of an action, which hands each of its steps to the driver."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from toolpost.basics.errors import UsageError
from toolpost.basics.messages import ToolCall
from toolpost.basics.redact import MASK
from toolpost.machine import events as ev
from toolpost.machine.calls import actions
from toolpost.machine.calls.outcomes import Outcome
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.replies import find_flaw
from toolpost.runtime.call_check import arguments_of
from toolpost.runtime.dependencies import Charges
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.new_runs import check_no_secret
from toolpost.runtime.run_context import RunContext
from toolpost.runtime.steps.execute import failure_of, outcome_of
from toolpost.system.threads import call_on, running_loop
from toolpost.tools.context import Deferral
from toolpost.tools.execution import Attempt, is_async
from toolpost.tools.schema.arguments import OutgrownError
from toolpost.tools.schema.canonical_values import arguments_text
from toolpost.tools.schema.validation import InvalidError
from toolpost.tools.tool import Tool


class _InterruptedError(BaseException):
    """Ends a function whose driver is letting go. `except Exception` does not catch it."""


class _Request(NamedTuple):
    names: Sequence[str]  # of its tool
    arguments: str
    result: Future[Any]


class _Function:
    """One run of an action's function, from its start."""

    def __init__(self, run_context: RunContext, tool: Tool, call: CallState) -> None:
        self._run_context, self.tool, self.call_id = run_context, tool, call.id
        self._loop = asyncio.get_running_loop()
        self._asked = asyncio.Event()
        self._is_closed = False
        self.request: _Request | None = None
        self.steps_given = 0
        self.charges = Charges(call.id)
        state = run_context.state
        values = arguments_of(tool, call, state.limits.argument_depth).values
        report = partial(run_context.report_progress, call.id)
        seconds = run_context.seconds_left()
        context = run_context.dependencies.context(
            state, call, values, seconds, self.charges, report
        )
        self._attempt = Attempt(tool, replace(context, _step=self._step))
        self._attempt.over.add_done_callback(lambda _: self._asked.set())

    def _step(self, tool: Any, arguments: dict[str, Any]) -> Any:
        """From the function's thread or task."""
        name, text = getattr(tool, "name", tool), arguments_text(arguments)
        declared = {step.name: step for step in self.tool.policy.steps}
        if name not in declared:
            raise UsageError(f"{name} is not among the steps of {self.tool.name}. Declare it.")
        if self.request is not None:
            raise UsageError("Steps run one at a time. Await each before you ask for the next.")
        if flaw := find_flaw(ToolCall("", name, text), self._run_context.state.limits):
            raise UsageError(f"The step cannot be run: {flaw.detail}.")
        if MASK in text and MASK not in self._run_context.state.calls[self.call_id].given:
            raise UsageError(f"A value for {name} was masked in a result. See reveal= of @tool.")
        check_no_secret(text, self._run_context.dependencies.mask)
        result: Future[Any] = Future()
        self.request = _Request(declared[name].names, text, result)
        if self._is_closed:
            raise _InterruptedError
        call_on(self._loop, self._asked.set)
        return asyncio.wrap_future(result) if running_loop() else result.result()

    async def next(self) -> _Request | Outcome:
        """The step that it asks for, or how it ended."""
        run_context, give_up = self._run_context, time.monotonic() + self.tool.policy.timeout
        while self.request is None and not self._attempt.over.done():
            self._asked.clear()
            try:
                await run_context.waiter.wait(self._asked.wait(), give_up - time.monotonic())
            except WaitEndedError:
                if run_context.waiter.must_stop:
                    raise
                return Outcome("timed_out")
        if self.request and not self._attempt.over.done():
            return self.request
        value, error = self._attempt.abandon() or (None, None)
        if error is None and (self.request or isinstance(value, Deferral)):
            error = UsageError("An action must await each step, and cannot defer its outcome.")
        call = run_context.state.calls[self.call_id]
        if error is None:
            return outcome_of(run_context, self.tool, call, value)
        outcome = failure_of(run_context, call, error)
        if isinstance(error, UsageError):
            return outcome._replace(note=run_context.dependencies.masked(str(error)))
        return outcome

    def give(self, request: _Request, result: Any) -> None:
        self.request, self.steps_given = None, self.steps_given + 1
        if not request.result.done():
            request.result.set_result(result)

    def close(self) -> None:
        self._is_closed = True
        self._attempt.abandon()
        if (
            (request := self.request)
            and not request.result.done()
            and not is_async(self.tool.function)
        ):
            request.result.set_exception(_InterruptedError())


class ActionRunner:
    """It keeps the function alive between steps, for as long as one driver holds the run."""

    def __init__(self, run_context: RunContext) -> None:
        self._run_context = run_context
        self._function: _Function | None = None

    async def go_on(self, action: CallState) -> None:
        writer = self._run_context.writer
        if not await writer.commit():
            return
        function = self._function_of(action)
        if function is None:
            why = "A deploy has changed its tool, which no longer takes this call."
            writer.record([actions.cannot_go_on(action, why)])
            return
        events: list[ev.Event] = []
        while not events:
            found = await function.next()
            if isinstance(found, Outcome):
                events = actions.ended(action, function.steps_given, found)
                self.close()
            else:
                number = function.steps_given
                events = actions.asked_for(action, number, found.names, found.arguments)
                if not events:
                    function.give(found, actions.value_of(action.steps[number]))
        writer.record_fact(function.charges.take())
        writer.record(events)

    def _function_of(self, action: CallState) -> _Function | None:
        if self._function is None or self._function.call_id != action.id:
            self.close()
            tool = self._run_context.config.tools_by_any_name.get(action.tool)
            if tool and tool.policy.steps:
                with suppress(OutgrownError, InvalidError):
                    self._function = _Function(self._run_context, tool, action)
        return self._function

    def close(self) -> None:
        if self._function:
            self._function.close()
            self._function = None
