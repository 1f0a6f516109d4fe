"""Processes that use the payouts app and are killed. They are forked, which is quick.

python -m apps.dying race | notices
"""

import itertools
import os
import random
import signal
import sys
import time
import traceback
from decimal import Decimal
from functools import partial

from apps.payouts import from_environment
from toolpost import Principal, Webhook
from toolpost.journal import outbox
from toolpost.runtime.agent import engine_of

RACERS, REFUNDS, LIVES = 8, 200, 3


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


class Fuse:
    """Kills the process when it has passed so many points."""

    def __init__(self, points):
        self._left = itertools.count(points, -1)

    def burn(self):
        if next(self._left) == 0:
            die()

    def watch(self, agent):
        """Each write to the store has a point just before it commits, and one just after."""
        database = engine_of(agent).database
        database.write = partial(self._write, database.write)
        if database.has_workers:  # on SQLite this goes through `write`
            database.write_with_others = partial(self._write, database.write_with_others)

    async def _write(self, commit, work, durable=True):
        def burning(transaction):
            result = work(transaction)
            self.burn()
            return result

        result = await commit(burning, durable)
        self.burn()
        return result


def fork(job):
    if pid := os.fork():
        return pid
    try:
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(status):
    assert os.WIFSIGNALED(status) or status == 0, "a process failed"
    return os.WIFSIGNALED(status)


def amount_for(number):
    return Decimal(505 + number * 37 % 400) / 100


def refund_share(racer, life):
    """In its first life a racer dies inside the tool, in its second at a write to the store."""
    points = random.Random(racer).randrange(2, 12) if life == 0 else 20 + racer
    fuse = Fuse(points if life < LIVES - 1 else -1)
    agent = from_environment(confirm=False, midway=fuse.burn)
    if life == 1:
        fuse.watch(agent)
    for number in range(racer, REFUNDS, RACERS):
        arguments = {"order": f"A{number}", "amount": amount_for(number)}
        person = Principal(f"user-{racer}", tenant="acme")
        agent.sync.call("refund", arguments, person, key=str(number))


def race():
    running = {fork(partial(refund_share, racer, 0)): (racer, 0) for racer in range(RACERS)}
    kills = 0
    while running:
        pid, status = os.wait()
        racer, life = running.pop(pid)
        if was_killed(status):
            kills += 1
            running[fork(partial(refund_share, racer, life + 1))] = (racer, life + 1)
    print(kills)


def approved_refund(agent, order):
    make = partial(
        agent.sync.call,
        "refund",
        {"order": order, "amount": 1},
        Principal("ana", tenant="acme"),
        key=order,
    )
    agent.sync.approve(make().id, by=Principal("li", {"support"}, "acme"))
    make()


def die_delivering(owner, name):
    setattr(owner, name, die)
    agent = from_environment()
    approved_refund(agent, name)
    time.sleep(20)
    raise AssertionError(f"{name} was never reached")


def die_running(point):
    """It delivers nothing, so that the points are the run's own."""
    fuse = Fuse(point)
    agent = from_environment(midway=fuse.burn)
    engine_of(agent).listeners.clear()
    fuse.watch(agent)
    approved_refund(agent, f"point-{point}")


def notices():
    for step in ((outbox, "take"), (Webhook, "post"), (outbox, "remove")):
        assert was_killed(os.waitpid(fork(partial(die_delivering, *step)), 0)[1])
    for point in itertools.count():
        if not was_killed(os.waitpid(fork(partial(die_running, point)), 0)[1]):
            print(point)
            return


if __name__ == "__main__":
    {"race": race, "notices": notices}[sys.argv[1]]()
