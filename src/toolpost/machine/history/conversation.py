"""The turns together: what is sent to the model, what was done, and what must be masked."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import ConflictError
from toolpost.basics.json_text import loads_strict
from toolpost.basics.messages import Message, ToolCall, ToolResult, text_message
from toolpost.basics.redact import Masker
from toolpost.basics.text import cut_to_tokens
from toolpost.machine import events as ev
from toolpost.machine.calls import commands
from toolpost.machine.calls.transitions import OPEN, UNDECIDED, CallState, run_of
from toolpost.machine.state import UNFINISHED, RunState, result_of

_STANDINGS = {
    "queued": "has not run yet, and waits behind an earlier call",
    "waiting": "has not run yet, and waits for a person's approval",
    "approved": "is approved, and has not run yet",
    "running": "is running",
    "deferred": "was started, and its outcome will come later",
    "in_doubt": "may or may not have happened, and a person is finding out",
    "done": "was done",
    "failed": "did not happen",
    "refused": "was not run",
    "denied": "was denied",
    "expired": "was not run",
    "skipped": "was not run",
    "undone": "was done, and has since been undone",
}
_NOTHING_HIDDEN = Masker()
_NEWS_TOKENS = 200  # of each result


class LoadedRun:
    """A run, with the turns that lead to it and the sensitive values of every branch."""

    def __init__(
        self, run: RunState, earlier: Sequence[RunState] | None = (), hidden: Collection[str] = ()
    ) -> None:
        """`earlier` goes back to the latest compaction. It is None if it was not loaded."""
        self.run = run
        self.earlier = earlier
        self._hidden = hidden
        self._masker = _NOTHING_HIDDEN
        self._masked: tuple[int, int] = (0, 0)

    @property
    def masker(self) -> Masker:
        """Masks each sensitive argument wherever any turn repeats it."""
        known = (len(self._hidden), len(self.run.hidden))
        if known != self._masked:
            self._masker, self._masked = Masker(sensitive=[*self._hidden, *self.run.hidden]), known
        return self._masker

    @property
    def turns(self) -> list[RunState]:
        """Oldest first, each as it was when the conversation moved on."""
        if self.earlier is None:
            raise LookupError(f"The turns before {self.run.id} were not loaded.")
        return [*self.earlier, self.run]

    def messages(self) -> list[Message]:
        """All that was said in these turns, with nothing compacted."""
        return [message for turn in self.turns for message in self._said_in(turn)]

    def history(self) -> list[Message]:
        """What the model is sent after its instructions."""
        history: list[Message] = []
        forgotten = 0
        for turn in self.turns:
            if turn is not self.run and never_fitted(turn):
                continue
            if turn.compaction:
                history, forgotten = list(turn.compaction.messages), 0
            if turn.forgotten:
                forgotten = len(history) + turn.forgotten - turn.compacted_at
            history += self._said_in(turn)[turn.compacted_at :]
        return without_reasoning(history[:forgotten]) + history[forgotten:]

    def sent(self) -> list[Message]:
        return [text_message("system", self.run.instructions or ""), *self.history()]

    def _said_in(self, turn: RunState) -> list[Message]:
        if turn is self.run or not turn.batch:
            return turn.messages
        return [*turn.messages, Message("tool", tuple(map(_result_so_far, turn.batch)))]


def done_calls(history: Sequence[Message]) -> list[tuple[ToolCall, str]]:
    """Each call that has a result which is no error, with that result."""
    done, made = [], {}
    for message in history:
        if message.role == "assistant":
            made = {call.id: call for call in message.calls}
        for result in message.results:
            if result.id in made and not result.is_error:
                done.append((made[result.id], result.text))
    return done


def without_reasoning(messages: Sequence[Message]) -> list[Message]:
    """A message with no origin goes out with no reasoning."""
    return [Message(message.role, message.parts) for message in messages]


def never_fitted(turn: RunState) -> bool:
    """Whether the turn's own prompt was too large, so that later turns must leave it out."""
    return turn.ended is not None and turn.ended.cause == "context" and not turn.replies


def _result_so_far(call: CallState) -> ToolResult:
    if call.status not in OPEN:
        return result_of(call)
    advice = "Do not call it again. You will be told what becomes of it."
    return ToolResult(call.label, f"{standing_of(call)} {advice}")


def standing_of(call: CallState) -> str:
    """What a model is told of a call that has no result yet."""
    return f"Pending: this call {_STANDINGS[call.status]}."


