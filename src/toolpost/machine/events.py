"""Everything that a journal holds.

This file is the stored format. A new member needs a default, and any other change a migration.
Each member says what it holds, in the terms of privacy.py.
"""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolpost.basics.json_text import Number, dumps, fix_all_surrogates
from toolpost.basics.messages import Attachment, Message, Stop, Usage
from toolpost.machine.limits import Limits
from toolpost.machine.privacy import (
    Arguments,
    Digest,
    Key,
    Members,
    Messages,
    Name,
    Structure,
    Words,
)

ZERO = Decimal(0)

# How a reply ended, with what only the runtime can see: a call written as prose, unusable
# arguments, and an answer with nothing in it.
Ending = Stop | Literal["prose", "broken", "oversized", "empty"]

# The rule of admission that refused a call or held it.
Rule = (
    Literal["allowlist", "schema", "changed", "scopes", "check", "hook"]
    | Literal["repeat", "restored", "withdrawn", "quota", "confirm", "disabled"]
)

DoubtCause = Literal["error", "connection", "timeout", "crash", "overdue", "restored"]


class Values(Struct, frozen=True, omit_defaults=True):
    """A call's validated arguments, and the digests that recognise them."""

    # As validated, where that differs from the model's text.
    arguments: Arguments[str | None] = None
    # Text that builds them again, where the model's own would not.
    source: Arguments[str | None] = None
    bound: Words[str | None] = None  # JSON of what the application adds to them
    fingerprints: Digest[tuple[str, ...]] = ()  # two calls that share one ask for the same action
    key: Key[str | None] = None  # of the business key, in its tenant
    folded_key: Key[str | None] = None  # of that key, without its case, width or surrounding space
    kept: Name[str | None] = None  # JSON of the arguments that outlive erasure


class ApprovalRequest(Struct, frozen=True, omit_defaults=True):
    """Who must approve a call, and what they are shown and may do."""

    approver: Structure[str | None] = None
    approvals: Structure[int] = 1
    summary: Words[str] = ""
    editable: Structure[tuple[str, ...]] = ()
    preview: Words[str | None] = None  # JSON of what the call would change
    seconds: Structure[float | None] = None  # the tool's own time for an approval
    # After how many seconds which scope may decide too.
    escalation: Structure[tuple[float, str] | None] = None


class QuotaCharge(Struct, frozen=True, omit_defaults=True):
    """What a call, or a run's spending, takes from one quota."""

    name: Name[str]
    subject: Key[str]  # whose total it is, such as "principal ana"
    limit: Structure[Decimal]
    window: Structure[float | None] = None
    amount: Structure[Decimal] = ZERO
    asks: Structure[bool] = False  # going over asks a person, and does not refuse
    # What people are shown, where the subject is a digest of a hook's answer.
    label: Words[str] = ""
    # The total that the call met, which a replay cannot work out again.
    used: Structure[Decimal] = ZERO


class _Event(
    Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=str.lower
):
    at: Structure[float] = 0


# A run


class Opened(_Event, frozen=True):
    agent: Structure[str]
    principal: Name[str]
    scopes: Structure[tuple[str, ...]]
    messages: Messages[tuple[Message, ...]]  # imported history, then the prompt
    toolset: Structure[str]  # the digest under which the offered tools are stored
    limits: Structure[Limits]
    currency: Structure[str]
    conversation: Structure[str]  # the id of its first run
    tenant: Name[str | None] = None
    attributes: Words[dict[str, Any]] = {}
    instructions: Words[str | None] = ""  # None until `Prepared` brings them
    tool_choice: Structure[str | None] = None
    name: Words[str | None] = None  # the caller's own name for the conversation
    # The turn before, and how many of its events count.
    after: Structure[tuple[str, int] | None] = None
    base: Structure[str | None] = None  # the latest compacted turn, before which nothing is sent
    # Unfinished turns, and how much the model was told.
    follows: Structure[tuple[tuple[str, int], ...]] = ()
    news: Words[str] = ""  # what became of their calls
    typed: Structure[bool] = False  # the answer is validated
    direct: Structure[bool] = False  # one call from outside, with no model
    turn: Key[str | None] = None  # direct calls that share it count as calls of one run
    own_deps: Structure[bool] = False  # only a caller that brings its deps can advance it
    own_tools: Structure[bool] = False  # the caller narrowed the agent's tools
    own_instructions: Structure[bool] = False  # the caller replaced the agent's
    skips_after_failure: Structure[bool] = False
    notifies: Structure[bool] = False
    erased: Structure[bool] = False
    trace: Structure[str | None] = None
    # In place of its conversation, among whose calls of the last hour repeats are sought.
    repeat_scope: Key[str | None] = None
    found: Structure[tuple[str, ...]] = ()  # the deferred tools that earlier turns found
    labels: Words[dict[str, str]] = {}
    deployed: Structure[float] = 0  # when the process that opened it had loaded its agent


