"""A real PostgreSQL, and a real pgbouncer, on free loopback ports."""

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
def _folder():
    """Gives options for subprocess. PostgreSQL and pgbouncer refuse to run as root."""
    with tempfile.TemporaryDirectory(prefix="redislock-") as folder:
        how = {"cwd": folder, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            how["user"] = "nobody"
        yield how


def _start(command, port, how):
    log = Path(how["cwd"], "log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, **how)
    try:
        wait_until(lambda: process.poll() is not None or _answers(port), 60, pause=0.02)
        assert process.poll() is None, log.read_text()
    except BaseException:
        process.kill()
        raise
    return process


def connect(port):
    return psycopg.connect(
        host="127.0.0.1", port=port, user="tests", dbname="postgres", autocommit=True
    )


def _answers(port):
    try:
        connect(port).close()
    except psycopg.OperationalError:
        return False
    return True


class Postgres:
    def __init__(self, *options, fsync=False):
        self.port = free_port()
        self.entry = {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "NAME": "postgres",
            "USER": "tests",
        }
        self._initdb = Path(require(_find_initdb(), "PostgreSQL")).resolve()
        self._options = [f"--{option}" for option in (f"fsync={fsync}", *options)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._how = stack.enter_context(_folder())
            subprocess.run(
                self._command_for_data(), stdout=subprocess.PIPE, check=True, **self._how
            )
            self.start()
            stack.callback(self.crash)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        """It crashes, and its files are deleted."""
        self._stack.close()

    def _command_for_data(self):
        options = ["--no-sync", "--auth=trust", "--username=tests", "--no-locale", "-EUTF8"]
        return [self._initdb, "data", *options]

    def query(self, sql, *values):
        """The rows of a statement, on a connection of its own."""
        with connect(self.port) as connection:
            cursor = connection.execute(sql, values or None)
            return cursor.fetchall() if cursor.description else []

    def configure(self, name, value):
        """Change a setting while it runs."""
        self.query(f"ALTER SYSTEM SET {name} = '{value}'")
        self.query("SELECT pg_reload_conf()")
        wait_until(lambda: self.query(f"SHOW {name}") == [(value,)])

    def start(self):
        command = [self._initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", ""]
        command += ["-p", str(self.port), *self._options]
        self._process = _start(command, self.port, self._how)

    def crash(self):
        """It stops at once, and what it has not written is lost."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


class Standby(Postgres):
    """A streaming standby of a running server, which may be another standby or a promoted one.

    `primary` is a `Postgres`, or its entry for DATABASES. With `apply_delay`, in seconds, readers
    see each commit that much later.
    """

    def __init__(self, primary, *options, apply_delay=0):
        delay = f"recovery_min_apply_delay={round(apply_delay * 1000)}"
        super().__init__(*options, *([delay] if apply_delay else []))
        self._primary_port = getattr(primary, "entry", primary)["PORT"]

    def _command_for_data(self):
        source = ["--host=127.0.0.1", f"--port={self._primary_port}", "--username=tests"]
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        return [self._initdb.with_name("pg_basebackup"), *source, *options]

    def catch_up(self):
        """Wait until readers see all that the primary has committed by now."""
        with connect(self._primary_port) as primary:
            # It is a commit that waits for the disk, so the lazy ones before it are sent too.
            primary.execute("SET synchronous_commit = local")
            primary.execute("SELECT pg_logical_emit_message(true, 'tests', '')")
            [position] = primary.execute("SELECT pg_current_wal_flush_lsn()::text").fetchone()
        sql = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: self.query(sql, position) == [(True,)], pause=0.02)

    def disconnect(self):
        """It gets none of the primary's writes from now on, so a promotion loses them."""
        self.configure("primary_conninfo", "")
        wait_until(lambda: not self.query("SELECT 1 FROM pg_stat_wal_receiver"), pause=0.02)

    def promote(self):
        """It applies what it has received, and takes writes. The old primary goes on too."""
        assert self.query("SELECT pg_promote()") == [(True,)]


@contextlib.contextmanager
def postgres():
    """Gives an entry for DATABASES."""
    with Postgres() as server:
        yield server.entry


@contextlib.contextmanager
def pgbouncer(entry, pool_size=5):
    """In transaction mode, in front of that entry's server. Gives an entry for DATABASES."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    port = free_port()
    config = f"""
[databases]
* = host=127.0.0.1 port={entry["PORT"]}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
default_pool_size = {pool_size}
"""
    with _folder() as how:
        Path(how["cwd"], "users").write_text('"tests" ""')
        Path(how["cwd"], "ini").write_text(config)
        process = _start([require(program, "pgbouncer"), "ini"], port, how)
        try:
            yield {**entry, "PORT": port}
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def pgpool(entry, standby):
    """It sends each read that it may to the standby. Gives an entry for DATABASES."""
    program = shutil.which("pgpool") or shutil.which("pgpool", path="/usr/sbin")
    port = free_port()
    with _folder() as how:
        folder = how["cwd"]
        settings = {
            "backend_clustering_mode": "streaming_replication",
            "listen_addresses": "127.0.0.1",
            "port": port,
            "pcp_listen_addresses": "127.0.0.1",
            "pcp_port": free_port(),
            "pid_file_name": f"{folder}/pid",
            "num_init_children": 6,
            "sr_check_user": "tests",
            "sr_check_period": 0,
            "load_balance_mode": "on",
            "write_function_list": "nextval",  # else it looks up which functions are volatile
            "allow_sql_comments": "on",
            "pool_passwd": "",
        }
        settings |= dict.fromkeys(("socket_dir", "pcp_socket_dir", "logdir"), folder)
        for n, server_port in enumerate((entry["PORT"], standby.port)):
            settings[f"backend_hostname{n}"] = "127.0.0.1"
            settings[f"backend_port{n}"] = server_port
            settings[f"backend_weight{n}"] = n
        lines = [f"{name} = '{value}'\n" for name, value in settings.items()]
        Path(folder, "conf").write_text("".join(lines))
        Path(folder, "pcp").touch()
        command = [require(program, "Pgpool-II"), "-n", "-f", "conf", "-F", "pcp"]
        process = _start(command, port, how)
        try:
            yield {**entry, "PORT": port}
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait()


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
