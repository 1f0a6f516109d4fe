"""A MariaDB server of the tests' own."""

import getpass
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import pymysql

from support.system import Process, eventually, free_port, lacking


@contextmanager
def mariadb():
    """Gives a function that makes a new database, and gives its URL."""
    server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not server:
        lacking("MariaDB")
    port, numbers = free_port(), itertools.count()

    def connect():
        with suppress(pymysql.OperationalError):
            return pymysql.connect(host="127.0.0.1", port=port, user="root")

    def database():
        name = f"shop{next(numbers)}"
        with eventually(connect) as connection:
            connection.query(f"CREATE DATABASE {name}")
        return f"mysql+pymysql://root@127.0.0.1:{port}/{name}"

    with tempfile.TemporaryDirectory() as folder:
        common = ["--no-defaults", f"--datadir={folder}", f"--user={getpass.getuser()}"]
        common += ["--innodb-log-file-size=8M", f"--tmpdir={folder}"]
        install = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"]
        subprocess.run([*install, "--skip-test-db"], check=True, capture_output=True)
        address = [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={folder}/socket"]
        with Process(server, *common, *address, "--innodb-flush-log-at-trx-commit=2"):
            yield database
