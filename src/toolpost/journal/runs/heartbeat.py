"""The heartbeat. It has its own thread, so a busy event loop cannot cost a run its lease."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from toolpost.basics.errors import StoreError
from toolpost.journal.database.base import Database, Work
from toolpost.journal.runs import leases
from toolpost.system.threads import after_fork

LOOK_SECONDS = 0.5  # between beats, each of which looks for cancels

_LEAST_PATIENCE = 2.0

logger = logging.getLogger("toolpost")

_started: WeakSet["Heartbeat"] = WeakSet()


class Heartbeat:
    """Renews this process's leases, vouches for its attempts, and stores their late outcomes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reset()
        after_fork(self, Heartbeat._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[tuple[str, int], Callable[[], None]] = {}
        self._attempts: dict[str, str] = {}  # the id of each one's call
        self._outcomes: dict[str, Work[object]] = {}
        self._woken = threading.Event()
        self._is_running = False
        self._renewed = time.monotonic()
        self._is_failing = False

    def hold(self, run_id: str, epoch: int, alert: Callable[[], None]) -> None:
        """`alert` is called when the run is cancelled, or taken by another driver."""
        with self._lock:
            self._leases[run_id, epoch] = alert
            self._keep_running()

    def drop(self, run_id: str, epoch: int) -> None:
        with self._lock:
            self._leases.pop((run_id, epoch), None)

    def vouch_for(self, attempt: str, call_id: str) -> None:
        with self._lock:
            self._attempts[attempt] = call_id
            self._keep_running()

    def forget(self, attempt: str) -> None:
        with self._lock:
            self._attempts.pop(attempt, None)
            self._outcomes.pop(attempt, None)

    def store_eventually(self, attempt: str, outcome: Work[object]) -> None:
        """Keep an attempt's outcome until the store takes it, for as long as the process lives."""
        with self._lock:
            self._outcomes[attempt] = outcome
        self._woken.set()

    def beat(self) -> None:
        with self._lock:
            held, attempts = dict(self._leases), sorted({*self._attempts, *self._attempts.values()})
        period = leases.LEASE_SECONDS / 5
        patience = max(period, _LEAST_PATIENCE)  # a lost connection must not hold up the next beat
        try:
            if time.monotonic() - self._renewed >= period:
                self._renew(sorted(held), attempts, patience)
            for lease in self._database.read_now(lambda t: leases.disturbed(t, [*held]), patience):
                held[lease]()
            self._is_failing = False
        except StoreError as error:
            if not self._is_failing:
                logger.warning("The heartbeat failed, and keeps trying. %s", error)
            self._is_failing = True
            return
        self.store_outcomes(patience)

    def store_outcomes(self, patience: float) -> None:
        """One try at each that is kept. An outcome that is offered twice counts once."""
        with self._lock:
            outcomes = dict(self._outcomes)
        for attempt, outcome in outcomes.items():
            self._store(attempt, outcome, patience)

    def _renew(self, held: list[tuple[str, int]], attempts: list[str], patience: float) -> None:
        began = time.monotonic()
        if attempts:
            self._database.write_now(lambda t: leases.vouch_for(t, attempts), False, patience)
        if held:
            self._database.write_now(lambda t: leases.renew(t, held), False, patience)
        self._renewed = began

    def _store(self, attempt: str, outcome: Work[object], patience: float) -> None:
        try:
            self._database.write_now(outcome, True, patience)
        except StoreError:
            return
        self.forget(attempt)

    def _keep_running(self) -> None:
        if not self._is_running:
            self.start()
            self._is_running = True

    def start(self) -> None:
        _started.add(self)
        try:
            threading.Thread(target=self._run, name="toolpost-heartbeat", daemon=True).start()
        except RuntimeError:
            self._leases.clear()
            raise StoreError("No thread can be started for the heartbeat.") from None

    def stop_if_idle(self) -> bool:
        """After True, `start` is called again when there is something to keep alive."""
        with self._lock:
            self._is_running = bool(self._leases or self._attempts)
            return not self._is_running

    def _run(self) -> None:
        while True:
            self._woken.wait(min(LOOK_SECONDS, leases.LEASE_SECONDS / 6))
            self._woken.clear()
            if self.stop_if_idle():
                return
            try:
                self.beat()
            except Exception as error:  # the leases of every other run depend on this thread
                logger.error("The heartbeat met %s.", type(error).__name__)


@atexit.register
def _store_last_outcomes() -> None:
    """The heartbeat's thread ends with the process, perhaps just after it was given an outcome."""
    for heartbeat in list(_started):
        heartbeat.store_outcomes(_LEAST_PATIENCE)
