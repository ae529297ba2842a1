"""Connections to PostgreSQL or MySQL, outside Django's pool and the caller's transaction.

A driver can block for ever, in a look-up of the host as well as in a statement. So each
connection has a thread, and a caller waits for that only until its deadline.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import socket
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from django.db import IntegrityError, ProgrammingError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from ...contract.messages import TIMEOUT, NoReply, Slow, TimedOut, Unreachable
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.text import printable
from ...utils.threads import Daemon, ThreadAlarm
from .table import Conflict, Execute, Result

T = TypeVar("T")

IS_DIRECT = "django_redislock.direct"  # set in a PostgreSQL session that is ours alone

_CONNECTIONS = 4  # and one more for renewals
# Connections are scarce. Also, PostgreSQL waits 5 s for ours when a test database is dropped.
_CLOSE_WHEN_IDLE_FOR = 3.0
_DRIVER_TIMEOUT = int(TIMEOUT) + 1
_CONFLICTS = ("40001", "40P01", 1213)  # a failure to serialise, and deadlocks
_IS_FULL = re.compile("too many|connection slots", re.IGNORECASE)  # libpq gives no code for this


class Connection:
    def __init__(self, database: BaseDatabaseWrapper) -> None:
        self._pid = os.getpid()
        self._socket: socket.socket | None = None
        given = database.settings_dict
        options = {name: value for name, value in given["OPTIONS"].items() if name != "pool"}
        options["connect_timeout"] = _DRIVER_TIMEOUT
        if database.vendor == "mysql":
            options["read_timeout"] = options["write_timeout"] = _DRIVER_TIMEOUT
        wrapper_class: Any = type(database)
        self._wrapper = wrapper_class(given | {"OPTIONS": options}, database.alias)
        # Test runners make this method refuse, also between tests, while a lease is renewed.
        self._wrapper.ensure_connection = lambda: None

    def open(self) -> None:
        """As Django does, but `hang_up` works from the first statement on."""
        wrapper = self._wrapper
        wrapper.connection = driver = wrapper.get_new_connection(wrapper.get_connection_params())
        if wrapper.vendor == "postgresql":  # a copy, as the driver may close its own at any time
            self._socket = socket.fromfd(driver.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        wrapper.set_autocommit(True)
        self._cursor = driver.cursor()  # the driver's own, which no write guard or query log sees
        wrapper.init_connection_state()
        connection_created.send(sender=type(wrapper), connection=wrapper)
        # The server would go on with statements that we have given up, each on a connection.
        if wrapper.vendor == "mysql":
            sql = "SET SESSION innodb_lock_wait_timeout = %s, lock_wait_timeout = %s"
            self.execute(sql, [_DRIVER_TIMEOUT] * 2)
        else:  # Not in a session that a pooler shares. That announces a pid of its own making.
            sql = (
                "SELECT set_config('statement_timeout', %s, false), "
                f"set_config('{IS_DIRECT}', 'on', false) WHERE pg_backend_pid() = %s"
            )
            self.execute(sql, [f"{_DRIVER_TIMEOUT}s", driver.info.backend_pid])

    def execute(self, sql: str, values: Sequence[object]) -> Result:
        with self._wrapper.wrap_database_errors:
            self._cursor.execute(sql, values)
            has_rows = sql.startswith("SELECT") or " RETURNING " in sql  # `description` is dear
            return Result(self._cursor.fetchall() if has_rows else (), self._cursor.rowcount)

    def hang_up(self) -> None:
        """From any thread. It ends a wait for PostgreSQL, whose drivers have no timeout."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._pid == os.getpid():  # greenlets outlive a fork, and the session is the parent's
            with contextlib.suppress(Exception):
                self._wrapper.connection.close()
            if self._socket:
                self._socket.close()


class _Call(Generic[T]):
    result: T

    def __init__(self, job: Callable[[Execute], T], deadline: float) -> None:
        self.job, self.deadline = job, deadline
        self.done = ThreadAlarm()
        self.error: Exception | None = None
        self.connection: Connection | None = None  # while it uses one


