"""One driver's hold on a run: its lease, and the events that it has not yet written."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from toolpost.basics.errors import StoreError
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import Change, EventBuffer, LeaseLostError, MovedError
from toolpost.journal.runs.read import DamagedError, events_of, load_run
from toolpost.journal.store import Store
from toolpost.machine import events as ev
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState

Work = Callable[[Transaction], None]


class RunWriter:
    def __init__(
        self,
        store: Store,
        loaded: LoadedRun,
        epoch: int,
        alert: Callable[[], None],
        announce: Callable[[Sequence[ev.Event]], None],
    ) -> None:
        """`alert` is called from another thread, and `announce` with stored events."""
        self._store = store
        self._epoch = epoch
        self._alert = alert
        self._announce = announce
        self._facts: list[tuple[Change, float]] = []  # each with its time
        self.has_let_go = False
        self._is_stale = False
        self._stored_head = loaded.run.head
        self._buffer = EventBuffer(loaded, epoch)
        store.heartbeat.hold(loaded.run.id, epoch, alert)

    @property
    def loaded(self) -> LoadedRun:
        return self._buffer.loaded

    @property
    def state(self) -> RunState:
        return self._buffer.state

    @property
    def unwritten(self) -> Sequence[ev.Event]:
        return self._buffer.unwritten

    def flush(self, transaction: Transaction) -> None:
        """For work that was given to `transact`."""
        self._buffer.flush(transaction)

    def record(self, events: Sequence[ev.Event], now: float | None = None) -> None:
        """Fold in what was decided. If someone else appends first, it is decided again."""
        self._buffer.record(events, now or self._store.database.now())

    def record_fact(self, change: Change) -> None:
        """Fold in what happened. If someone else appends first, it is added after their events."""
        now = self._store.database.now()
        self._facts.append((change, now))
        self.record(change(self.state), now)

    async def is_undisturbed(self) -> bool:
        """A look that writes nothing. If it holds, a commit would have gone through just now."""
        if self._is_stale:
            return False
        place = (self.state.id, self._buffer.stored.head, self._epoch)
        return await self._store.database.read_inline(lambda t: leases.is_undisturbed(t, *place))

    async def commit(
        self, durable: bool = False, release: bool = False, ended_attempt: str | None = None
    ) -> bool:
        """Write what is recorded. False means that the run had moved, and `state` is a new one."""
        buffer, database = self._buffer, self._store.database
        if not (buffer.unwritten or release or ended_attempt or self._is_stale):
            return True

        def store(transaction: Transaction) -> None:
            buffer.write(transaction)
            if ended_attempt:
                leases.end_attempt(transaction, ended_attempt)
            if release:
                leases.release_flushed(transaction, buffer.state, self._epoch)

        # A budget's total is locked by other runs too, so a group would often wait for it.
        write = database.write if self.state.budgets else database.write_with_others
        if release:
            self._store.heartbeat.drop(self.state.id, self._epoch)
        try:
            is_stored = await self._write(partial(write, store, durable), lambda: buffer.unwritten)
            if is_stored:
                buffer.note_written()
                self.has_let_go = release
                self._note_stored()
        finally:
            if release and not self.has_let_go:
                self._store.heartbeat.hold(self.state.id, self._epoch, self._alert)
        return is_stored

    async def transact(self, work: Work, durable: bool) -> bool:
        """As `commit`, for work that flushes the events itself, and may record more."""
        buffer = self._buffer
        untouched = (buffer.stored.head, buffer.state.head)

        def first_try_only(transaction: Transaction) -> None:
            if (buffer.stored.head, buffer.state.head) != untouched:  # and then rolled back
                raise MovedError
            work(transaction)

        write = partial(self._store.database.write, first_try_only, durable)
        is_stored = await self._write(write, lambda: [] if buffer.unwritten else buffer.flushed)
        if is_stored:
            self._note_stored()
        return is_stored

    async def abandon(self) -> None:
        """Give the lease up after an error, if the store allows. Otherwise it lapses."""
        run_id = self.state.id
        self._store.heartbeat.drop(run_id, self._epoch)
        with suppress(StoreError):
            await self._store.database.write(lambda t: leases.release(t, run_id, self._epoch))

    async def _write(
        self, write: Callable[[], Awaitable[None]], sent: Callable[[], Sequence[ev.Event]]
    ) -> bool:
        """`sent` gives the events that were on their way, if the write raises."""
        if self._is_stale:
            await self._reload()
            return False
        self._is_stale, self._buffer.flushed = True, []
        try:
            await write()
        except MovedError:  # perhaps by its own first try
            if not await self._is_stored(sent()):
                await self._reload()
                return False
        except StoreError:
            if not await self._is_stored(sent()):
                raise
        return True

    def _note_stored(self) -> None:
        self._is_stale, self._facts, self._stored_head = False, [], self._buffer.stored.head
        self._announce(self._buffer.flushed)

    async def _is_stored(self, events: Sequence[ev.Event]) -> bool:
        """A commit can succeed, and its answer be lost."""
        if not events:
            return False
        run_id, after = self.state.id, self.state.head - len(events)
        try:
            found = await self._store.database.read(lambda t: events_of(t, run_id, after))
        except StoreError:
            return False
        return ev.encode(found[: len(events)]) == ev.encode(events)

    async def _reload(self) -> None:
        run_id, earlier = self.state.id, self.loaded.earlier

        def load(transaction: Transaction) -> LoadedRun:
            head = leases.head_if_held(transaction, run_id, self._epoch)
            if head is None:  # after a takeover or an erasure
                raise LeaseLostError
            loaded = load_run(transaction, run_id)
            is_at_rest = leases.head_if_held(transaction, run_id, self._epoch) == head
            if is_at_rest and loaded.run.head != head:
                raise DamagedError(run_id)
            return loaded

        loaded = await self._store.database.read(load)
        if loaded.run.head < self._stored_head:  # the store has gone back in time
            raise LeaseLostError
        loaded.earlier = earlier
        self._buffer, self._is_stale = EventBuffer(loaded, self._epoch), False
        for change, time in self._facts:
            self.record(change(self.state), time)