class Prepared(_Event, frozen=True):
    """What the agent's functions gave for this principal."""

    instructions: Words[str | None] = None
    budgets: Members[tuple[QuotaCharge, ...]] = ()


class Resumed(_Event, frozen=True):
    limits: Structure[Limits | None] = None
    scopes: Structure[tuple[str, ...] | None] = None
    trace: Structure[str | None] = None
    attributes: Words[dict[str, Any] | None] = None


class Paused(_Event, frozen=True):
    pass


class Cancelled(_Event, frozen=True):
    by: Name[str | None] = None


class Superseded(_Event, frozen=True):
    """Its message was edited away, after one of its calls had started."""


# The last five are the names of limits.
EndCause = Literal["budget", "setup", "context", "rounds", "calls", "seconds", "tokens", "cost"]


class Ended(_Event, frozen=True):
    status: Structure[Literal["done", "stopped", "failed"]]
    reason: Words[str | None] = None
    cause: Structure[EndCause | None] = None


# The model


class Requested(_Event, frozen=True):
    model: Structure[str]
    place: Structure[int] = 0  # in the agent's list of models
    summary: Structure[bool] = False  # it asks for a summary of the history, and is no round


class Replied(_Event, frozen=True):
    request: Structure[int]
    message: Messages[Message]
    ending: Structure[Ending]
    usage: Structure[Usage]
    cost: Structure[Decimal | None] = None
    currency: Structure[str] = "USD"
    detail: Words[str] = ""
    coerce: Structure[bool] = False  # its model has coerce=True


class Unanswered(_Event, frozen=True):
    request: Structure[int]
    error: Words[str]
    usage: Structure[Usage]
    currency: Structure[str] = "USD"
    forget: Structure[bool] = False  # the provider refuses the reasoning so far


class Noted(_Event, frozen=True):
    """Words of ours to the model."""

    text: Words[str]


class Overflowed(_Event, frozen=True):
    """No model had room for the request."""


class Compacted(_Event, frozen=True):
    """From here on, these messages are sent in place of all that came before."""

    messages: Messages[tuple[Message, ...]]


# A call. machine/calls/transitions.py says which of these may follow which status.


class CallEvent(_Event, frozen=True):
    call: Structure[str]


class Admitted(CallEvent, frozen=True):
    """The call is valid and permitted, and nobody is asked about it."""

    values: Members[Values]
    approver: Structure[str | None] = None


class Held(CallEvent, frozen=True):
    """The call waits for a person. Votes that were given before this event lapse."""

    values: Members[Values]
    expires: Structure[float]
    rule: Structure[Rule] = "confirm"
    request: Members[ApprovalRequest] = ApprovalRequest()
    earlier: Structure[str | None] = None  # the same write, done before, which the person is shown
    # What else they are told of: rules, and ids of similar calls.
    warnings: Structure[tuple[str, ...]] = ()
    draws: Members[tuple[QuotaCharge, ...]] = ()
    over: Structure[tuple[str, ...]] = ()  # the quotas that the person is asked to exceed
    note: Words[str] = ""
    idempotency_key: Key[str | None] = None  # as it would be if the call started now
    definition: Structure[str] = ""  # a digest of the tool, as the process that asked had it
    deployed: Structure[float] = 0  # when that process had loaded its agent


class Vote(CallEvent, frozen=True):
    by: Name[str]
    # An operator of no tenant, and not the tenant's person of that id.
    outsider: Structure[bool] = False
    reason: Words[str] = ""


class Endorsed(Vote, frozen=True):
    """An approval, with more to come."""


class Approved(Vote, frozen=True):
    """The last approval that the call needed."""


class Objected(Vote, frozen=True):
    """A denial. Unlike an approval's, its reason is told to the model."""


class Escalated(CallEvent, frozen=True):
    """The call is overdue, and from here on this scope may decide it too."""

    scope: Structure[str]


class Halted(CallEvent, frozen=True):
    """Its tool is switched off. The call keeps its approvals, and its time stands still."""


class Continued(CallEvent, frozen=True):
    """Its tool is switched on again."""


class Reopened(CallEvent, frozen=True):
    """An expired call was asked again, as the call of another run."""

    by: Name[str]
    run: Structure[str]


class Edited(CallEvent, frozen=True):
    by: Name[str]
    arguments: Arguments[str]


class Claimed(CallEvent, frozen=True, kw_only=True):
    """From here on the call may have happened, so it holds its key and its share of quotas."""

    idempotency_key: Key[str | None] = None  # None for a later attempt, which keeps the first one's
    key_from: Structure[str | None] = None  # the earlier try that handed that key on
    key_was_sent: Structure[bool] = False  # by an attempt whose outcome never came


class Started(Claimed, frozen=True):
    attempt: Structure[str] = ""  # an id, under which its process vouches for it
    draws: Members[tuple[QuotaCharge, ...]] = ()
    has_receipt: Structure[bool] = False  # which commits with its effects, in the tool's database


class Suspended(Claimed, frozen=True):
    """The store was restored, so this pending write may have run in the time that was lost."""


