"""Customers and staff. They live outside the processes, and note what they sent and were told."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from simulation.model import name_among, some_call
from toolpost import ConflictError, ForbiddenError, NotFoundError, Principal, StoreError, UsageError
from toolpost.basics.json_text import loads
from toolpost.journal.runs.read import find_call
from toolpost.machine.access import OPERATOR, Access
from toolpost.machine.calls.transitions import PENDING, run_of
from toolpost.runtime.engine import UnavailableError
from toolpost.runtime.new_runs import new_run

TENANTS = ("acme", "zenith")
STAFF = {"li": {"support"}, "mo": {"finance"}, "kim": {"support", "finance"}}
UNANSWERED = (StoreError, ConnectionResetError)  # it may have been done, or not
REFUSED = (ConflictError, ForbiddenError, NotFoundError, UnavailableError)


async def insist(world, request):
    """Send a request until it is answered."""
    while True:
        with suppress(*UNANSWERED):
            return await world.send(request)
        await asyncio.sleep(world.faults.seconds(1, 12))


@dataclass
class Chat:
    label: str
    is_named: bool
    turns: list[str] = field(default_factory=list)  # ids, as far as the customer was told them


def _history_with_tip(chat):
    made = {"name": "tip", "arguments": json.dumps({"ref": f"{chat.label}/a"})}
    return [
        {"role": "user", "content": "Tip the courier."},
        {"role": "assistant", "tool_calls": [{"id": "t", "type": "function", "function": made}]},
        {"role": "tool", "tool_call_id": "t", "content": "Tipped."},
    ]


class Customer:
    def __init__(self, world, principal):
        self._world = world
        self._random = world.random
        self._principal = principal
        self._stored_words = []
        self._unanswered_words = []  # which may yet be stored
        self._chat = self._new_chat()

    async def live(self):
        actions = [self._say] * 8 + [self._say_at_once, self._call, self._resume] * 2
        actions += [self._cancel, self._change_chat]
        while not self._world.is_calm:
            action = self._random.choice(actions)
            if self._random.random() < 0.015:
                action = self._erase
            doing = self._world.spawn(self._ignoring_refusals(action))
            await asyncio.wait([doing], timeout=self._world.faults.seconds(2, 40))
            await asyncio.sleep(self._random.random() * 8)

    async def _ignoring_refusals(self, action):
        with suppress(ConflictError, NotFoundError, UnavailableError):
            await action(self._chat)

    def _new_chat(self):
        return Chat(f"chat-{self._world.next_number()}", is_named=self._random.random() < 0.5)

    async def _change_chat(self, chat):
        self._chat = self._new_chat()

    async def _say(self, chat, wish=""):
        """An unnamed chat goes on from one of its last turns, so it has branches."""
        words = f"words-{self._world.next_number()}."
        options = {"principal": self._principal, "key": words}
        if chat.is_named:
            options["conversation"] = chat.label
            if not chat.turns and self._world.faults.at("new chat"):
                options["history"] = _history_with_tip(chat)
        elif chat.turns:
            options["after"] = self._random.choice(chat.turns[-3:])
        else:
            words = options["key"] = f"words-{chat.label.removeprefix('chat-')}."
        prompt = f"{chat.label} {words}{wish}"
        self._unanswered_words.append(words)
        if self._random.random() < 0.5:
            run_id = await self._submit(prompt, options)
        else:
            run = await insist(self._world, lambda process: process.agent.run(prompt, **options))
            run_id = run.id
        chat.turns.append(run_id)
        if "history" in options:
            self._world.imports.append((run_id, f"{chat.label}/a", self._world.now))
        self._unanswered_words.remove(words)
        self._stored_words.append(words)

    async def _submit(self, prompt, options):
        def submit(process):
            return process.engine.submit(new_run(process.engine.config, prompt, options))

        conversation = await insist(self._world, submit)
        self._world.submitted.append(conversation.run.id)
        return conversation.run.id

    async def _say_at_once(self, chat):
        for _ in range(3):
            self._world.spawn(self._ignoring_refusals(partial(self._say, wish=" Tip.")))

    async def _call(self, chat):
        """The same key is sent twice, as by a client that retries too soon."""
        number = self._world.next_number()
        tool, arguments = some_call(self._world, chat.label if chat.is_named else f"call-{number}")
        options = {"key": f"call-{number}", "conversation": chat.label if chat.is_named else None}

        def call(process):
            return process.agent.call(
                name_among(process.engine.config.tools, tool), arguments, self._principal, **options
            )

        self._world.tally["direct calls"] += 1
        for _ in range(2):
            self._world.spawn(self._ignoring_refusals(lambda _: insist(self._world, call)))

    async def _resume(self, chat):
        if chat.turns:
            run_id = self._random.choice(chat.turns[-3:])
            with suppress(*UNANSWERED):
                await self._world.send(lambda each: each.agent.resume(run_id, self._principal))

    async def _cancel(self, chat):
        unfinished = self._world.staff.runs_of[self._principal.tenant, self._principal.id]
        if candidates := chat.turns[-1:] + unfinished[-1:]:
            run_id = self._random.choice(candidates)
            run = await insist(self._world, lambda each: each.agent.cancel(run_id, self._principal))
            if run.status != "done":
                self._world.cancelled[run_id] = self._world.now

    async def _erase(self, chat):
        words = [each for each in self._stored_words if each not in self._unanswered_words]
        try:
            await insist(self._world, lambda process: process.agent.erase(self._principal))
        finally:
            self._world.erase_requests.append((self._principal, self._world.now))
        self._world.erasures.append(words)
        self._chat = self._new_chat()


class Sight(NamedTuple):
    """A call as a member of staff saw it."""

    id: str
    status: str
    version: int
    arguments: dict
    at: float
    warnings: tuple[str, ...]
    preview: object


class Approval(NamedTuple):
    by: Principal
    amount: int | None
    looked_at: float
    preview: object


class Staff:
    """They learn of calls only from notices, so a lost notice leaves a run that never ends."""

    def __init__(self, world):
        self.notices = set()  # (type, the id of its call or run)
        self.runs_of = defaultdict(list)
        self.approvals = defaultdict(list)  # all that were sent, by call
        self.found_nothing = defaultdict(list)  # when the ledger was seen to lack a call
        self.acknowledged = []  # (decision, call id, who made it)
        self._world = world
        self._random = world.random

    def receive(self, notice):
        self._world.note("notice:", notice.id, notice.type)
        self.notices.add((notice.type, notice.call.id if notice.call else notice.run_id))
        person = notice.principal
        if notice.type in ("call.waiting", "call.in_doubt"):
            self.runs_of[person.tenant, person.id].append(notice.run_id)
            for _ in range(self._random.choice([1, 1, 2])):
                self._world.spawn(self._attend_to(notice.call.id, person))
        elif notice.type == "run.ended" and self._random.random() < 0.2:
            self._world.spawn(self._undo_something(person.tenant))

    def go_through_inbox(self):
        """After a restore, whose calls in doubt were told of long ago."""
        sql = f"SELECT id, tenant, principal FROM toolpost_calls WHERE status IN {PENDING}"
        for id, tenant, person in self._world.disk.rows(sql):
            self._world.spawn(self._attend_to(id, Principal(person, tenant=tenant)))

    def tell_of_payout(self, call_id, **outcome):
        """The bank's webhook, which may come before the tool has returned, or too late."""

        async def tell():
            await asyncio.sleep(self._world.faults.seconds(0.1, 30))
            await self._decide(
                "complete",
                call_id,
                "bank",
                lambda p: p.agent.complete(call_id, by="bank", **outcome),
            )

        self._world.spawn(tell())

    async def _attend_to(self, call_id, requester):
        while True:
            await asyncio.sleep(self._world.faults.seconds(0.3, 15))
            sight = await self._look_at(call_id, requester.tenant)
            if sight and sight.status == "expired" and self._random.random() < 0.3:
                await self._ask_again(call_id, requester.tenant)
            if sight is None or sight.status not in PENDING:
                return
            if self._random.random() < 0.05:
                await self._intrude(sight, requester.tenant)
            if sight.status == "waiting":
                is_over = await self._judge(sight, requester)
            else:
                is_over = sight.status == "deferred" or await self._settle(sight, requester.tenant)
            if is_over and not self._world.changes.restores:
                return

    async def _look_at(self, call_id, tenant):
        def look(process):
            return process.engine.read(find_call, Access.of_whole_store(tenant=tenant), call_id)

        try:
            _, call = await insist(self._world, look)
        except NotFoundError:
            return None
        arguments, warnings = loads(call.arguments), call.hold.warnings if call.hold else ()
        preview = call.hold and call.hold.request.preview and loads(call.hold.request.preview)
        now = self._world.now
        return Sight(call.id, call.status, call.version, arguments, now, warnings, preview)

    def _someone(self, tenant):
        name = self._random.choice(["li", "mo", "kim", "kim"])
        return Principal(name, STAFF[name], tenant)

    async def _judge(self, sight, requester):
        """Whether that was the last decision that the call needed."""
        by, roll = self._someone(requester.tenant), self._random.random()
        if roll < 0.05:
            by = Principal(requester.id, STAFF["kim"], requester.tenant)
        access, id, version = Access.of_decider(by), sight.id, sight.version
        is_known_repeat = set(sight.warnings) - {"restored"} or id in self._world.changes.lost
        if roll > 0.88 or (sight.warnings and is_known_repeat):
            return await self._decide(
                "deny", id, by.id, lambda p: p.engine.decisions.deny(access, id, "No.", version)
            )
        amount, edit = sight.arguments.get("amount"), None
        if amount and roll > 0.7:
            amount = self._random.choice([10, 20, 30])
            edit = {"amount": amount}
        self.approvals[id].append(Approval(by, amount, sight.at, sight.preview))
        with suppress(UsageError):  # an edit that could not run
            await self._decide(
                "edit" if edit else "approve",
                id,
                by.id,
                lambda process: process.engine.decisions.approve(access, id, edit, version),
            )
        return False

    async def _settle(self, sight, tenant):
        """They go by the ledger, and do not wait to see whether the tool is still at work."""
        id, by = sight.id, self._someone(tenant)
        if self._random.random() < 0.3:
            with suppress(*UNANSWERED, *REFUSED):
                await self._world.send(lambda p: p.agent.resume(run_of(id)))
            return False
        happened = id in self._world.bank.ledger
        if not happened:
            self.found_nothing[id].append(self._world.now)
        return await self._decide(
            "settle", id, by.id, lambda p: p.agent.settle(id, happened=happened, by=by), once=True
        )

    async def _ask_again(self, id, tenant):
        by = self._someone(tenant)
        if self._world.version.has_new_tools:
            await self._decide("reopen", id, by.id, lambda p: p.agent.reopen(id, by=by))

    async def _undo_something(self, tenant):
        """They reverse a write by hand and release it, or have toolpost undo a whole exchange."""
        done = [
            effect
            for effect in list(self._world.bank.ledger.values())[-6:]
            if effect.tenant == tenant and effect.was_answered and not effect.undone_at
        ]
        if not done:
            return
        effect, by = self._random.choice(done), Principal("kim", STAFF["kim"], tenant)
        if effect.ref.startswith("call_"):
            id = effect.ref
            await self._decide("undo", id, by.id, lambda p: p.agent.undo(id, by=by))
        else:
            effect.undone_at = self._world.now
            id = effect.call_id
            await self._decide("release", id, by.id, lambda p: p.agent.release(id, by=by))

    async def _intrude(self, sight, tenant):
        """The operator of another shop, who has the same name and scopes as one of this."""
        (other,) = set(TENANTS) - {tenant}
        by = Principal("kim", {OPERATOR, *STAFF["kim"]}, other)
        request = self._random.choice(
            [
                lambda process: process.agent.approve(sight.id, by=by),
                lambda process: process.agent.settle(sight.id, happened=True, by=by),
                lambda process: process.agent.cancel(run_of(sight.id), by),
            ]
        )
        self._world.tally["intrusions"] += 1
        with suppress(NotFoundError, *UNANSWERED):
            await self._world.send(request)
            self._world.require(False, f"another tenant reached {sight.id}")

    async def _decide(self, decision, call_id, by, request, once=False):
        self._world.note(by, "sends", decision, call_id)
        try:
            await (self._world.send(request) if once else insist(self._world, request))
        except (*REFUSED, *UNANSWERED):
            return False
        self._world.note(by, "is told yes:", decision, call_id)
        self._world.tally[f"decisions: {decision}"] += 1
        self.acknowledged.append((decision, call_id, by))
        return True
