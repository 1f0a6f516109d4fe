"""What operators do to a running system: deploy, restore, migrate, purge and stop."""

import asyncio
import copy
import json
from contextlib import suppress

from simulation.people import TENANTS, insist
from toolpost import StoreError
from toolpost.journal import removal
from toolpost.journal.database import tables
from toolpost.journal.database.migrations import migrate
from toolpost.journal.runs import leases
from toolpost.journal.runs.read import events_of
from toolpost.machine.access import Access

# Silence is watched for half a lease. The beats at its two ends can fall just outside an absence.
ADMITTED_ABSENCE = leases.LEASE_SECONDS / 2 - 1.5

_PURGE_AGE = 45
_LATEST_REQUEST = 50
_NOTES = ("submitted", "cancelled", "erasures", "summaries", "imports")  # of the outside world


class Changes:
    def __init__(self, world):
        self._world = world
        self.restores = 0
        self.lost = set()  # the calls that began after a backup, which was then restored
        self.suspended = {}  # those that were held in one, and when it was taken
        self.doubled = set()
        self.stop = None  # the tool, the tenant, and the times between which it was surely off
        self.purged = {}  # the events of each run that was

    async def go_on(self):
        world = self._world
        actions = {"deploy": self._deploy, "restore": self._restore}
        actions |= {"migration": self._migrate, "purge": self._purge, "stop switch": self._stop}
        while not world.is_calm:
            if change := world.faults.at("operations"):
                await actions[change]()
            await asyncio.sleep(world.random.uniform(2, 14))
        if self.stop:  # a request to switch off that was given up may have arrived late
            await asyncio.sleep(_LATEST_REQUEST)
            await self._switch_on(*self.stop[:2])

    def admits_second_run(self, ctx):
        """After a restore, a call may be cleared in the wrong ways that any call may be settled."""
        world, id = self._world, ctx.call_id
        if id not in self.suspended:
            return False
        processes = (world.bank.ledger[id].process, ctx.deps)
        absence = max(each.seconds_absent(self.suspended[id], world.now) for each in processes)
        if absence >= ADMITTED_ABSENCE or id in world.staff.found_nothing:
            self.doubled.add(id)
        return id in self.doubled

    async def _deploy(self):
        """One process at a time, so that two versions are alive at once."""
        world = self._world
        world.version = world.version.changed(world.random)
        world.note("deploying", world.version)
        for process in world.living():
            world.strike(process, "crash", 0)
            await asyncio.sleep(world.random.uniform(1, 15))

    async def _stop(self):
        world = self._world
        if self.stop or not world.version.has_new_tools:
            return
        tool = world.random.choice([None, None, "refund", "tip"])
        tenant = world.random.choice([None, *TENANTS])
        await insist(world, lambda process: process.agent.disable(tool, tenant, by="ops"))
        since = world.now
        await asyncio.sleep(world.random.uniform(5, 45))
        self.stop = (tool, tenant, since, world.now)
        await self._switch_on(tool, tenant)

    async def _switch_on(self, tool, tenant):
        await insist(self._world, lambda process: process.agent.enable(tool, tenant, by="ops"))

    async def _restore(self):
        world, disk = self._world, self._world.disk
        backup, taken, before = disk.backup(), world.now, self._calls()
        notes = {name: copy.copy(getattr(world, name)) for name in _NOTES}
        acknowledged, purged = list(world.staff.acknowledged), dict(self.purged)
        await asyncio.sleep(world.faults.seconds(1, 25))
        for id, (_, has_started) in self._calls().items():
            status = before.get(id, ("queued",))[0]
            if has_started and status == "queued":
                self.lost.add(id)
            elif status in ("waiting", "approved"):
                self.suspended.setdefault(id, taken)
        world.note("restoring the backup of", taken)
        disk.restore(backup)
        self.restores += 1
        for name, kept in notes.items():
            setattr(world, name, kept)
        world.staff.acknowledged, self.purged = acknowledged, purged
        if world.random.random() < 0.5:  # or else they go on, as after a failover
            for process in world.living():
                world.strike(process, "crash", 0)
        world.staff.go_through_inbox()

    def _calls(self):
        rows = self._world.disk.rows("SELECT id, status, cost FROM toolpost_calls")
        return {row["id"]: (row["status"], row["cost"] is not None) for row in rows}

    async def _purge(self):
        world = self._world

        def purge(transaction):
            sql = "SELECT id FROM toolpost_runs WHERE updated < ?"
            old = transaction.column("id", sql, (world.now - _PURGE_AGE,))
            stored = {id: events_of(transaction, id) for id in old}
            while removal.purge(transaction, Access.of_whole_store(), world.now - _PURGE_AGE):
                pass
            left = transaction.column("id", "SELECT id FROM toolpost_runs")
            self.purged |= {id: each for id, each in stored.items() if id not in left}

        with suppress(StoreError):
            world.disk.database.write_now(purge, durable=False)
            world.disk.sync()

    async def _migrate(self):
        """The store is rewritten as the last release would have left it, and then upgraded."""
        world = self._world
        is_too_new = world.version.says_formerly or world.version.has_new_tools
        if self.restores or is_too_new:
            return
        for process in world.living():
            world.strike(process, "crash", 0)

        def there_and_back(transaction):
            _to_format_2(transaction)
            migrate.migrate(transaction, "simulated", tables.SQLITE)

        world.disk.database.write_now(there_and_back, durable=False)
        world.disk.sync()


