"""Letting time pass at once."""

import time

from toolpost.journal.database.base import Database


class Clock:
    def __init__(self, monkeypatch):
        self.ahead = 0
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + self.ahead)
        monkeypatch.setattr(
            Database, "set_clock", lambda *_: None
        )  # or PostgreSQL would correct it
