"""Everything that a journal holds.

This file is the stored format. A new member needs a default, and any other change a migration.
"""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolpost.basics.jsontext import Number, dumps, mended
from toolpost.basics.messages import Attachment, Message, Stop, Usage
from toolpost.machine.limits import Limits

ZERO = Decimal(0)

# How a reply ended, with what only the runtime can see: a call written as prose, unusable
# arguments, and an answer with nothing in it.
Ending = Stop | Literal["prose", "broken", "oversized", "empty"]

# The rule of admission that refused a call or held it.
Rule = (
    Literal["allowlist", "schema", "changed", "scopes", "check", "hook"]
    | Literal["repeat", "restored", "withdrawn", "quota", "confirm"]
)

DoubtCause = Literal["error", "connection", "timeout", "crash", "overdue", "restored"]


class Values(Struct, frozen=True, omit_defaults=True):
    """A call's validated arguments, and the digests that recognise them."""

    arguments: str | None = None  # as validated, where that differs from the model's text
    source: str | None = None  # text that builds them again, where the model's own would not
    bound: str | None = None  # JSON of what the application adds to them
    fingerprints: tuple[str, ...] = ()  # two calls that share one ask for the same action
    key: str | None = None  # of the business key, in its tenant
    folded_key: str | None = None  # of that key, without its case, width or surrounding space


class ApprovalRequest(Struct, frozen=True, omit_defaults=True):
    """Who must approve a call, and what they are shown and may do."""

    approver: str | None = None
    approvals: int = 1
    summary: str = ""
    editable: tuple[str, ...] = ()


class Draw(Struct, frozen=True, omit_defaults=True):
    """What a call, or a run's spending, takes from one quota."""

    name: str
    subject: str  # whose total it is, such as "principal ana"
    limit: Decimal
    window: float | None = None
    amount: Decimal = ZERO
    asks: bool = False  # going over asks a person, and does not refuse
    label: str = ""  # what people are shown, where the subject is a digest of a hook's answer
    used: Decimal = ZERO  # the total that the call met, which a replay cannot work out again


class _Event(
    Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=str.lower
):
    at: float = 0


# A run


class Opened(_Event, frozen=True):
    agent: str
    principal: str
    scopes: tuple[str, ...]
    messages: tuple[Message, ...]  # imported history, then the prompt
    toolset: str  # the digest under which the offered tools are stored
    limits: Limits
    currency: str
    conversation: str  # the id of its first run
    tenant: str | None = None
    attributes: dict[str, Any] = {}
    instructions: str | None = ""  # None until `Prepared` brings them
    tool_choice: str | None = None
    name: str | None = None  # the caller's own name for the conversation
    after: tuple[str, int] | None = None  # the turn before, and how many of its events count
    base: str | None = None  # the latest compacted turn, before which nothing is sent
    follows: tuple[tuple[str, int], ...] = ()  # unfinished turns, and how much the model was told
    news: str = ""  # what became of their calls
    typed: bool = False  # the answer is validated
    direct: bool = False  # one call from outside, with no model
    turn: str | None = None  # direct calls that share it count as calls of one run
    own_deps: bool = False  # only a caller that brings its deps can advance it
    own_tools: bool = False  # the caller narrowed the agent's tools
    own_instructions: bool = False  # the caller replaced the agent's
    skips_after_failure: bool = False
    notifies: bool = False
    erased: bool = False
    trace: str | None = None
    deployed: float = 0  # when the process that opened it had loaded its agent


class Prepared(_Event, frozen=True):
    """What the agent's functions gave for this principal."""

    instructions: str | None = None
    budgets: tuple[Draw, ...] = ()


class Resumed(_Event, frozen=True):
    limits: Limits | None = None
    scopes: tuple[str, ...] | None = None
    trace: str | None = None
    attributes: dict[str, Any] | None = None


class Paused(_Event, frozen=True):
    pass


class Cancelled(_Event, frozen=True):
    by: str | None = None


class Ended(_Event, frozen=True):
    status: Literal["done", "stopped", "failed"]
    reason: str | None = None
    cause: Literal["budget", "setup", "context"] | None = None


# The model


class Requested(_Event, frozen=True):
    model: str
    place: int = 0  # in the agent's list of models
    summary: bool = False  # it asks for a summary of the history, and is no round


class Replied(_Event, frozen=True):
    request: int
    message: Message
    ending: Ending
    usage: Usage
    cost: Decimal | None = None
    currency: str = "USD"
    detail: str = ""
    coerce: bool = False  # its model has coerce=True


class Unanswered(_Event, frozen=True):
    request: int
    error: str
    usage: Usage
    currency: str = "USD"
    forget: bool = False  # the provider refuses the reasoning so far


class Noted(_Event, frozen=True):
    """Words of ours to the model."""

    text: str


class Overflowed(_Event, frozen=True):
    """No model had room for the request."""


