"""One driver's hold on a run: its lease, and the events that it has not yet written."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from toolpost.basics.errors import StoreError
from toolpost.journal import events, leases
from toolpost.journal.database import Transaction
from toolpost.journal.draft import Change, Draft, LeaseLostError, MovedError
from toolpost.journal.store import Store
from toolpost.machine import events as ev
from toolpost.machine.conversation import Conversation
from toolpost.machine.state import State

Work = Callable[[Transaction], None]


class Lease:
    def __init__(
        self,
        store: Store,
        conversation: Conversation,
        epoch: int,
        alert: Callable[[], None],
        announce: Callable[[Sequence[ev.Event]], None],
    ) -> None:
        """`alert` is called from another thread, and `announce` with stored events."""
        self._store = store
        self._epoch = epoch
        self._alert = alert
        self._announce = announce
        self._facts: list[Change] = []
        self._is_stale = False
        self._stored_head = conversation.run.head
        self._buffer = Draft(conversation, epoch)
        store.heartbeat.hold(conversation.run.id, epoch, alert)

    @property
    def conversation(self) -> Conversation:
        return self._buffer.conversation

    @property
    def state(self) -> State:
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
        self._facts.append(change)
        self.record(change(self.state))

    async def commit(self, durable: bool = False, release: bool = False) -> bool:
        """Write what is recorded. False means that the run had moved, and `state` is a new one."""
        if not (self._buffer.unwritten or release or self._is_stale):
            return True
        if not release:
            return await self.transact(self._buffer.flush, durable)

        def flush_and_release(transaction: Transaction) -> None:
            self._buffer.flush(transaction)
            leases.release(transaction, self.state.id, self._epoch)

        self._store.heartbeat.drop(self.state.id, self._epoch)
        if await self.transact(flush_and_release, durable):
            return True
        self._store.heartbeat.hold(self.state.id, self._epoch, self._alert)
        return False

    async def transact(self, work: Work, durable: bool) -> bool:
        """As `commit`, for work that flushes the draft itself, and may record more."""
        if self._is_stale:
            await self._reload()
            return False
        draft = self._buffer
        untouched = (draft.stored.head, draft.state.head)
        draft.flushed = []

        def first_try_only(transaction: Transaction) -> None:
            if (draft.stored.head, draft.state.head) != untouched:  # and then rolled back
                raise MovedError
            work(transaction)

        self._is_stale = True
        try:
            await self._store.database.write(first_try_only, durable)
        except MovedError:
            await self._reload()
            return False
        except StoreError:
            if not await self._is_stored(draft):
                raise
        self._is_stale, self._facts, self._stored_head = False, [], draft.stored.head
        self._announce(draft.flushed)
        return True

    async def abandon(self) -> None:
        """Give the lease up after an error, if the store allows. Otherwise it lapses."""
        run_id = self.state.id
        self._store.heartbeat.drop(run_id, self._epoch)
        with suppress(StoreError):
            await self._store.database.write(lambda t: leases.release(t, run_id, self._epoch))

    async def _is_stored(self, draft: Draft) -> bool:
        """A commit can succeed, and its answer be lost."""
        if not draft.flushed or draft.unwritten:
            return False
        after = draft.state.head - len(draft.flushed)
        try:
            found = await self._store.database.read(
                lambda transaction: events.events_of(transaction, draft.state.id, after)
            )
        except StoreError:
            return False
        return ev.encode(found[: len(draft.flushed)]) == ev.encode(draft.flushed)

    async def _reload(self) -> None:
        run_id, earlier = self.state.id, self.conversation.earlier

        def load(transaction: Transaction) -> Conversation:
            if leases.epoch_of(transaction, run_id) != self._epoch:  # by a takeover or an erasure
                raise LeaseLostError
            return events.load(transaction, run_id)

        conversation = await self._store.database.read(load)
        if conversation.run.head < self._stored_head:  # the store has gone back in time
            raise LeaseLostError
        conversation.earlier = earlier
        self._buffer, self._is_stale = Draft(conversation, self._epoch), False
        for change in self._facts:
            self.record(change(self.state))
