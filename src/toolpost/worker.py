"""Advancing runs on many machines. This is the only importer of the job engine."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from toolpost.basics.errors import StoreError, UsageError
from toolpost.journal.database.base import Database
from toolpost.journal.database.postgres import Postgres, is_pooled
from toolpost.journal.database.postgres_transaction import ADVANCE, queue_of
from toolpost.journal.runs import leases
from toolpost.runtime.engine import Engine
from toolpost.runtime.live_deltas import Broadcast, Relay
from toolpost.runtime.scheduler import Scheduler
from toolpost.system.extras import needs

with needs("postgres"):
    import procrastinate
    import psycopg
    from procrastinate.exceptions import ConnectorException
    from procrastinate.schema import SchemaManager
    from psycopg_pool import AsyncConnectionPool

DRAIN_SECONDS = 20  # then runs stop at their next safe point, and other workers take them
ANSWER_SECONDS = 5.0  # for each of the job engine's statements, and for each of its connections

_RESTART_SECONDS = 0.5
_FRESH_SECONDS = 0.2  # a connection that answered this recently is used without a test
_LISTEN_SECONDS = 3600  # the job engine ends this wait itself, and much sooner
_HEARTBEAT_SECONDS = 5
_STALLED_SECONDS = 20
# The job engine forgets every worker that has been silent this long, the application's own too.
_FORGET_WORKER_SECONDS = 30 * 86_400
_JOBS_AT_ONCE = 4  # a job only hands its run to the scheduler

logger = logging.getLogger("toolpost.worker")


def migrate(database: Database) -> None:
    _postgres(database).migrate(SchemaManager.get_schema())


def _postgres(database: Database) -> Postgres:
    if not isinstance(database, Postgres):
        raise UsageError(
            "Workers need --store postgresql://... "
            "On SQLite, `toolpost serve` advances runs itself."
        )
    return database


class _Connection(psycopg.AsyncConnection[Any]):
    """The job engine's connection, which gives up on a server that has gone silent."""

    answered = 0.0  # when it last did

    async def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None:
            return await super().wait(gen, interval, timeout)
        try:
            answer = await super().wait(gen, interval, ANSWER_SECONDS)
        except psycopg.errors._WaitTimeout:  # noqa: SLF001
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no answer in {ANSWER_SECONDS:g} seconds") from None
        self.answered = time.monotonic()
        return answer

    def notifies(
        self, *, timeout: float | None = _LISTEN_SECONDS, stop_after: int | None = None
    ) -> AsyncGenerator[psycopg.Notify, None]:
        """Silence is normal here."""
        return super().notifies(timeout=timeout, stop_after=stop_after)


async def _commit_each_statement(connection: _Connection) -> None:
    """Otherwise a worker that froze before its COMMIT would keep a job locked."""
    await connection.set_autocommit(True)
    answer = await connection.execute("SELECT pg_backend_pid()")
    ((serving_pid,),) = await answer.fetchall()
    if not is_pooled(connection.info, serving_pid):
        await connection.execute("SET default_transaction_isolation = 'read committed'")


async def _test_if_idle(connection: _Connection) -> None:
    """Testing every time would double a busy worker's round trips to its queue."""
    if time.monotonic() - connection.answered > _FRESH_SECONDS:
        await AsyncConnectionPool.check_connection(connection)


def _pool(**options: Any) -> AsyncConnectionPool[Any]:
    options["check"] = _test_if_idle
    return AsyncConnectionPool(**options)


def _connector(url: str) -> procrastinate.PsycopgConnector:
    return procrastinate.PsycopgConnector(
        pool_factory=_pool,
        conninfo=url,
        connection_class=_Connection,
        configure=_commit_each_statement,
        kwargs={
            "connect_timeout": math.ceil(ANSWER_SECONDS),
            "prepare_threshold": None,
            "client_encoding": "utf8",
        },
        timeout=ANSWER_SECONDS,
        min_size=1,
        max_size=4,
    )


def _app(engine: Engine, scheduler: Scheduler) -> procrastinate.App:
    """Jobs have no `lock`, which would hold a wake-up behind a timer.

    Nor have they a `queueing_lock`, whose index the retry of a stalled job can violate.
    """
    agent = engine.config.name
    database, queue = _postgres(engine.database), queue_of(agent)
    app = procrastinate.App(connector=_connector(database.url))

    @app.task(name=ADVANCE, queue=queue)
    async def advance(run_id: str) -> None:
        with suppress(StoreError):  # the scheduler also looks for due runs itself
            scheduler.offer(run_id, await engine.read(leases.share_of_run, run_id))

    @app.periodic(cron="* * * * * */10", periodic_id=agent)
    @app.task(name="toolpost.sweep", queue=queue, priority=10)
    async def sweep(timestamp: int) -> None:
        for job in await app.job_manager.get_stalled_jobs(
            queue=queue, seconds_since_heartbeat=_STALLED_SECONDS
        ):
            with suppress(ConnectorException):  # another sweep got there first
                await app.job_manager.retry_job(job)

    return app


async def work(engine: Engine, concurrency: int) -> None:
    """Work until SIGTERM or SIGINT, then drain."""
    scheduler = Scheduler(engine, concurrency)
    app, agent = _app(engine, scheduler), engine.config.name
    await engine.check_writable()
    logger.info("Advancing runs of %r, up to %d at once.", agent, concurrency)
    engine.dispatcher.stay(True)
    Broadcast(engine, Relay(engine.database).publish)
    reviewing = asyncio.create_task(engine.keep_reviewing())
    scheduler.start()
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    stop = asyncio.create_task(stopping.wait())
    while not stopping.is_set():  # the job engine stops itself when it loses the database
        jobs = asyncio.create_task(_run_jobs(app, agent))
        await asyncio.wait([jobs, stop], return_when=asyncio.FIRST_COMPLETED)
        jobs.cancel()
        await asyncio.wait([jobs])
        if not jobs.cancelled() and not stopping.is_set():
            cause = type(jobs.exception()).__name__
            logger.warning("The job engine stopped (%s). Starting it again.", cause)
            await _wait_for_store(engine, stop)
    reviewing.cancel()
    await scheduler.stop(DRAIN_SECONDS)


async def _wait_for_store(engine: Engine, stop: asyncio.Task[Any]) -> None:
    """The job engine's own pool would wait longer and longer between its tries."""
    while not stop.done():
        await asyncio.wait([stop], timeout=_RESTART_SECONDS)
        with suppress(StoreError):
            await engine.check_writable()
            return


async def _run_jobs(app: procrastinate.App, agent: str) -> None:
    async with app.open_async():
        await app.run_worker_async(
            queues=[queue_of(agent)],
            concurrency=_JOBS_AT_ONCE,
            delete_jobs="always",
            install_signal_handlers=False,
            fetch_job_polling_interval=1,
            shutdown_graceful_timeout=ANSWER_SECONDS,
            update_heartbeat_interval=_HEARTBEAT_SECONDS,
            stalled_worker_timeout=_FORGET_WORKER_SECONDS,
        )
