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
def mariadb(fsync=False):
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


def _create_database(port):
    try:
        with pymysql.connect(host="127.0.0.1", port=port, user="tests") as connection:
            connection.query("CREATE DATABASE tests CHARACTER SET utf8mb4")
    except pymysql.OperationalError:
        return False
    return True
