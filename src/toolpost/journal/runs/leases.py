"""Who may drive a run, and whether an attempt at a write may still act."""

from collections import defaultdict
from collections.abc import Sequence

from toolpost.journal.database.base import Row, Transaction, batches, marks, updating
from toolpost.journal.runs.read import is_id
from toolpost.machine.calls.outcomes import Liveness
from toolpost.machine.calls.transitions import run_of
from toolpost.machine.resume import due
from toolpost.machine.state import RunState

LEASE_SECONDS = 15.0

_EPOCHS_PAST_ANY_DRIVER = 100_000
# The epoch moves on, so that a heartbeat already on its way cannot take the lease back.
_RELEASE = """
    UPDATE toolpost_runs SET lease_until = 0, lease_epoch = lease_epoch + 1
    WHERE id = ? AND lease_epoch = ?
"""
_SHARE = "CASE tenant WHEN '' THEN 'person ' || principal ELSE 'tenant ' || tenant END"


def lock(transaction: Transaction, run_id: str) -> None:
    """Keep others from appending until this transaction ends."""
    if is_id(run_id):
        transaction.execute("UPDATE toolpost_runs SET head = head WHERE id = ?", (run_id,))


def acquire(transaction: Transaction, run_id: str) -> int | None:
    """The new epoch, or None while another driver's lease lasts."""
    sql = """
        UPDATE toolpost_runs SET lease_epoch = lease_epoch + 1, lease_until = clock() + ?
        WHERE id = ? AND lease_until <= clock() RETURNING lease_epoch
    """
    row = transaction.row(sql, (LEASE_SECONDS, run_id))
    return row["lease_epoch"] if row else None


def insert_held(transaction: Transaction, run: Row, epoch: int) -> None:
    """Store a new run's row, with its lease already taken."""
    sql = f"""
        INSERT INTO toolpost_runs ({", ".join(run)}, lease_epoch, lease_until)
        VALUES ({marks(run)}, ?, clock() + ?)
    """
    transaction.execute(sql, [*run.values(), epoch, LEASE_SECONDS])


def release(transaction: Transaction, run_id: str, epoch: int) -> None:
    if row := transaction.row(f"{_RELEASE} RETURNING agent, due", (run_id, epoch)):
        transaction.enqueue(row["agent"], run_id, row["due"])


def release_flushed(transaction: Transaction, state: RunState, epoch: int) -> None:
    """As `release`, with nothing to read: this transaction's flush has checked the lease."""
    transaction.execute(_RELEASE, (state.id, epoch))
    transaction.enqueue(state.opened.agent, state.id, due(state))


def is_held(transaction: Transaction, run_id: str) -> bool:
    sql = "SELECT 1 FROM toolpost_runs WHERE id = ? AND lease_until > clock()"
    return transaction.row(sql, (run_id,)) is not None


def is_undisturbed(transaction: Transaction, run_id: str, head: int, epoch: int) -> bool:
    """Whether nobody has appended to a driver's run or taken it, and nothing is switched off."""
    sql = """
        SELECT 1 FROM toolpost_runs WHERE id = ? AND head = ? AND lease_epoch = ?
        AND NOT EXISTS (SELECT 1 FROM toolpost_switches WHERE on_at IS NULL)
    """
    return transaction.row(sql, (run_id, head, epoch)) is not None


def head_if_held(transaction: Transaction, run_id: str, epoch: int) -> int | None:
    """How many events the run has. None if that lease is gone."""
    sql = "SELECT head FROM toolpost_runs WHERE id = ? AND lease_epoch = ?"
    row = transaction.row(sql, (run_id, epoch))
    return row["head"] if row else None


def revoke_all(transaction: Transaction) -> None:
    """After a restore. A driver may hold a later epoch than any that the store remembers."""
    sql = "UPDATE toolpost_runs SET lease_epoch = lease_epoch + ?, lease_until = 0"
    transaction.execute(f"{sql} WHERE status <> 'done'", (_EPOCHS_PAST_ANY_DRIVER,))


def renew(transaction: Transaction, held: Sequence[tuple[str, int]]) -> None:
    """A run that someone has locked is passed over, so that it cannot cost the others theirs."""
    by_epoch = defaultdict(list)
    for run_id, epoch in held:
        by_epoch[epoch].append(run_id)
    for epoch, run_ids in by_epoch.items():
        for some in batches(run_ids):
            where = f"id IN ({marks(some)}) AND lease_epoch = ?"
            ours = f"SELECT id FROM toolpost_runs WHERE {where} {transaction.skip_locked}"
            sql = f"UPDATE toolpost_runs SET lease_until = clock() + ? WHERE id IN ({ours})"
            transaction.execute(sql, [LEASE_SECONDS, *some, epoch])


