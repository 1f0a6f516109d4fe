"""What a policy replay finds, and the words in which two verdicts are compared."""

from dataclasses import dataclass
from typing import NamedTuple

from toolpost.basics.json_text import Json, to_text
from toolpost.basics.redact import printable
from toolpost.machine import events as ev
from toolpost.machine import replay_assumptions

Verdict = replay_assumptions.Verdict


@dataclass(frozen=True, kw_only=True, repr=False)
class Difference:
    """A call that would not go as it did."""

    run_id: str
    call_id: str
    tool: str
    arguments: Json
    was: str
    would_be: str
    rule: str  # that decides now, or that no longer applies
    why: str

    def __repr__(self) -> str:
        call = f"{self.tool} {to_text(self.arguments)}"
        change = f"was {self.was}, and would be {self.would_be} ({self.rule})."
        return printable(f"{call} {change} {self.why}".strip() + f" [{self.call_id}]")


class Unjudged(NamedTuple):
    """A call that keeps its recorded verdict, since today's needs what the replay lacks."""

    call_id: str
    tool: str
    why: str


class Unchanged(NamedTuple):
    tool: str


Finding = Difference | Unjudged | Unchanged


def outcome_of(verdict: Verdict) -> str:
    """Two verdicts are the same if these words are. Which rule refused makes no difference."""
    match verdict:
        case ev.Started():
            return "run"
        case ev.Held(request=ev.ApprovalRequest(approver=approver, approvals=count)):
            words = "held for approval" if count == 1 else f"held for {count} approvals"
            return f"{words} by {approver}" if approver else words
        case ev.Refused(repeat_of=None):
            return "refused"
    return "a repeat"


def rule_of(verdict: Verdict) -> str:
    if outcome_of(verdict) == "a repeat":
        return "repeat"
    if isinstance(verdict, ev.Refused | ev.Held):
        return verdict.rule or "unknown"  # format 1 did not keep the rule
    return ""


def explanation_of(verdict: Verdict) -> str:
    match verdict:
        case ev.Repeated() | ev.Denied() | ev.Refused() if verdict.repeat_of:
            return f"It repeats {verdict.repeat_of}."
        case ev.Refused():
            return verdict.note or verdict.result
        case ev.Held():
            return verdict.note
    return "That rule no longer stops it."