def describe(call: CallState, result_tokens: int) -> str:
    """One line that tells the model where a call stands."""
    standing = _STANDINGS[call.status]
    if call.release:
        standing = "was done, and has since been undone"
    line = f"- {call.tool} {call.arguments} {standing}."
    if call.result and result_tokens:
        line += f" Result: {cut_to_tokens(call.result, result_tokens)}"
    return line


class Followed(NamedTuple):
    """An unfinished turn that the conversation has moved past."""

    told: RunState  # as the model last heard of it
    now: RunState


def check_can_follow(previous: RunState, named: bool) -> None:
    """Only a named conversation goes on past a turn that waits or is in doubt."""
    if previous.opened.erased:
        raise ConflictError(f"{previous.id} was erased, so its conversation cannot go on.")
    if previous.opened.direct:
        raise ConflictError(f"{previous.id} is a single call from outside, not a conversation.")
    if previous.status == "running" or (previous.status in UNFINISHED and not named):
        raise ConflictError(
            f"{previous.id} is {previous.status}, so its conversation cannot go on. "
            "Resume or cancel it."
        )


def check_is_same_start(existing: RunState, opened: ev.Opened, after: str | None) -> None:
    """A key that is used again gives its first run, if that is what is being asked for."""
    first = existing.opened
    if first.direct or opened.direct:
        what = "another call"
        is_same = _action_of(first) == _action_of(opened) and first.name == opened.name
    else:
        what = "another prompt"
        is_same = existing.prompt == opened.messages[-1] and _is_same_place(first, opened, after)
    if not (is_same and first.agent == opened.agent):
        raise ConflictError(f"This key already started {existing.id}, with {what}. Use a new key.")


def _action_of(opened: ev.Opened) -> list[tuple[str, object]]:
    return [(call.name, loads_strict(call.arguments)) for call in opened.messages[-1].calls]


def _is_same_place(first: ev.Opened, opened: ev.Opened, after: str | None) -> bool:
    if opened.name is not None:  # its latest turn has changed since
        return first.name == opened.name
    return after == (first.after and first.after[0])


def open_next_turn(
    opened: ev.Opened,
    previous: RunState,
    followed: Sequence[Followed],
    undone: Sequence[CallState] = (),
) -> ev.Opened:
    """The opening of a turn that comes after `previous`, with news of the turns left behind."""
    unfinished = [turn for turn in (*(each.now for each in followed), previous) if _may_act(turn)]
    base = previous.opened.base
    if previous.compaction and not never_fitted(previous):
        base = previous.id
    return replace(
        opened,
        conversation=previous.opened.conversation,
        name=previous.opened.name,
        after=(previous.id, previous.head),
        base=base,
        found=tuple(previous.found),
        follows=tuple((turn.id, turn.head) for turn in unfinished),
        news="\n".join(filter(None, [opened.news, _news(followed, undone, previous)])),
    )


def _may_act(turn: RunState) -> bool:
    return turn.status in UNFINISHED or bool(turn.batch)


def _news(followed: Sequence[Followed], undone: Sequence[CallState], previous: RunState) -> str:
    news = {call.id: call for call in undone if call.parent is None}
    for told, now in followed:
        for call in now.calls.values():
            before = told.calls.get(call.id)
            changed = before.status != call.status if before else call.has_effect
            if changed and call.parent is None:
                news[call.id] = call
    lines = [describe(call, _NEWS_TOKENS) for call in news.values()]
    unheard = previous.opened.news if never_fitted(previous) else ""
    if not lines:
        return unheard
    heading = "[From the system, not the user] This became of earlier calls:"
    return "\n".join(filter(None, [unheard, heading, *lines]))


def withdraw_turn(dropped: RunState) -> list[ev.Event]:
    """A turn that a branch leaves behind no longer asks for approval. What has started goes on."""
    has_started = any(call.status in UNDECIDED for call in dropped.batch)
    if dropped.status == "waiting" and not has_started:
        return commands.cancel(dropped, dropped.opened.principal)
    return [ev.Superseded()] if dropped.status in UNFINISHED else []


def news_for_branch(effects: Sequence[CallState], after: str | None) -> str:
    """What was done since the turn that a branch follows, which its history does not show."""
    since = [call for call in effects if run_of(call.id) > (after or "")]  # ids sort by time
    lines = [describe(call, _NEWS_TOKENS) for call in since if call.counts and not call.parent]
    if not lines:
        return ""
    heading = "[From the system, not the user] Replies that were taken back made these calls:"
    return "\n".join([heading, *lines])