_UNDO_FORMAT_3 = """
    DELETE FROM toolpost_format WHERE version = 3;
    DROP TABLE toolpost_fingerprints; DROP TABLE toolpost_idempotency_keys;
    DROP TABLE toolpost_rosters; DROP TABLE toolpost_origin; DROP TABLE toolpost_renames;
    DROP INDEX toolpost_runs_person;
    DROP INDEX toolpost_calls_reversed; ALTER TABLE toolpost_calls DROP COLUMN reversed_at;
    DROP INDEX toolpost_calls_queue; DROP INDEX toolpost_runs_history;
    DROP INDEX toolpost_keys_folded; DROP INDEX toolpost_totals_label;
    DROP TABLE toolpost_switches; DROP INDEX toolpost_calls_held;
    DROP INDEX toolpost_calls_lapsing;
    ALTER TABLE toolpost_calls DROP COLUMN other_approver;
    ALTER TABLE toolpost_calls DROP COLUMN is_reopened;
    DROP TABLE toolpost_labels; DROP TABLE toolpost_kept;
    ALTER TABLE toolpost_calls DROP COLUMN is_kept;
    DROP TABLE toolpost_gateway_requests;
    ALTER TABLE toolpost_totals DROP COLUMN labelled_by;
    ALTER TABLE toolpost_runs DROP COLUMN has_history;
    ALTER TABLE toolpost_calls DROP COLUMN is_rival;
    ALTER TABLE toolpost_calls DROP COLUMN expires;
    ALTER TABLE toolpost_calls DROP COLUMN deployed;
    ALTER TABLE toolpost_calls ADD COLUMN identity TEXT;
    CREATE INDEX toolpost_calls_identity ON toolpost_calls (identity);
    CREATE INDEX toolpost_calls_queue ON toolpost_calls (status)
"""
_NEW_MEMBERS = ("idempotency_key", "key_from", "key_was_sent", "keeps_key", "deployed")


def _to_format_2(transaction):
    for statement in _UNDO_FORMAT_3.split(";"):
        transaction.execute(statement)
    for row in transaction.rows("SELECT run_id, seq, body FROM toolpost_events"):
        event = json.loads(row["body"])
        event = {name: value for name, value in event.items() if name not in _NEW_MEMBERS}
        event |= event.pop("request") if isinstance(event.get("request"), dict) else {}
        if values := event.get("values"):
            values.pop("folded_key", None)
            values["identity"] = [None, *values.pop("fingerprints", [])[:2]][-1]
        sql = "UPDATE toolpost_events SET body = ? WHERE run_id = ? AND seq = ?"
        transaction.execute(sql, (json.dumps(event), row["run_id"], row["seq"]))
