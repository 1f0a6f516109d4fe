"""The store, and the processes that share it."""

import asyncio
import copy
import dataclasses
import time
from contextlib import suppress

from simulation import shop
from simulation.scheduler import Loop
from toolpost import StoreError, ToolpostError
from toolpost.journal.database.base import Database
from toolpost.journal.database.restores import Origin
from toolpost.journal.database.sqlite import Sqlite
from toolpost.journal.runs import heartbeat, leases
from toolpost.journal.store import Store
from toolpost.runtime.agent import engine_of
from toolpost.runtime.engine import Engine

_WORKER_POLL_SECONDS = 1.0


class Mark:
    """In place of the file beside a store."""

    place = 0

    def look(self):
        return Origin(str(self.place))

    def set(self, stamp):
        """A restore is seen by its place alone."""


class Disk:
    """One real SQLite database, which can go back to what it had last synced."""

    def __init__(self):
        self.database = Sqlite(":memory:")
        self.mark = self.database._mark = Mark()
        self.database.write_now(lambda transaction: None)
        self._connection = self.database._writer.raw
        self._connection.text_factory = str  # which is quicker, and nothing here is damaged
        self._empty = self._synced = self._connection.serialize()

    def wipe(self, clock):
        """The store's clock is the true one."""
        self.restore(self._empty)
        self.mark.place = 0
        self._connection.create_function("clock", 0, clock)
        self.database._writer.now = clock

    def backup(self):
        return self._connection.serialize()

    def restore(self, backup):
        self._synced = backup
        self.lose_unsynced()
        self.mark.place += 1

    def rows(self, sql):
        return self._connection.execute(sql).fetchall()

    def sync(self):
        self._synced = self._connection.serialize()

    def lose_unsynced(self):
        self._connection.deserialize(self._synced)

    def text(self):
        """But for its origin, which is dated by the real clock when the store is made."""
        return "\n".join(row for row in self._connection.iterdump() if "toolpost_origin" not in row)


class _RollbackError(Exception):
    pass


class Link(Database):
    """One process's way to the store. A transaction is one step, with a wait on either side."""

    name = "simulated"

    def __init__(self, process):
        self._process = process
        self._world = process.world

    async def read(self, work):
        return await self._send(work, False, False, self._fault("read"))

    async def write(self, work, durable=True):
        return await self._send(work, True, durable, self._fault("write"))

    def read_now(self, work, seconds=None):
        return self._transact(work, False, False, self._fault("look"))

    def write_now(self, work, durable=True, seconds=None):
        return self._transact(work, True, durable, self._fault("beat"))

    def scrub(self):
        """The database has no file."""

    def _fault(self, place):
        """An outage counts as one fault, however many operations fail in it."""
        is_full = place in ("write", "beat") and self._world.now < self._world.disk_full_until
        if self._process.reaches_store and not is_full:
            return self._world.faults.at(place)
        return None

    def _send(self, work, writes, durable, fault):
        """As in a thread, the work is done even if the wait for it is cancelled."""
        loop, world = self._process.loop, self._world
        answer = loop.create_future()

        def perform():
            try:
                outcome = answer.set_result, self._transact(work, writes, durable, fault)
            except Exception as error:
                outcome = answer.set_exception, error
            if fault == "slow answer":
                loop.call_later(world.faults.seconds(0.005, 2), deliver, *outcome)
            else:
                deliver(*outcome)

        def deliver(settle, value):
            if not answer.done():
                settle(value)

        delay = world.random.random() * 0.004
        if fault == "slow store":
            delay = world.faults.seconds(0.005, 2)
        loop.call_later(delay, perform)
        return answer

    def _transact(self, work, writes, durable, fault):
        world, database = self._world, self._world.disk.database
        if fault == "store error" or not self._process.reaches_store:
            raise StoreError("The store cannot be reached.")
        world.tally["transactions"] += 1
        self.set_clock(world.now, time.time())
        if not writes:
            return database.read_now(work)
        if fault in ("failed commit", "deadlock"):
            self._roll_back(work)
        if fault == "failed commit" or world.now < world.disk_full_until:
            raise StoreError("The disk is full.")
        result = database.write_now(work, durable=False)
        if durable and "power cut" in world.faults.kinds:
            world.disk.sync()
        if fault == "lost commit answer":
            raise StoreError("The store gave no answer.")
        return result

    def _roll_back(self, work):
        def doomed(transaction):
            work(transaction)
            raise _RollbackError

        with suppress(_RollbackError):
            self._world.disk.database.write_now(doomed, durable=False)


