"""A virtual clock, and event loops that share it. Time passes only when nothing is ready to run."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000.0

_STEP_SECONDS = 2e-6  # so that no two steps have the same time


class Callback:
    __slots__ = ("arguments", "context", "function", "is_cancelled", "loop")

    def __init__(self, loop, function, arguments, context):
        self.loop, self.function, self.arguments = loop, function, arguments
        self.context = contextvars.copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self):
        self.is_cancelled = True


class Scheduler:
    def __init__(self):
        self.now = EPOCH
        self.ready = deque()
        self.running = None  # the loop
        self._timers = []
        self._order = itertools.count()

    def add_timer(self, when, callback):
        heapq.heappush(self._timers, (when, next(self._order), callback))

    def run(self, is_over, before_step):
        """`before_step(process)` may freeze the process whose callback is next."""
        while not is_over():
            callback = self._next()
            loop = callback.loop
            if callback.is_cancelled:
                continue
            if loop.process and loop.backlog is None:
                before_step(loop.process)
            if loop.backlog is None:
                self._perform(callback)
            else:
                loop.backlog.append(callback)

    def wind_up(self, loops):
        """End every task now, so that the garbage collector cannot run its code in a later seed."""
        for loop in loops:
            loop.thaw()
        while tasks := [task for loop in loops for task in loop.tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            while self.ready:
                if not (callback := self.ready.popleft()).is_cancelled:
                    self._perform(callback)

    def _next(self):
        if self.ready:
            return self.ready.popleft()
        when, _, callback = heapq.heappop(self._timers)
        if when > self.now and not callback.is_cancelled:
            self.now = when
        return callback

    def _perform(self, callback):
        self.now += _STEP_SECONDS
        if callback.loop is not self.running:
            self.running = callback.loop
            asyncio._set_running_loop(callback.loop)
        callback.context.run(callback.function, *callback.arguments)


class Loop(asyncio.AbstractEventLoop):
    """One process's event loop. That of a killed process is frozen for good."""

    def __init__(self, scheduler, process=None):
        self.scheduler = scheduler
        self.process = process
        self.tasks = []
        self.backlog = None  # while it is frozen, what has become due

    def freeze(self):
        if self.backlog is None:
            self.backlog = []

    def thaw(self):
        self.scheduler.ready.extendleft(reversed(self.backlog or ()))
        self.backlog = None

    def call_soon(self, function, *arguments, context=None):
        callback = Callback(self, function, arguments, context)
        self.scheduler.ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *arguments, context=None):
        callback = Callback(self, function, arguments, context)
        self.scheduler.add_timer(when, callback)
        return callback

    def call_later(self, delay, function, *arguments, context=None):
        return self.call_at(self.scheduler.now + delay, function, *arguments, context=context)

    def time(self):
        return self.scheduler.now

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self.tasks.append(task)
        return task

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """The world looks at every task's exception itself, at a moment that the seed decides."""
