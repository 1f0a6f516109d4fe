"""Asking the person at an MCP client to approve their own call, by elicitation.

The question goes to the client's own window. The model neither sees nor answers it.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from mcp import types
from mcp.shared.exceptions import MCPError

from toolpost.basics.errors import ConflictError
from toolpost.basics.json_text import to_text
from toolpost.basics.redact import printable
from toolpost.machine import visibility
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls.record import previews_in, values_in
from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.engine import Engine

_FORM: Any = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve this call"}},
    "required": ["approve"],
}


class Question(NamedTuple):
    access: Access
    call_id: str
    version: int
    message: str

    @property
    def name(self) -> str:
        """An answer counts only for the call as it was shown."""
        return f"{self.call_id}.{self.version}"

    def as_result(self) -> types.InputRequiredResult:
        params = types.ElicitRequestFormParams(message=self.message, requested_schema=_FORM)
        request = types.ElicitRequest(params=params)
        return types.InputRequiredResult(input_requests={self.name: request})

    async def settle(
        self, engine: Engine, context: Any, params: types.CallToolRequestParams
    ) -> None:
        """A window that is closed decides nothing."""
        answer = (params.input_responses or {}).get(self.name)
        if not params.input_responses:
            with suppress(MCPError):
                answer = await context.session.elicit_form(self.message, _FORM, context.request_id)
        if not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
            return
        is_yes = answer.action == "accept" and (answer.content or {}).get("approve") is True
        decide = engine.decisions.approve if is_yes else engine.decisions.deny
        with suppress(ConflictError):  # someone else was first
            await decide(self.access, self.call_id, version=self.version)


def question_for(context: Any, loaded: LoadedRun, principal: Principal) -> Question | None:
    """If the caller may decide a waiting call, and their client can ask them."""
    run, capabilities = loaded.run, context.session.client_capabilities
    elicitation = capabilities and capabilities.elicitation
    if elicitation is None or (elicitation.url is not None and elicitation.form is None):
        return None
    access = Access.of_visitor(principal, run.opened.agent)
    for call in run.open_calls:
        if "approve" in visibility.call_actions(access, run, call, run.updated):
            record = visibility.call_for(access, loaded, call)
            lines = [f"Approve {call.tool}?", record["summary"], record["note"]]
            lines += [f"{name} = {to_text(value)}" for name, value in values_in(record)]
            lines += [f"{label}: {to_text(preview)}" for label, preview in previews_in(record)]
            if record["step_tools"]:
                lines.append(f"May use: {', '.join(record['step_tools'])}")
            message = "\n".join(map(printable, filter(None, lines)))
            return Question(access, call.id, call.version, message)
    return None
