"""A write in the application's own transaction beside DBOS's, and what a large query holds.

Run as a program, it is one contender: python -m bench.transactions JOB URL
"""

import os
import statistics
import subprocess
import sys
import time

from bench.common import HERE, megabytes, offline, print_table, programs, target

REPEATS = 5
WRITES = 300
INSERT = "INSERT INTO refunds (number) VALUES (:number)"


def toolpost_write(url, engine, insert):
    from toolpost import Agent, Context, tool

    @tool(effect="write", confirm=False, transaction=engine)
    def refund(ctx: Context, number: int) -> str:
        """Refund an order."""
        ctx.connection.execute(insert, {"number": number})
        return "Refunded."

    agent = Agent(None, [refund], store=url)
    return lambda number: agent.sync.call(refund, {"number": number}).result


def dbos_write(url, engine, insert):
    """A workflow of one transaction, which is the least that DBOS makes exactly once."""
    from dbos import DBOS, SQLAlchemyDatasource

    quiet = {"enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, "application_version": "1", **quiet})
    shop = SQLAlchemyDatasource.create(url, engine=engine)

    @shop.transaction(isolation_level="READ COMMITTED")
    def refund(number):
        shop.sql_session().execute(insert, {"number": number})
        return "Refunded."

    @DBOS.workflow()
    def workflow(number):
        return refund(number)

    DBOS.launch()
    return workflow


def engine_at(url):
    import sqlalchemy

    return sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))


def cpu_of_a_write(build, url):
    from sqlalchemy import text

    engine = engine_at(url)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE refunds (number INTEGER PRIMARY KEY)"))
    write = build(url, engine, text(INSERT))
    for number in range(-30, 0):
        write(number)
    began = time.process_time()
    assert {write(number) for number in range(WRITES)} == {"Refunded."}
    spent = time.process_time() - began
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM refunds")) == WRITES + 30
    return spent / WRITES * 1000


def memory_of_a_query(rows, url):
    from toolpost import Agent, sql

    statement = f"SELECT n, md5(n::text) AS words FROM generate_series(1, {rows}) AS n"
    orders = sql.query(engine_at(url), statement, name="orders", description="List the orders.")
    call = Agent(None, [orders], store=":memory:").sync.call(orders)
    assert call.status == "done", call
    return megabytes(os.getpid(), "VmHWM")


def once(job, server, provider_url):
    python = programs("dbos" if job == "dbos" else None) / "python"
    command = [python, "-m", "bench.transactions", job, server.database(migrated=job != "dbos")]
    output = subprocess.check_output(
        command, env=os.environ | offline(provider_url), cwd=HERE.parent
    )
    return float(output.splitlines()[-1])


def run(url):
    from support.system import Postgres

    with Postgres(durable=True) as server:
        turns = [[once(job, server, url) for job in ("toolpost", "dbos")] for _ in range(REPEATS)]
        few, many = (once(rows, server, url) for rows in ("1000", "1000000"))
    ratio = statistics.median(ours / theirs for ours, theirs in turns)
    target("A write in your own transaction over DBOS's", ratio, 1)
    figures = map(statistics.median, zip(*turns, strict=True))
    print_table(["", "toolpost", "DBOS"], [["CPU a write, ms", *figures]])
    print_table(["", "1,000 rows", "1,000,000 rows"], [["Peak memory of a query, MB", few, many]])


if __name__ == "__main__":
    job, url = sys.argv[1:]
    builds = {"toolpost": toolpost_write, "dbos": dbos_write}
    print(memory_of_a_query(job, url) if job.isdigit() else cpu_of_a_write(builds[job], url))
    sys.stdout.flush()
    os._exit(0)  # DBOS's threads would keep it alive
