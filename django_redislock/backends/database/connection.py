"""One connection of our own to PostgreSQL or MySQL, outside any pool and any caller's transaction.

It belongs to one worker's thread. Other threads only `hang_up` and `interrupt_wait`.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from ...contract.messages import TIMEOUT
from .sql import Result

IS_DIRECT = "django_redislock.direct"  # set in a PostgreSQL session that is ours alone

_DRIVER_TIMEOUT = int(TIMEOUT) + 1
_OPTIONS_OF_POOLS = ("pool", "MAX_CONNS", "REUSE_CONNS")


def connection_to(database: BaseDatabaseWrapper, on_hint: Callable[[str], None]) -> Connection:
    if database.vendor == "mysql":
        return MySQLConnection(database)
    return PostgreSQLConnection(database, on_hint)


class Connection:
    def __init__(self, database: BaseDatabaseWrapper, options: dict[str, int]) -> None:
        self.id = secrets.token_hex(8)
        self.server = ""  # SQL for a text that changes in a failover
        self.can_listen = False
        self.is_listening = False
        self._pid = os.getpid()
        given = database.settings_dict
        kept = {name: v for name, v in given["OPTIONS"].items() if name not in _OPTIONS_OF_POOLS}
        settings = given | {"OPTIONS": kept | options | {"connect_timeout": _DRIVER_TIMEOUT}}
        # The project's engine says where to connect, as it may fetch a password. But Django's own
        # connects, as the project's may lend one of the project's sessions from a pool.
        project_class: Any = type(database)
        django_class = next(
            one for one in project_class.__mro__ if one.__module__.startswith("django.db.backends.")
        )
        self._parameters = project_class(settings, database.alias).get_connection_params
        self._wrapper = django_class(settings, database.alias)
        # Test runners make this method refuse, also between tests, while a lease is renewed.
        self._wrapper.ensure_connection = lambda: None

    def open(self, abandoned: Collection[str]) -> None:
        """`abandoned` has the ids of earlier connections on which we gave up a statement."""
        wrapper = self._wrapper
        wrapper.get_connection_params()  # for MySQL, it also notes the isolation level
        wrapper.connection = wrapper.get_new_connection(self._parameters())
        wrapper.set_autocommit(True)
        # The driver's own cursor, which no write guard or query log sees.
        self._cursor = wrapper.connection.cursor()
        self._prepare(abandoned)
        wrapper.init_connection_state()
        self._announce()

    def _prepare(self, abandoned: Collection[str]) -> None:
        raise NotImplementedError

    def _announce(self) -> None:
        """Receivers may set a search path. Those that look the alias up must find this connection.

        Otherwise they would open one of Django's for this thread, which nobody would ever close.
        """
        alias = self._wrapper.alias
        connections[alias] = self._wrapper
        try:
            connection_created.send(sender=type(self._wrapper), connection=self._wrapper)
        finally:
            del connections[alias]
            connections.close_all()

    def execute(self, sql: str, values: Sequence[object]) -> Result:
        has_rows = sql.startswith("SELECT") or " RETURNING " in sql  # `description` is dear
        with self._wrapper.wrap_database_errors:
            self._cursor.execute(self._marked(sql), values)
            return Result(self._cursor.fetchall() if has_rows else (), self._cursor.rowcount)

    def _marked(self, sql: str) -> str:
        return sql

    def listen(self, channel: str) -> None:
        """Only if it `can_listen`."""

    def wait_for_hints(self, seconds: float) -> None:
        """Only if it `is_listening`. It returns early after any hint, or `interrupt_wait`."""

    def interrupt_wait(self) -> None:
        pass

    def hang_up(self) -> None:
        """End a wait for a reply, where the driver has no timeout of its own."""

    def close(self) -> None:
        if self._pid == os.getpid():  # greenlets outlive a fork, and the session is the parent's
            with contextlib.suppress(Exception):
                self._wrapper.connection.close()


class MySQLConnection(Connection):
    def __init__(self, database: BaseDatabaseWrapper) -> None:
        timeouts = {"read_timeout": _DRIVER_TIMEOUT, "write_timeout": _DRIVER_TIMEOUT}
        super().__init__(database, timeouts)

    def _prepare(self, abandoned: Collection[str]) -> None:
        # The server would go on with statements that we have given up, each on a connection.
        sql = "SET SESSION innodb_lock_wait_timeout = %s, lock_wait_timeout = %s"
        self.execute(sql, [_DRIVER_TIMEOUT] * 2)
        self._cursor.execute("SHOW VARIABLES LIKE 'wsrep_on'")
        if ("wsrep_on", "ON") in self._cursor.fetchall():
            # Galera's nodes all take writes, and none of them lags in a way that loses any.
            self.server = "CONCAT('Galera ', @@wsrep_cluster_name)"
        else:
            self.server = "CONCAT(@@server_id, ' ', @@hostname, ' ', @@port)"


class PostgreSQLConnection(Connection):
    _MARK = "/* django_redislock "  # by which a later connection finds what we have left running
    # Pgpool-II sends no read of a system catalogue to a standby, even one that is never run. Its
    # comment NO LOAD BALANCE would not do, as a setting makes it ignore that.
    _ON_PRIMARY = "WITH on_primary AS (SELECT FROM pg_catalog.pg_am) "
    _STARTED = "EXTRACT(EPOCH FROM pg_postmaster_start_time())::text"
    # A promotion changes neither the start time nor the timeline of the last checkpoint.
    _TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)"

    def __init__(self, database: BaseDatabaseWrapper, on_hint: Callable[[str], None]) -> None:
        super().__init__(database, {})
        self._on_hint = on_hint
        self._resources = contextlib.ExitStack()
        self._socket: socket.socket | None = None

    def _marked(self, sql: str) -> str:
        on_primary = self._ON_PRIMARY if sql.startswith("SELECT") else ""
        return f"{self._MARK}{self.id} */ {on_primary}{sql}"

    def _prepare(self, abandoned: Collection[str]) -> None:
        driver = self._wrapper.connection
        # A copy, as the driver may close its own at any time.
        self._socket = socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        self._resources.enter_context(self._socket)
        self._is_psycopg3 = hasattr(driver, "pgconn")
        if self._is_psycopg3:
            driver.prepare_threshold = None  # a pooler's next session would lack them
        self.can_listen = self._claim_session()
        if abandoned:
            self._end_abandoned_statements(abandoned)
        self.server = self._find_server_sql()
        if self.can_listen and self._is_psycopg3:
            driver.prepare_threshold = 1
            self._cursor = self._wrapper.Database.Cursor(driver)

    def _claim_session(self) -> bool:
        """False if a pooler shares it with others. That announces a pid of its own making."""
        settings = {
            IS_DIRECT: "on",
            "statement_timeout": f"{_DRIVER_TIMEOUT}s",
            # The statistics of our tables are always out of date, and an index is always best.
            "enable_seqscan": "off",
            "enable_bitmapscan": "off",
            "jit": "off",
            "plan_cache_mode": "force_generic_plan",
        }
        calls = ", ".join(f"set_config('{name}', '{v}', false)" for name, v in settings.items())
        pid = self._wrapper.connection.info.backend_pid
        return bool(self.execute(f"SELECT {calls} WHERE pg_backend_pid() = {pid:d}", []).rows)

    def _end_abandoned_statements(self, abandoned: Collection[str]) -> None:
        """A commit that waits for a standby outlives its client, and knows no timeout.

        It ends ours, and any that another process must have given up by now. If it only cancelled
        them, they would report success.
        """
        self.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE usename = session_user AND state = 'active' AND starts_with(query, %s) "
            f"AND (substr(query, {len(self._MARK) + 1}, {len(self.id)}) = ANY(%s) "
            f"OR query_start < now() - interval '{_DRIVER_TIMEOUT} s')",
            [self._MARK, list(abandoned)],
        )

    def _find_server_sql(self) -> str:
        try:
            self.execute(f"SELECT {self._TIMELINE} WHERE NOT pg_is_in_recovery()", [])
        except DatabaseError as error:
            # Aurora refuses those functions, but restarts the server that it promotes.
            if not error_code(error).startswith(("55", "0A", "42")):
                raise
            return self._STARTED
        return f"({self._STARTED} || ' ' || {self._TIMELINE})"

    def listen(self, channel: str) -> None:
        if self.is_listening:
            return
        assert self._socket
        driver = self._wrapper.connection
        if self._is_psycopg3:
            driver.add_notify_handler(lambda notify: self._on_hint(notify.payload))
        self._bell, self._bell_push = map(self._resources.enter_context, socket.socketpair())
        self._bell_push.setblocking(False)
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._selector.register(self._socket, selectors.EVENT_READ)
        self.execute(f'LISTEN "{channel}"', [])
        self.is_listening = True

    def wait_for_hints(self, seconds: float) -> None:
        driver = self._wrapper.connection
        has_unread_hints = not self._is_psycopg3 and driver.notifies
        for key, _ in self._selector.select(0 if has_unread_hints else seconds):
            if key.fileobj is self._bell:
                self._bell.recv(4096)
            elif self._is_psycopg3:
                driver.pgconn.consume_input()
                while notify := driver.pgconn.notifies():
                    self._on_hint(notify.extra.decode())
            else:
                driver.poll()
        while not self._is_psycopg3 and driver.notifies:
            self._on_hint(driver.notifies.pop(0).payload)

    def interrupt_wait(self) -> None:
        if self.is_listening:
            with contextlib.suppress(OSError):  # it has just closed, or has been rung enough
                self._bell_push.send(b".")

    def hang_up(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        self._resources.close()


def error_code(error: Exception) -> str:
    """Of one of Django's errors: PostgreSQL's SQLSTATE, or MySQL's number."""
    cause = error.__cause__
    code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    is_mysql = bool(error.args) and isinstance(error.args[0], int)
    return str(error.args[0] if is_mysql else code or "")