def disturbed(transaction: Transaction, held: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    """The leases whose runs have been cancelled, or taken by another driver."""
    found = set(held)
    for some in batches([run_id for run_id, _ in held]):
        where = f"id IN ({marks(some)}) AND cancelled = 0"
        for row in transaction.rows(
            f"SELECT id, lease_epoch FROM toolpost_runs WHERE {where}", some
        ):
            found.discard((row["id"], row["lease_epoch"]))
    return sorted(found)


def due_runs(
    transaction: Transaction, agent: str, limit: int, besides: Sequence[str] = ()
) -> dict[str, str]:
    """Their ids, oldest first, each with its share. Runs of the shares `besides` are left out."""
    others = f"AND {_SHARE} NOT IN ({marks(besides)})" if besides else ""
    sql = f"""
        SELECT id, {_SHARE} AS share FROM toolpost_runs
        WHERE agent = ? AND due <= clock() AND lease_until <= clock() {others} ORDER BY due LIMIT ?
    """
    return {row["id"]: row["share"] for row in transaction.rows(sql, (agent, *besides, limit))}


def share_of_run(transaction: Transaction, run_id: str) -> str:
    row = transaction.row(f"SELECT {_SHARE} AS share FROM toolpost_runs WHERE id = ?", (run_id,))
    return row["share"] if row else ""


def progress_of(transaction: Transaction, run_ids: Sequence[str]) -> dict[str, tuple[int, bool]]:
    """How many events each run has, and whether a driver holds it."""
    sql = "SELECT id, head, lease_until > clock() AS is_held FROM toolpost_runs WHERE id IN"
    return {
        row["id"]: (row["head"], bool(row["is_held"]))
        for some in batches(run_ids)
        for row in transaction.rows(f"{sql} ({marks(some)})", some)
    }


# Attempts


def begin_attempt(transaction: Transaction, attempt: str, call_id: str) -> None:
    sql = """
        INSERT INTO toolpost_attempts (id, run_id, call_id, alive_until)
        VALUES (?, ?, ?, clock() + ?)
    """
    values = (attempt, run_of(call_id), call_id, LEASE_SECONDS)
    transaction.execute(sql, values)


def suspect_attempt(transaction: Transaction, call_id: str) -> None:
    """A restore may have lost an attempt that is still alive. It goes by its call's id."""
    row = {"id": call_id, "run_id": run_of(call_id), "call_id": call_id, "alive_until": 0}
    change = updating("id", "alive_until", "is_dead")
    transaction.insert("toolpost_attempts", [row | {"is_dead": 0}], change)


def vouch_for(transaction: Transaction, attempts: Sequence[str]) -> None:
    """Takes the ids of attempts, and those of their calls."""
    for some in batches(attempts):
        change = "UPDATE toolpost_attempts SET alive_until = clock() + ?, is_dead = 0"
        transaction.execute(f"{change} WHERE id IN ({marks(some)})", [LEASE_SECONDS, *some])


def end_attempt(transaction: Transaction, attempt: str) -> None:
    sql = "DELETE FROM toolpost_attempts WHERE id = ?"
    transaction.execute(sql, (attempt,))


def liveness(transaction: Transaction, call_id: str) -> Liveness:
    sql = """
        SELECT alive_until > clock() AS is_vouched_for FROM toolpost_attempts
        WHERE run_id = ? AND call_id = ? AND is_dead = 0
    """
    attempts = transaction.column("is_vouched_for", sql, (run_of(call_id), call_id))
    if any(attempts):
        return "alive"
    return "silent" if attempts else "over"


def declare_dead(transaction: Transaction, call_id: str) -> None:
    """Only for someone who has watched the call stay silent while the store took writes."""
    sql = """
        UPDATE toolpost_attempts SET is_dead = 1
        WHERE run_id = ? AND call_id = ? AND alive_until <= clock()
    """
    transaction.execute(sql, (run_of(call_id), call_id))


def probe(transaction: Transaction) -> None:
    """A write whose only purpose is to succeed."""
    transaction.insert(
        "toolpost_health", [{"id": 1, "at": transaction.now()}], updating("id", "at")
    )
