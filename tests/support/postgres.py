"""A real PostgreSQL on a free loopback port."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
from django.db import connections
from django.db.utils import ConnectionHandler

from .servers import free_port, require
from .waiting import wait_until


def _find_initdb():
    # Debian keeps the server's programs off PATH.
    return shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )


@contextlib.contextmanager
def postgres():
    """Gives an entry for DATABASES."""
    initdb = Path(require(_find_initdb(), "PostgreSQL")).resolve()
    with tempfile.TemporaryDirectory(prefix="redislock-") as folder:
        how = {"cwd": folder, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "nobody")
            how["user"] = "nobody"
        subprocess.run(
            [
                initdb,
                "data",
                "--no-sync",
                "--auth=trust",
                "--username=tests",
                "--no-locale",
                "-EUTF8",
            ],
            stdout=subprocess.PIPE,
            check=True,
            **how,
        )
        port, log = free_port(), Path(folder, "log")
        command = [initdb.with_name("postgres"), "-D", "data", "-F", "-h", "127.0.0.1", "-k", ""]
        with log.open("w") as output:
            server = subprocess.Popen([*command, "-p", str(port)], stdout=output, **how)
        try:
            wait_until(lambda: server.poll() is not None or _answers(port), 60)
            assert server.poll() is None, log.read_text()
            yield {
                "ENGINE": "django.db.backends.postgresql",
                "HOST": "127.0.0.1",
                "PORT": port,
                "NAME": "postgres",
                "USER": "tests",
            }
        finally:
            server.send_signal(signal.SIGQUIT)  # stops at once, and takes its children along
            server.wait()


def _answers(port):
    try:
        psycopg.connect(host="127.0.0.1", port=port, user="tests", dbname="postgres").close()
    except psycopg.OperationalError:
        return False
    return True


@contextlib.contextmanager
def default_database(entry):
    """Make an entry for DATABASES the default database of this thread."""
    before = connections["default"]
    connections["default"] = connection = ConnectionHandler({"default": dict(entry)})["default"]
    try:
        yield connection
    finally:
        connection.close()
        connections["default"] = before


def create_tables(entry, *models):
    with default_database(entry) as connection, connection.schema_editor() as editor:
        for model in models:
            editor.create_model(model)
