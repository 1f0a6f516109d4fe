"""One seed: minutes of traffic under faults, then calm until every run has ended."""

import asyncio
import gc
import hashlib
import itertools
import logging
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from simulation import database, model, shop
from simulation.bank import Bank
from simulation.changes import Changes
from simulation.faults import Faults
from simulation.oracle import Oracle
from simulation.people import TENANTS, Customer, Staff
from simulation.processes import Disk, Process
from simulation.scheduler import EPOCH, Loop, Scheduler
from toolpost import Principal, ToolpostError
from toolpost.machine.state import UNFINISHED

STORM_SECONDS = 180
CALM_SECONDS = 900  # after which a run that has not ended is stuck

_RECONNECT_SECONDS = 4
_IS_BUSY = f"""
    SELECT 1 FROM toolpost_runs WHERE status IN {UNFINISHED}
    UNION ALL SELECT 1 FROM toolpost_notices LIMIT 1
"""


class BrokenPromiseError(Exception):
    pass


class World:
    def __init__(self, seed, disk, show=None, only=None):
        self.random = random.Random(seed)
        self.scheduler = Scheduler()
        self.outside = Loop(self.scheduler)
        self.faults = Faults(self.random, self.note, only)
        self.disk = disk
        self.settings = self.random.randrange(len(shop.SETTINGS))
        self.version = shop.Version(has_new_tools=self.random.random() < 0.5)
        self.changes = Changes(self)
        self.bank = Bank(self)
        self.database = database.ShopDatabase(self)
        self.staff = Staff(self)
        self.next_number = itertools.count(1).__next__
        self.tally = Counter()
        self.is_calm = False
        self.outage_until = self.disk_full_until = 0.0

        # What the outside world has seen, for the oracle.
        self.submitted = []
        self.cancelled = {}
        self.erasures = []
        self.erase_requests = []
        self.summaries = []
        self.imports = []
        self.cut_labels = set()

        self._show = show
        self._processes = []
        self._broken = []

    @property
    def now(self):
        return self.scheduler.now

    @property
    def elapsed(self):
        return self.now - EPOCH

    def note(self, *words):
        if self._show:
            process = self.scheduler.running.process
            self._show(f"{self.elapsed:10.4f}", f"{process.name if process else '':4}", *words)

    def require(self, holds, problem):
        """It does not raise, since the engine would take that for a fault of a tool's."""
        if not holds:
            self.note("BROKEN:", problem)
            self._broken.append(problem)

    def spawn(self, coroutine):
        return self.outside.create_task(coroutine)

    async def send(self, request):
        """To any process, as through a load balancer. A frozen one answers late."""
        living, restores = self.living(), self.changes.restores
        if not living:
            raise ConnectionResetError
        answer = await self.random.choice(living).serve(request)
        if self.changes.restores != restores:  # so that nobody relies on what the store has lost
            raise ConnectionResetError
        return answer

    def living(self):
        return [process for process in self._processes if process.is_alive]

    def run(self):
        """Raises BrokenPromiseError."""
        self.disk.wipe(clock=lambda: self.now)
        with self._in_place_of_the_real_one():
            try:
                story = self.spawn(self._story())
                self.scheduler.run(lambda: self._broken or story.done(), self._before_step)
                self._check_tasks()
                if not self._broken:
                    Oracle(self).check()
            finally:
                self._wind_up()
        if self._broken:
            raise BrokenPromiseError(self._broken[0])

    def fingerprint(self):
        """Equal for two runs only if they stored the same bytes, and took the same steps."""
        return hashlib.sha256(f"{self.now!r} {self.disk.text()}".encode()).hexdigest()[:16]

    async def _story(self):
        for is_worker in (True, True, False):
            self._start_process(is_worker)
        for tenant, name in itertools.product(TENANTS, ["ana", "bo"][: self.random.choice([1, 2])]):
            self.spawn(Customer(self, Principal(name, tenant=tenant)).live())
        self.spawn(self.changes.go_on())
        await asyncio.sleep(STORM_SECONDS)
        self.note("calm")
        self.is_calm = True
        self.faults.stop()
        while self._is_busy() and self.elapsed < STORM_SECONDS + CALM_SECONDS:
            await asyncio.sleep(2)

    def _is_busy(self):
        if sum(not task.done() for task in self.outside.tasks) > 1:  # this story is one
            return True
        if any(each.is_alive and each.is_busy for each in self._processes):
            return True
        return bool(self.disk.database.read_now(lambda transaction: transaction.rows(_IS_BUSY)))

    def _start_process(self, is_worker):
        self._processes.append(Process(self, f"p{len(self._processes)}", is_worker))

    def _before_step(self, process):
        if fault := self.faults.at("step"):
            self.strike(process, fault, self.faults.seconds(0.5, 45))

    def strike(self, process, fault, seconds):
        self.note(fault, "at", process.name, f"for {seconds:.1f} s")
        if fault == "crash":
            self._crash(process)
        elif fault == "freeze":
            process.freeze(seconds)
        elif fault == "partition":
            process.partition(seconds)
        elif fault == "full disk":
            self.disk_full_until = max(self.disk_full_until, self.now + seconds)
        elif fault == "outage":
            self._take_store_down(seconds)
        elif fault == "power cut":
            for each in self._processes:
                self._crash(each)
            self.disk.lose_unsynced()

    def _crash(self, process):
        if process.is_alive:
            process.kill()
            restart = self.faults.seconds(0.1, 5)
            self.outside.call_later(restart, self._start_process, process.is_worker)

    def _take_store_down(self, seconds):
        """Each process takes its own time to find that the store is back."""
        self.outage_until = max(self.outage_until, self.now + seconds)
        for process in self._processes:
            back = self.outage_until + self.random.random() * _RECONNECT_SECONDS
            process.cut_off_until = max(process.cut_off_until, back)

    def _loops(self):
        return [self.outside, *(process.loop for process in self._processes)]

    def _check_tasks(self):
        """Nothing may raise what a caller is not told to expect."""
        for loop in self._loops():
            expected = ToolpostError if loop.process else ()
            for task in loop.tasks:
                error = task.done() and not task.cancelled() and task.exception()
                if error and not isinstance(error, expected):
                    raise error

    def _wind_up(self):
        broken, self._show = list(self._broken), None
        self.faults.stop()
        self.outage_until = float("inf")
        self.scheduler.wind_up(self._loops())
        self._broken = broken
        for process in self._processes:
            process.engine.dispatcher.is_idle.set()  # or the interpreter would wait for it at exit

    @contextmanager
    def _in_place_of_the_real_one(self):
        scheduler = self.scheduler

        def local_time():
            process = scheduler.running and scheduler.running.process
            return scheduler.now + (process.skew if process else 0)

        replacements = {
            "time.time": local_time,
            "time.monotonic": lambda: scheduler.now,
            "time.time_ns": lambda: int(local_time() * 1e6) * 1000,
            "os.urandom": self.random.randbytes,
            "random.random": self.random.random,
            "toolpost.runtime.steps.call_model.ModelSession": model.ModelSession,
            "toolpost.runtime.notifications.dispatcher.background_loop": asyncio.get_running_loop,
            "toolpost.tools.transactions.databases.database_for": database.database_for,
            "toolpost.system.threads.Pool.run": _run_at_once,
        }
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(patch(name, replacement))
            stack.callback(asyncio._set_running_loop, None)
            yield


async def _run_at_once(pool, function, *arguments, owner=None):
    return function(*arguments)


class Simulation:
    """What all seeds share."""

    def __init__(self):
        logging.disable()
        self._disk = Disk()
        gc.freeze()
        gc.disable()  # one collection for each seed is much quicker

    def world(self, seed, show=None, only=None):
        """`show` is told all that happens. `only` lists the kinds of fault to inject."""
        gc.collect()
        return World(seed, self._disk, show, only)
