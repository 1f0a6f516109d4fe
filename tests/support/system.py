"""Processes, servers and waiting."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import uvicorn

ROOT = Path(__file__).parents[2]
APPS = ROOT / "tests" / "apps"
TOOLPOST = (sys.executable, "-m", "toolpost")

_DEVELOPERS_ENVIRONMENT = dict(os.environ)  # with the proxies and certificates that tests hide


def lacking(what):
    if os.environ.get("TOOLPOST_TEST_REQUIRE_ALL"):
        pytest.fail(f"{what} is required here")
    pytest.skip(f"{what} is not available")


def npm_packages(*packages):
    """Once for each environment. The folder appears whole, so test processes can race for it."""
    folder = Path(sys.prefix, "-".join(["npm", *packages]).replace("/", "-"))
    if not (shutil.which("node") and shutil.which("npm")):
        lacking("Node.js")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
            new = Path(scratch, "new")
            command = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
            command += ["--prefer-offline", "--prefix", new, *packages]
            if subprocess.run(command, env=_DEVELOPERS_ENVIRONMENT).returncode:
                lacking("npm's registry")
            with suppress(OSError):
                new.rename(folder)
    return folder


def eventually(look, seconds=60):
    """The first true value. The time is only a guard against hanging."""
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments, expect=0, **options):
    options.setdefault("input", "")
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def toolpost(*arguments, **options):
    return python("-m", "toolpost", *arguments, **options)


class Process:
    """A background process whose output goes to a file. Leaving the block ends it."""

    def __init__(self, *command, env=None):
        descriptor, self._path = tempfile.mkstemp()
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            env=os.environ | (env or {}),
        )
        os.close(descriptor)

    @property
    def output(self):
        return Path(self._path).read_text()

    def wait_for(self, pattern):
        def look():
            ended = self.popen.poll() is not None
            found = re.search(pattern, self.output)
            assert found or not ended, self.output
            return found

        return eventually(look)

    @property
    def url(self):
        return self.wait_for(r"http://127\.0\.0\.1:\d+(?=\D)")[0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.popen.kill()
        self.popen.wait()
        os.unlink(self._path)


@contextmanager
def serving(app):
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="error", ws="none", timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive(), "the server did not stop"


class Postgres:
    """A server of our own, from the system's binaries."""

    @staticmethod
    def binaries():
        found = [
            *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))),
            shutil.which("initdb"),
        ]
        return next((Path(path).parent for path in found if path), None)

    def __init__(self, durable=False, standby_of=None):
        memory = Path("/dev/shm")  # a database for each test is gigabytes of small files
        has_room = memory.is_dir() and shutil.disk_usage(memory).free > 8 * 2**30
        place = memory if has_room and not durable else None
        self._folder = tempfile.mkdtemp(prefix="toolpost-pg-", dir=place)
        self.port, self._made, self._has_template = free_port(), 0, False
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        if standby_of:
            source = ["-h", "127.0.0.1", "-p", str(standby_of.port), "-U", "test"]
            self._run("pg_basebackup", *source, "-c", "fast", "--no-sync", "--write-recovery-conf")
        else:
            self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self._is_stopped = False
        self._options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} "
        self._options += f"-c max_connections=300 -c fsync={durable}"
        self._control("start")

    def _run(self, program, *arguments):
        command = [self.binaries() / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )

    def _control(self, action):
        self._run(
            "pg_ctl",
            "-w",
            "-m",
            "immediate",
            "-o",
            self._options,
            "-l",
            f"{self._folder}/log",
            action,
        )

    def restart(self):
        """With no clean shutdown, as in a crash."""
        self._control("restart")

    def promote(self):
        self._control("promote")

    def stop(self):
        if not self._is_stopped:
            self._control("stop")
        self._is_stopped = True

    def database(self, migrated=True):
        import psycopg

        from toolpost import worker
        from toolpost.journal.store import open_store

        self._made += 1
        base = f"postgresql://test@127.0.0.1:{self.port}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            if migrated and not self._has_template:
                connection.execute("CREATE DATABASE migrated")
                worker.migrate(open_store(f"{base}/migrated").database)
                self._has_template = True
            template = "migrated" if migrated else "template1"
            connection.execute(f"CREATE DATABASE db{self._made} TEMPLATE {template}")
        return f"{base}/db{self._made}"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._folder)


@contextmanager
def pgbouncer(url):
    """The same database, through a pooler in transaction mode."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        lacking("PgBouncer")
    server, port = urlsplit(url), free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        as_user = ["--user", "nobody"] if os.geteuid() == 0 else []
        with Process(program, *as_user, settings) as pooler:
            pooler.wait_for("listening on")
            yield url.replace(f":{server.port}/", f":{port}/")
