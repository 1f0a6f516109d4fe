"""The empty file beside a SQLite store, by which the store knows that it is still itself.

The mark's modification time is a stamp that each durable write moves on, and that the store keeps
too. So a backup that is put back is behind its mark, and a copy has another file or another mark.
"""

import logging
import os
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from toolpost.journal.database.restores import Origin

_GET_GENERATION = 0x80087601  # Linux's FS_IOC_GETVERSION

logger = logging.getLogger("toolpost")


class MarkerFile:
    def __init__(self, store: str) -> None:
        self._store = store
        self._generations: dict[int, str] = {}

    @cached_property
    def _path(self) -> str:
        return f"{os.path.realpath(self._store)}-mark"

    def look(self) -> Origin | None:
        """None if there is no mark."""
        try:
            mark = os.stat(self._path)
        except FileNotFoundError:
            return None
        place = f"{os.stat(self._store).st_ino} {mark.st_ino} {self._generation(mark.st_ino)}"
        return Origin(place, mark.st_mtime_ns)

    def create(self) -> None:
        Path(self._path).touch(0o600)
        self._generations.clear()
        if hasattr(os, "geteuid") and os.geteuid() == 0:  # as SQLite does for its own files
            owner = os.stat(self._store)
            with suppress(PermissionError):
                os.chown(self._path, owner.st_uid, owner.st_gid)
        self.set(0)

    def set(self, stamp: int) -> None:
        try:
            os.utime(self._path, ns=(stamp, stamp))
        except OSError as error:
            logger.warning("%s cannot be set, so a restore may go unseen: %s", self._path, error)

    def _generation(self, inode: int) -> str:
        """A file system gives a deleted file's number to the next, with another generation."""
        if inode not in self._generations:
            self._generations[inode] = ""
            if sys.platform == "linux":
                import fcntl

                with suppress(OSError), open(self._path, "rb") as file:
                    self._generations[inode] = fcntl.ioctl(file, _GET_GENERATION, bytes(8)).hex()
        return self._generations[inode]


def next_stamp(stamp: int) -> int:
    """It keeps up with the time, so that nothing which tidies old files takes the mark."""
    return max(stamp + 1000, time.time_ns() // 1000 * 1000)
