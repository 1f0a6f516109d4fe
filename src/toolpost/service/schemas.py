"""The API's request and response bodies, as OpenAPI publishes them."""

from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from toolpost.machine.calls.record import Call as Call
from toolpost.machine.state import RunStatus
from toolpost.runtime.decisions import MAX_REASON_LENGTH

MAX_PROMPT_LENGTH = 100_000


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


_Conversation = Annotated[
    str | None, Field(description="The caller's own name for one of their conversations.")
]
_Version = Annotated[
    int | None,
    Field(description="The call's `version` as it was shown. If it has changed, this is a 409."),
]
_Reason = Annotated[str | None, Field(max_length=MAX_REASON_LENGTH)]


class NewRun(_Body):
    prompt: str = Field(min_length=1, max_length=MAX_PROMPT_LENGTH)
    after: str | None = Field(
        None, max_length=64, description="The run whose conversation this continues."
    )
    conversation: _Conversation = None
    labels: dict[str, str] = {}


class NewLimits(_Body):
    """Those that are left out stay as they are. Null lifts a limit that is optional."""

    rounds: int | None = None
    calls: int | None = None
    seconds: float | None = None
    tokens: int | None = None
    cost: Decimal | None = Field(None, strict=False)
    context_tokens: int | None = None


class Resumption(_Body):
    limits: NewLimits | None = Field(None, description="For operators.")


class NewCall(_Body):
    tool: str = Field(min_length=1, max_length=256)
    arguments: dict[str, Any] = {}
    conversation: _Conversation = None
    labels: dict[str, str] = {}


class Approval(_Body):
    arguments: dict[str, Any] | None = Field(
        default=None, description="Changes to editable arguments."
    )
    reason: _Reason = Field(default=None, description="For staff and the audit.")
    version: _Version = None


class Denial(_Body):
    reason: _Reason = Field(
        default=None, description="The model reads it, and so may the customer."
    )
    version: _Version = None


class Settlement(_Body):
    happened: bool
    result: Any = Field(None, description="What the model is told, if it happened.")
    version: _Version = None


class Completion(_Body):
    result: Any = Field(None, description="What the model is told.")
    error: str | None = Field(None, description="Why nothing happened.")


class Release(_Body):
    reason: _Reason = None


class Enabling(_Body):
    tool: str | None = Field(None, description="With none, everything but reads.")
    tenant: str | None = Field(None, description="With none, the operator's own, or else all.")


class Disabling(Enabling):
    reason: _Reason = None


class Switch(BaseModel):
    tool: str | None
    tenant: str | None
    reason: str
    disabled_by: str
    disabled_at: str
    enabled_by: str | None
    enabled_at: str | None


class SwitchList(BaseModel):
    switches: list[Switch]


class AuditPage(BaseModel):
    calls: list[Call]
    next: str | None = Field(description="Pass it as `after` for the next page.")


class Erasure(_Body):
    principal: str | None = None
    label: str | None = Field(None, description="NAME=VALUE, in place of a principal.")
    tenant: str | None = Field(None, description="The operator's own, if it is left out.")


class Usage(BaseModel):
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int
    cache_write_tokens: int
    unlisted_tokens: int


class Cost(BaseModel):
    """Amounts are decimal text. Null is unknown."""

    model: str | None
    model_currency: str
    tools: str
    tools_currency: str


class Tool(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    name: str
    effect: Literal["read", "idempotent", "write"]
    description: str
    arguments_schema: dict[str, Any] = Field(alias="schema")


class ToolList(BaseModel):
    tools: list[Tool]


class ModelRequest(BaseModel):
    model: str
    time: str
    seconds: float | None
    text: str | None
    error: str | None
    usage: Usage
    cost: str | None
    currency: str
    summary: bool = Field(description="It asked for a summary of a long history.")


class RunSummary(BaseModel):
    id: str
    agent: str
    principal: str
    tenant: str | None
    status: RunStatus
    created: str
    updated: str


class Run(RunSummary):
    reason: str | None
    partly_done: bool = Field(description="One write stands, and a later one did not succeed.")
    prompt: str
    text: str | None
    after: str | None
    conversation: str | None
    pending: list[Call]
    calls: list[Call]
    requests: list[ModelRequest]
    usage: Usage
    cost: Cost
    instructions: str | None = Field(None, description="For operators.")
    tools: list[Tool] | None = Field(None, description="What the run was offered, for operators.")


class ListedRun(RunSummary):
    title: str


class RunPage(BaseModel):
    runs: list[ListedRun]
    next: str | None = Field(description="Pass it as `before` for the next page.")


class Inbox(BaseModel):
    calls: list[Call]
    next: str | None = Field(description="Pass it as `after` for the next page.")


class QuotaTotal(BaseModel):
    """Amounts are decimal text."""

    name: str
    kind: Literal["quota", "budget"]
    tenant: str | None
    subject: str = Field(description="Whose total it is.")
    used: str
    limit: str
    window_seconds: float | None


class QuotaPage(BaseModel):
    quotas: list[QuotaTotal]
    next: str | None = Field(description="Pass it as `after` for the next page.")


class Erased(BaseModel):
    runs: int