class Cleared(CallEvent, frozen=True):
    """A suspended call is known not to have run, and waits as it did before."""

    by: Name[str]


class Reinstated(Cleared, frozen=True):
    """As `Cleared`, for a call that had all its approvals."""


class Found(CallEvent, frozen=True):
    """A search gave these deferred tools, which the model is shown from here on."""

    tools: Structure[tuple[str, ...]]


class Charged(CallEvent, frozen=True):
    amount: Structure[Decimal]
    id: Structure[str] = ""  # so that writing it a second time can be noticed


class Deferred(CallEvent, frozen=True):
    until: Structure[float]


class Postponed(CallEvent, frozen=True):
    """A call with a receipt has no outcome yet. Its database will tell, and nobody is asked."""

    until: Structure[float]
    is_last: Structure[bool] = False  # it does not run again, and only its receipt is read


class Completed(CallEvent, frozen=True):
    """The outcome of a deferred call arrived. It may come before the tool has deferred."""

    happened: Structure[bool]
    by: Name[str]
    result: Words[str]
    whole: Words[str | None] = None  # as `Returned` has it


class Doubted(CallEvent, frozen=True):
    why: Words[str]
    cause: Structure[DoubtCause | None] = None  # None where `why` is in a tool's own words


class Released(CallEvent, frozen=True):
    by: Name[str]
    reason: Words[str] = ""


class Stepped(CallEvent, frozen=True):
    """An action's function asked for its next step, which is a call of its own."""

    tool: Structure[str]
    arguments: Arguments[str]


class Aborted(CallEvent, frozen=True):
    """An action takes no further step, and those that were done are undone, last first."""

    why: Words[str]
    note: Words[str] = ""


class UndoAsked(CallEvent, frozen=True):
    """Unless the call is an action, this makes its undo, which is a call of its own."""

    by: Name[str | None] = None  # None where the step's own action undoes it
    reason: Words[str] = ""


class Undone(CallEvent, frozen=True):
    pass


class UndoFailed(CallEvent, frozen=True):
    why: Words[str]


class Result(CallEvent, frozen=True):
    """Each of these gives a call the one result that the model is sent."""

    result: Words[str]


class Returned(Result, frozen=True):
    attachments: Words[tuple[Attachment, ...]] = ()
    is_text: Structure[bool] = False  # the tool gave a string, though it reads as JSON
    original: Words[str | None] = None  # JSON of the result as its MCP server gave it
    whole: Words[str | None] = None  # of a result that was cut, for its action and its undo
    repeat_of: Structure[str | None] = None  # a call that only the tool's database knows of
    idempotency_key: Key[str | None] = None  # of its receipt


class Failed(Result, frozen=True):
    keeps_key: Structure[bool] = False  # the next try has the same idempotency key
    note: Words[str] = ""


class Repeated(Result, frozen=True):
    repeat_of: Structure[str]
    idempotency_key: Key[str | None] = None
    original: Words[str | None] = None  # for a step: the earlier call's own result


class Refused(Result, frozen=True):
    rule: Structure[Rule | None] = None
    note: Words[str] = ""
    repeat_of: Structure[str | None] = None
    # What it asked of its quotas, if one of them refused it.
    draws: Members[tuple[QuotaCharge, ...]] = ()


class Denied(Result, frozen=True):
    repeat_of: Structure[str | None] = None


class Expired(Result, frozen=True):
    pass


class Skipped(Result, frozen=True):
    pass


class Settled(Result, frozen=True):
    by: Name[str]


class SettledDone(Settled, frozen=True):
    whole: Words[str | None] = None  # as `Returned` has it


class SettledFailed(Settled, frozen=True):
    pass


class Contradicted(CallEvent, frozen=True):
    """Later evidence showed that the outcome, which the model has been told, was wrong."""

    result: Words[str]
    by: Name[str | None] = None  # None if it was the tool's own late result
    whole: Words[str | None] = None  # as `Returned` has it


Event = (
    (Opened | Prepared | Resumed | Paused | Cancelled | Superseded | Ended)
    | (Requested | Replied | Unanswered | Noted | Overflowed | Compacted)
    | (Admitted | Held | Endorsed | Approved | Objected | Edited)
    | (Started | Charged | Deferred | Postponed | Completed | Doubted | Released | Contradicted)
    | (Returned | Failed | Repeated | Refused | Denied | Expired | Skipped)
    | (SettledDone | SettledFailed | Suspended | Cleared | Reinstated)
    | (Stepped | Aborted | UndoAsked | Undone | UndoFailed)
    | (Escalated | Halted | Continued | Reopened | Found)
)

_encode = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(dumps(value))).encode
decode = msgspec.json.Decoder(Event, float_hook=Number).decode


def encode(value: object) -> str:
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return _encode(fix_all_surrogates(value)).decode()


def with_time(event: Event, now: float) -> Event:
    return msgspec.structs.replace(event, at=now)
