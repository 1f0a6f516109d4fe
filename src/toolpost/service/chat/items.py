"""A turn as a chat window shows it, in items that belong to no protocol. All of it is masked."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from toolpost.basics.json_text import Json, to_text
from toolpost.basics.messages import Message
from toolpost.basics.redact import Masker
from toolpost.machine import views, visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.record import arguments_of, result_of
from toolpost.machine.calls.transitions import OPEN, UNSTARTED, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunStatus
from toolpost.runtime.live_deltas import LiveDelta, with_secrets
from toolpost.service.chat.requests import approval_id

Kind = Literal["reasoning", "text"]

_WAITING_TEXTS = {
    "in_doubt": "It is not yet known whether this went through. Someone will find out.",
    "waiting": "This is waiting for approval. You can keep talking in the meantime.",
    "deferred": "This is under way, and its outcome will come later.",
}
_CAUTIONS = {
    "repeat": "The same may already have been done.",
    "withdrawn": "This was asked for earlier in the conversation.",
    "quota": "It goes over a limit.",
    "preview": "What it would change is no longer what was approved.",
}
_NOT_DONE = {
    "denied": "This was denied.",
    "expired": "This was not done, since nobody decided in time.",
    "undone": "This was done, and then undone.",
}


class Words(NamedTuple):
    reply_id: str
    kind: Kind
    text: str


class Discard(NamedTuple):
    """The words of this reply are taken back."""

    reply_id: str


class Called(NamedTuple):
    reply_id: str
    call_id: str
    tool: str
    arguments: Json


class Progress(NamedTuple):
    call_id: str
    text: str


class Result(NamedTuple):
    call_id: str
    text: str
    is_done: bool
    refused_approval: str | None  # the id of the request that this person denied


class Waiting(NamedTuple):
    """Our own words: the turn waits for something that this person cannot decide."""

    id: str
    status: str
    text: str


class Question(NamedTuple):
    """This person is asked to approve a call."""

    id: str
    call: Called
    message: str | None
    expires: str | None
    editable: list[str]


class Ending(NamedTuple):
    run_id: str
    status: RunStatus
    problem: str | None
    questions: list[Question]


Item = Words | Discard | Called | Progress | Result | Waiting | Ending


def reply_id(run_id: str, request: int) -> str:
    return f"{run_id}_{request}"


class ItemBuilder:
    """Tells one turn, and remembers what it has told."""

    def __init__(self, access: Access, secrets: Masker, heard_until: int = -1) -> None:
        """The words of the replies up to the request `heard_until` are left out."""
        self._access = access
        self._secrets = secrets
        self._heard_until = heard_until
        self._request = max(0, heard_until)  # the one that is being told
        self._has_told_words = False
        self._told: dict[Kind, list[str]] = {"reasoning": [], "text": []}
        self._called: set[str] = set()
        self._finished: set[str] = set()

    def whole(self, loaded: LoadedRun) -> list[Item]:
        return [*self.news(loaded), *self.ending(loaded)]

    def live(self, delta: LiveDelta) -> Iterator[Item]:
        if delta.kind == "progress":
            yield Progress(delta.call_id, delta.text)
        elif delta.kind in ("reasoning", "text") and delta.request == self._request:
            self._told[delta.kind].append(delta.text)
            yield Words(reply_id(delta.run_id, delta.request), delta.kind, delta.text)

    def news(self, loaded: LoadedRun) -> Iterator[Item]:
        """What the journal holds, and has not been told."""
        run = loaded.run
        while self._request < len(run.requests):
            request = run.requests[self._request]
            is_latest = self._request == len(run.requests) - 1
            if request.finished is None and is_latest:
                return
            if not self._has_told_words and self._request > self._heard_until:
                yield from self._rest_of(loaded, None if request.summary else request.message)
            self._has_told_words = True
            calls = [call for call in run.calls.values() if call.request == self._request]
            for call in calls:
                yield from self._news_of(loaded, call)
            if any(call.status in OPEN for call in calls):
                return
            self._request += 1
            self._has_told_words = False

    def ending(self, loaded: LoadedRun) -> Iterator[Item]:
        """For a run that rests."""
        run = loaded.run
        if any(self._told.values()):  # as the history does, which holds no unfinished reply
            yield Discard(reply_id(run.id, self._request))
        pending = views.pending_calls(run)
        others = [call for call in pending if not self._may_decide(loaded, call)]
        for call in others:
            yield from self._announce(loaded, call)
        if others:
            status = others[0].status
            yield Waiting(f"{others[0].id}_{status}", status, _WAITING_TEXTS[status])
        problem = None
        if run.status in ("failed", "stopped"):
            problem = visibility.reason_for(self._access, loaded) or f"The run has {run.status}."
        yield Ending(run.id, run.status, problem, self.questions(loaded))

    def questions(self, loaded: LoadedRun) -> list[Question]:
        return [
            self._question(loaded, call)
            for call in views.pending_calls(loaded.run)
            if self._may_decide(loaded, call)
        ]

    def _rest_of(self, loaded: LoadedRun, message: Message | None) -> Iterator[Item]:
        """The journal's reply is the true one, so live words that differ from it are taken back."""
        id = reply_id(loaded.run.id, self._request)
        mask = with_secrets(self._secrets, loaded).known
        whole: dict[Kind, str] = {"reasoning": "", "text": ""}
        if message:
            whole = {"reasoning": mask(message.reasoning), "text": mask(message.text)}
        told = {kind: "".join(pieces) for kind, pieces in self._told.items()}
        self._told = {"reasoning": [], "text": []}
        if not all(whole[kind].startswith(told[kind]) for kind in whole):
            told = dict.fromkeys(whole, "")
            yield Discard(id)
        for kind, text in whole.items():
            if rest := text[len(told[kind]) :]:
                yield Words(id, kind, rest)

    def _news_of(self, loaded: LoadedRun, call: CallState) -> Iterator[Item]:
        """A call is shown once its turn has come, since a client waits for every call it knows."""
        if call.status in UNSTARTED or call.id in self._finished or call.is_undo:
            return
        if call.parent and call.parent.status in OPEN and call.id not in self._called:
            return  # until its action has ended, a step may yet be undone
        yield from self._announce(loaded, call)
        if call.status not in OPEN:
            self._finished.add(call.id)
            decider = call.decision and call.decision.by
            is_refused = call.status == "denied" and decider == loaded.run.opened.principal
            yield Result(
                call.id,
                _outcome(loaded, call),
                is_done=call.status == "done" and not call.release,
                refused_approval=approval_id(call) if is_refused else None,
            )

    def _announce(self, loaded: LoadedRun, call: CallState) -> Iterator[Item]:
        if call.id not in self._called:
            self._called.add(call.id)
            yield self._call(loaded, call)

    def _call(self, loaded: LoadedRun, call: CallState) -> Called:
        arguments = shown_arguments(loaded, call, self._secrets)
        id = reply_id(loaded.run.id, call.request)
        return Called(id, call.id, call.tool, arguments)

    def _may_decide(self, loaded: LoadedRun, call: CallState) -> bool:
        run = loaded.run
        actions = visibility.call_actions(self._access, run, call, time.time())
        return run.status == "waiting" and "approve" in actions

    def _question(self, loaded: LoadedRun, call: CallState) -> Question:
        record = visibility.call_for(self._access, loaded, call, to_decide=False)
        sentences = [record["summary"], *map(_CAUTIONS.get, visibility.cautions(call))]
        if record["preview"] is not None:
            sentences.append(f"It would change: {to_text(self._secrets.deep(record['preview']))}")
        return Question(
            id=approval_id(call),
            call=self._call(loaded, call),
            message=" ".join(filter(None, sentences)) or None,
            expires=record["expires"],
            editable=record["editable"],
        )


def _outcome(loaded: LoadedRun, call: CallState) -> str:
    if call.status == "done" and call.release:
        return _NOT_DONE["undone"]
    if call.status == "done":
        return result_of(loaded, call) or ""
    why = visibility.refusal_for_customer(loaded, call)
    if call.rule == "quota" and call.status == "refused":
        why = "It would go over a limit."
    return " ".join(filter(None, [_NOT_DONE.get(call.status, "This was not done."), why]))


def shown_arguments(loaded: LoadedRun, call: CallState, secrets: Masker) -> Json:
    arguments: Json = secrets.deep(arguments_of(loaded, call))
    return arguments
