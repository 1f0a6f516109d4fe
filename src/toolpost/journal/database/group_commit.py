"""Letting the writes that wait at the same moment share one transaction."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple

from toolpost.journal.database.base import Work
from toolpost.system.threads import NoThreadError, Pool, after_fork, call_on, resolve

WriteTogether = Callable[[Sequence[Work[None]]], None]

_MOST_AT_ONCE = 64


class _Waiting(NamedTuple):
    work: Work[None]
    outcome: asyncio.Future[bool]


class GroupCommit:
    """Nothing waits for company: a group is whatever came while the last one was being written."""

    def __init__(self) -> None:
        self._thread = Pool(1)
        self._reset()
        after_fork(self, GroupCommit._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._is_writing = False

    async def write(self, work: Work[None], write_together: WriteTogether) -> bool:
        """False if its group failed. Written alone, it then gets an answer of its own."""
        waiting = _Waiting(work, asyncio.get_running_loop().create_future())
        with self._lock:
            if not self._is_writing:
                try:
                    self._thread.start(partial(self._write_groups, write_together))
                except NoThreadError:
                    return False
                self._is_writing = True
            self._waiting.append(waiting)
        return await waiting.outcome

    def _write_groups(self, write_together: WriteTogether) -> None:
        while group := self._next_group():
            outcome = False
            with suppress(Exception):
                write_together([each.work for each in group])
                outcome = True
            for loop, some in groupby(group, lambda each: each.outcome.get_loop()):
                call_on(loop, _resolve_all, list(some), outcome)

    def _next_group(self) -> list[_Waiting]:
        with self._lock:
            group, self._waiting = self._waiting[:_MOST_AT_ONCE], self._waiting[_MOST_AT_ONCE:]
            self._is_writing = bool(group)
            return group


def _resolve_all(group: Sequence[_Waiting], outcome: bool) -> None:
    for each in group:
        resolve(each.outcome, outcome)