class Server:
    """A process's connections to one database."""

    def __init__(self, database: BaseDatabaseWrapper) -> None:
        self.database = database  # only for its settings
        self.title = f"The database {database.alias!r}"
        self.closed = False
        self._urgent: collections.deque[_Call[Any]] = collections.deque()
        self._others: collections.deque[_Call[Any]] = collections.deque()
        self._workers = [_Worker(self, self._urgent, self._others) for _ in range(_CONNECTIONS)]
        self._workers.append(_Worker(self, self._urgent))

    def run(self, job: Callable[[Execute], T], timeout: float, urgent: bool = False) -> T:
        if self.closed:
            raise Unreachable(f"{self.title} is no longer used for locks.")
        call = _Call(job, monotonic() + timeout)
        (self._urgent if urgent else self._others).append(call)
        for worker in self._workers if urgent else self._workers[:_CONNECTIONS]:
            if not worker.busy:
                worker.wake()
                break
        if not call.done.wait(timeout):
            if connection := call.connection:
                connection.hang_up()
            raise TimedOut(f"{self.title} did not answer in {timeout:g} s.")
        if call.error:
            raise call.error
        return call.result

    def close(self) -> None:
        self.closed = True
        for worker in self._workers:
            worker.alarm.ring()


class _Worker:
    def __init__(self, server: Server, *queues: collections.deque[_Call[Any]]) -> None:
        self.busy = False
        self.alarm = ThreadAlarm()
        self._server, self._queues = server, queues
        self._connection: Connection | None = None
        self._thread = Daemon("database", self._run)

    def wake(self) -> None:
        self._thread.start()
        self.busy = True
        self.alarm.ring()

    def _run(self) -> None:
        while not self._server.closed or any(self._queues):
            self.busy = False  # before it looks, or a call could come unseen and wake nobody
            if call := self._next_call():
                self.busy = True
                try:
                    call.result = self._serve(call)
                except Exception as error:
                    call.error = error
                call.connection, self.busy = None, False
                call.done.ring()
            elif not self.alarm.wait(_CLOSE_WHEN_IDLE_FOR):
                self._disconnect()
        self._disconnect()

    def _next_call(self) -> _Call[Any] | None:
        for queue in self._queues:
            if queue:
                with contextlib.suppress(IndexError):  # another worker was quicker
                    return queue.popleft()
        return None

    def _serve(self, call: _Call[T]) -> T:
        self._check_deadline(call)
        if self._connection:
            call.connection = self._connection
        else:
            call.connection = self._connection = Connection(self._server.database)
            try:
                self._connection.open()
            except Exception as error:  # also of whatever fetches the password
                self._disconnect()
                kind = Slow if _IS_FULL.search(str(error)) else Unreachable
                raise kind(self._describe("can't be reached", error)) from error
        return call.job(functools.partial(self._execute, call, self._connection))

    def _execute(
        self, call: _Call[Any], connection: Connection, sql: str, values: Sequence[object]
    ) -> Result:
        self._check_deadline(call)
        try:
            return connection.execute(sql, values)
        except ProgrammingError as error:
            advice = "Install the app, run `manage.py migrate`, and let this user write our tables."
            raise LockUnavailable(f"{self._describe('refuses', error)} {advice}") from error
        except Exception as error:
            if _is_conflict(error):
                raise Conflict(self._describe("has a conflict", error)) from error
            self._disconnect()  # after a failover, a new connection may reach the new primary
            raise NoReply(self._describe("failed", error)) from error

    def _check_deadline(self, call: _Call[Any]) -> None:
        if monotonic() > call.deadline:
            raise TimedOut(f"{self._server.title} did not answer in time.")

    def _describe(self, what: str, error: Exception) -> str:
        cause = printable(str(error).partition("\n")[0])
        return f"{self._server.title} {what}: {cause.rstrip('.')}."

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()


def _is_conflict(error: Exception) -> bool:
    cause = error.__cause__
    codes = (getattr(cause, "sqlstate", None), getattr(cause, "pgcode", None), *error.args[:1])
    return isinstance(error, IntegrityError) or any(code in _CONFLICTS for code in codes)
