"""A real MariaDB on a free loopback port."""

import contextlib
import getpass
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql

from .servers import free_port, require
from .waiting import wait_until


@contextlib.contextmanager
def mariadb(*options, fsync=False):
    """Gives an entry for DATABASES."""
    program = require(
        shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin"), "MariaDB"
    )
    with tempfile.TemporaryDirectory(prefix="redislock-") as folder:
        port, log, data = free_port(), Path(folder, "log"), Path(folder, "data")
        data.mkdir()
        command = [
            program,
            "--no-defaults",
            f"--user={getpass.getuser()}",
            f"--datadir={data}",
            f"--socket={folder}/socket",
            "--bind-address=127.0.0.1",
            f"--port={port}",
            "--skip-grant-tables",  # so it needs no system tables
            f"--innodb-flush-log-at-trx-commit={fsync:d}",
            "--innodb-log-file-size=8M",
            *options,
        ]
        with log.open("w") as output:
            server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(lambda: server.poll() is not None or _create_database(port), 60)
            assert server.poll() is None, log.read_text()
            yield {
                "ENGINE": "django.db.backends.mysql",
                "HOST": "127.0.0.1",
                "PORT": port,
                "NAME": "tests",
                "USER": "tests",
            }
        finally:
            server.kill()
            server.wait()


def query(port, sql):
    with pymysql.connect(host="127.0.0.1", port=port, user="tests", autocommit=True) as connection:
        cursor = connection.cursor()
        cursor.execute(sql)
        return cursor.fetchall()


class Replica:
    """Of a server that was started with `--log-bin`. It is used like a `Standby`."""

    def __init__(self, primary):
        self._primary_port = primary["PORT"]

    def __enter__(self):
        self._server = mariadb("--server-id=2")
        self.port = self._server.__enter__()["PORT"]
        source = f"MASTER_HOST='127.0.0.1', MASTER_PORT={self._primary_port}, MASTER_USER='tests'"
        query(self.port, f"CHANGE MASTER TO {source}, MASTER_USE_GTID=no")
        query(self.port, "START SLAVE")
        return self

    def __exit__(self, *exc_info):
        self._server.__exit__(*exc_info)

    def catch_up(self):
        [(log, position, *_)] = query(self._primary_port, "SHOW MASTER STATUS")
        [[events]] = query(self.port, f"SELECT MASTER_POS_WAIT('{log}', {position}, 60)")
        assert events not in (None, -1), query(self.port, "SHOW SLAVE STATUS")

    def disconnect(self):
        query(self.port, "STOP SLAVE")

    def promote(self):
        query(self.port, "RESET SLAVE ALL")


def _create_database(port):
    try:
        query(port, "CREATE DATABASE IF NOT EXISTS tests CHARACTER SET utf8mb4")
    except pymysql.OperationalError:
        return False
    return True