class Heartbeat(heartbeat.Heartbeat):
    """The real one, with the scheduler in place of its thread."""

    def __init__(self, link, loop):
        super().__init__(link)
        self._loop = loop
        self.is_beating = False

    def start(self):
        self.is_beating = True
        self._loop.call_later(heartbeat.LOOK_SECONDS, self._tick)

    def _tick(self):
        self.is_beating = not self.stop_if_idle()
        if self.is_beating:
            self.beat()
            self.start()


class Process:
    """It serves people's requests. A worker also advances due runs, and delivers notices."""

    def __init__(self, world, name, is_worker):
        self.world = world
        self.name = name
        self.is_worker = is_worker
        self.is_alive = True
        self.loop = Loop(world.scheduler, self)
        self.answers = {}  # that callers are waiting for, by the task that works on each
        self.absences = []  # when it was frozen, or cut off while others had the store
        self.cut_off_until = 0.0
        self.previews = {}  # the last that it took of each call

        store = Store(Link(self))
        store.heartbeat = Heartbeat(store.database, self.loop)
        self.version = world.version
        self.skew = world.random.uniform(-300, 300) if world.faults.at("start") else 0
        self.agent = copy.copy(shop.agent_of(world.version, world.settings))
        config = dataclasses.replace(engine_of(self.agent).config, loaded=world.now + self.skew)
        self.engine = self.agent._engine = Engine(store, config)
        if is_worker:
            self.loop.create_task(self._work())

    @property
    def reaches_store(self):
        return self.world.now >= max(self.cut_off_until, self.world.outage_until)

    @property
    def is_busy(self):
        """Whether it drives a run, or has a tool at work or a result to store."""
        return self.engine.store.heartbeat.is_beating

    def kill(self):
        self.is_alive = False
        self.loop.freeze()
        for answer in self.answers.values():
            answer.set_exception(ConnectionResetError())
        self.answers.clear()

    def freeze(self, seconds):
        def thaw():
            if self.is_alive:
                self.loop.thaw()

        self.absences.append((self.world.now, self.world.now + seconds))
        self.loop.freeze()
        self.world.outside.call_later(seconds, thaw)

    def partition(self, seconds):
        self.absences.append((self.world.now, self.world.now + seconds))
        self.cut_off_until = max(self.cut_off_until, self.world.now + seconds)

    def seconds_absent(self, start, end):
        return sum(max(0, min(end, back) - max(start, gone)) for gone, back in self.absences)

    def serve(self, request):
        """Gives a future of the outside world. `request` is a function of this process."""

        def reply(task):
            answer = self.answers.pop(task, None)
            if answer is None or answer.done():
                return
            if task.cancelled():
                answer.set_exception(ConnectionResetError())
            elif task.exception():
                answer.set_exception(task.exception())
            else:
                answer.set_result(task.result())

        async def handle():
            return await request(self)

        task = self.loop.create_task(handle())
        task.add_done_callback(reply)
        answer = self.answers[task] = self.world.outside.create_future()
        if self.world.faults.at("request"):
            self.loop.call_later(self.world.faults.seconds(0.001, 1), task.cancel)
        return answer

    async def _work(self):
        self.engine.dispatcher.stay(True)
        advancing = {"reviews": asyncio.create_task(self.engine.keep_reviewing())}
        while True:
            with suppress(StoreError):
                for run_id in await self.engine.read(leases.due_runs, self.agent.name, 8):
                    if run_id not in advancing or advancing[run_id].done():
                        advancing[run_id] = asyncio.create_task(self._advance(run_id))
            await asyncio.sleep(_WORKER_POLL_SECONDS)

    async def _advance(self, run_id):
        with suppress(ToolpostError):
            await self.engine.advance_due(run_id)