class Compacted(_Event, frozen=True):
    """From here on, these messages are sent in place of all that came before."""

    messages: tuple[Message, ...]


# A call. machine/calls.py says which of these may follow which status.


class CallEvent(_Event, frozen=True):
    call: str


class Admitted(CallEvent, frozen=True):
    """The call is valid and permitted, and nobody is asked about it."""

    values: Values
    approver: str | None = None


class Held(CallEvent, frozen=True):
    """The call waits for a person. Votes that were given before this event lapse."""

    values: Values
    expires: float
    rule: Rule = "confirm"
    request: ApprovalRequest = ApprovalRequest()
    earlier: str | None = None  # the same write, done before, which the person is shown
    warnings: tuple[str, ...] = ()  # what else they are told of: rules, and ids of similar calls
    draws: tuple[Draw, ...] = ()
    over: tuple[str, ...] = ()  # the quotas that the person is asked to exceed
    note: str = ""
    idempotency_key: str | None = None  # as it would be if the call started now
    definition: str = ""  # a digest of the tool, as the process that asked had it
    deployed: float = 0  # when that process had loaded its agent


class Vote(CallEvent, frozen=True):
    by: str
    outsider: bool = False  # an operator of no tenant, and not the tenant's person of that id


class Endorsed(Vote, frozen=True):
    """An approval, with more to come."""


class Approved(Vote, frozen=True):
    """The last approval that the call needed."""


class Objected(Vote, frozen=True):
    reason: str = ""


class Edited(CallEvent, frozen=True):
    by: str
    arguments: str


class Claimed(CallEvent, frozen=True, kw_only=True):
    """From here on the call may have happened, so it holds its key and its share of quotas."""

    idempotency_key: str | None = None  # None for a later attempt, which keeps the first one's
    key_from: str | None = None  # the earlier try that handed that key on
    key_was_sent: bool = False  # by an attempt whose outcome never came


class Started(Claimed, frozen=True):
    attempt: str = ""  # an id, under which its process vouches for it
    draws: tuple[Draw, ...] = ()


class Suspended(Claimed, frozen=True):
    """The store was restored, so this pending write may have run in the time that was lost."""


class Cleared(CallEvent, frozen=True):
    """A suspended call is known not to have run, and waits as it did before."""

    by: str


class Reinstated(Cleared, frozen=True):
    """As `Cleared`, for a call that had all its approvals."""


class Charged(CallEvent, frozen=True):
    amount: Decimal
    id: str = ""  # so that writing it a second time can be noticed


class Deferred(CallEvent, frozen=True):
    until: float


class Completed(CallEvent, frozen=True):
    """The outcome of a deferred call arrived. It may come before the tool has deferred."""

    happened: bool
    by: str
    result: str


class Doubted(CallEvent, frozen=True):
    why: str
    cause: DoubtCause | None = None  # None where `why` is in a tool's own words


class Released(CallEvent, frozen=True):
    by: str
    reason: str = ""


class Result(CallEvent, frozen=True):
    """Each of these gives a call the one result that the model is sent."""

    result: str


class Returned(Result, frozen=True):
    attachments: tuple[Attachment, ...] = ()


class Failed(Result, frozen=True):
    keeps_key: bool = False  # the next try has the same idempotency key


class Repeated(Result, frozen=True):
    repeat_of: str
    idempotency_key: str | None = None


class Refused(Result, frozen=True):
    rule: Rule | None = None
    note: str = ""
    repeat_of: str | None = None
    draws: tuple[Draw, ...] = ()  # what it asked of its quotas, if one of them refused it


class Denied(Result, frozen=True):
    repeat_of: str | None = None


class Expired(Result, frozen=True):
    pass


class Skipped(Result, frozen=True):
    pass


class Settled(Result, frozen=True):
    by: str


class SettledDone(Settled, frozen=True):
    pass


class SettledFailed(Settled, frozen=True):
    pass


class Contradicted(CallEvent, frozen=True):
    """Later evidence showed that the outcome, which the model has been told, was wrong."""

    result: str
    by: str | None = None  # None if it was the tool's own late result


Event = (
    (Opened | Prepared | Resumed | Paused | Cancelled | Ended)
    | (Requested | Replied | Unanswered | Noted | Overflowed | Compacted)
    | (Admitted | Held | Endorsed | Approved | Objected | Edited)
    | (Started | Charged | Deferred | Completed | Doubted | Released | Contradicted)
    | (Returned | Failed | Repeated | Refused | Denied | Expired | Skipped)
    | (SettledDone | SettledFailed | Suspended | Cleared | Reinstated)
)

_encode = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(dumps(value))).encode
decode = msgspec.json.Decoder(Event, float_hook=Number).decode


def encode(value: object) -> str:
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return _encode(mended(value)).decode()


def stamped(event: Event, now: float) -> Event:
    return msgspec.structs.replace(event, at=now)
