"""A process's connections to one PostgreSQL or MySQL server, and the threads that use them.

A driver can block for ever, in a look-up of the host as well as in a statement. So each connection
has a *worker* with a thread, and a caller waits for its *call* only until its deadline.

Calls stand in one queue, renewals first, and any worker that is connected takes the next. One
connection is usually enough. Another is opened when calls pile up, and to succeed one that is old,
because the address may lead to another server by now. Such a connection is a luxury: if it can't be
had, as when the server is full, those that are there go on.

There is no mutex. Each worker alone changes its connection, and callers only wake workers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from django.db import IntegrityError, ProgrammingError
from django.db.backends.base.base import BaseDatabaseWrapper

from ...contract.messages import TIMEOUT, Down, NoReply, Slow, TimedOut, Unreachable
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.text import printable
from ...utils.threads import Daemon, NoThread, ThreadAlarm
from .connection import Connection, connection_to, error_code
from .sql import Access, Conflict, Result

T = TypeVar("T")

_CONNECTIONS = 4  # and one more for renewals
_LONG_QUEUE = 4  # calls
_LONG_WAIT = 0.25  # of a call in the queue
_CONNECTION_LASTS = 5.0
# Connections are scarce. Also, PostgreSQL waits 5 s for ours when a test database is dropped.
_CLOSE_WHEN_IDLE_FOR = 3.0
_PAUSE_AFTER_A_REFUSAL = 2.0  # of a connection that we can do without
_CONFLICTS = ("40001", "40P01", "1213")  # a failure to serialise, and deadlocks
# libpq gives no code for a connection that fails.
_IS_FULL = re.compile("too many|connection slots|max_user_conn", re.IGNORECASE)
_IS_DOWN = re.compile("Connection refused|system is starting up")


class _Call(Generic[T]):
    result: T

    def __init__(self, job: Callable[[Access], T], timeout: float) -> None:
        self.job = job
        self.timeout = timeout
        self.deadline = monotonic() + timeout
        self.has_begun = False
        self.error: Exception | None = None
        self.done = ThreadAlarm()


class Server:
    def __init__(self, database: BaseDatabaseWrapper, on_hint: Callable[[str], None]) -> None:
        self.database = database  # only for its settings
        self.on_hint = on_hint
        self.title = f"The database {database.alias!r}"
        self.closed = False
        self.workers = [_Worker(self) for _ in range(_CONNECTIONS + 1)]
        self.abandoned: set[str] = set()  # connections whose last statements may still be running
        self.broke_at = -math.inf  # connections from before this have probably been closed too
        self.refused_at = -math.inf
        self.channel = ""  # for hints
        self.listened_at = -math.inf
        self._urgent: collections.deque[_Call[Any]] = collections.deque()
        self._others: collections.deque[_Call[Any]] = collections.deque()

    # For callers.

    def run(self, job: Callable[[Access], T], timeout: float, urgent: bool = False) -> T:
        if self.closed:
            raise Unreachable(f"{self.title} is no longer used for locks.")
        call = _Call(job, timeout)
        queue = self._urgent if urgent else self._others
        queue.append(call)
        try:
            self.wake_a_worker()
        except NoThread as error:
            call.deadline = -math.inf
            raise Unreachable(str(error)) from error
        if len(queue) >= _LONG_QUEUE:
            self.add_connection(urgent)
        if not call.done.wait(min(_LONG_WAIT, timeout / 2)):
            self._wait_longer(call, urgent)
        if call.error:
            raise call.error
        return call.result

    def _wait_longer(self, call: _Call[Any], urgent: bool) -> None:
        self._hang_up_on_overdue_statements()
        if not call.has_begun:
            self.add_connection(urgent)
        if not call.done.wait(call.deadline - monotonic()):
            call.deadline = -math.inf
            self._hang_up_on_overdue_statements()
            raise TimedOut(f"{self.title} did not answer in {call.timeout:g} s.")

    def _hang_up_on_overdue_statements(self) -> None:
        for worker in self.workers:
            worker.hang_up_if_overdue()

    def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            worker.ring()

    # For workers too.

    def wake_a_worker(self) -> None:
        """One that is connected. If all of those are busy, the first to finish takes the call."""
        active = [worker for worker in self.workers if worker.is_active]
        for worker in active or self.workers:
            if not worker.is_busy or not active:
                worker.wake()
                return

    def add_connection(self, urgent: bool = False) -> None:
        now = monotonic()
        is_under_way = any(now < worker.connecting_since + TIMEOUT for worker in self.workers)
        if is_under_way or now < self.refused_at + _PAUSE_AFTER_A_REFUSAL:
            return
        for worker in self.workers if urgent else self.workers[:_CONNECTIONS]:
            if not worker.is_active:
                with contextlib.suppress(NoThread):
                    worker.wake(to_connect=True)
                return

    def has_calls(self) -> bool:
        return bool(self._urgent or self._others)

    def next_call(self) -> _Call[Any] | None:
        for queue in (self._urgent, self._others):
            if queue:
                with contextlib.suppress(IndexError):  # another worker was quicker
                    return queue.popleft()
        return None

    def describe(self, what: str, error: Exception) -> str:
        cause = printable(str(error).partition("\n")[0])
        return f"{self.title} {what}: {cause.rstrip('.')}."


class _Worker:
    def __init__(self, server: Server) -> None:
        self.is_busy = False
        self.connecting_since = -math.inf  # unless it is connecting
        self._server = server
        self._connection: Connection | None = None  # from when it begins to connect
        self._opened_at = -math.inf
        self._used_at = -math.inf
        self._is_wanted = False  # it is to connect even if others are connected
        self._running: tuple[_Call[Any], float] | None = None  # a statement's call, and its start
        self._alarm = ThreadAlarm()
        self._thread = Daemon("database", self._run)

    # For other threads.

    @property
    def is_active(self) -> bool:
        return self._connection is not None or self._is_wanted

    def wake(self, to_connect: bool = False) -> None:
        self._thread.start()
        if to_connect:
            self.connecting_since = monotonic()
            self._is_wanted = True
        self.is_busy = True
        self.ring()

    def ring(self) -> None:
        self._alarm.ring()
        if connection := self._connection:
            connection.interrupt_wait()

    def hang_up_if_overdue(self) -> None:
        """Not if its call has only spent its time in the queue: the connection may be our last."""
        connection = self._connection
        running = self._running
        now = monotonic()
        if not connection:
            return
        if running:
            call, started = running
            is_overdue = now > call.deadline and now > started + call.timeout / 2
        else:
            is_overdue = -math.inf < self.connecting_since < now - 2 * TIMEOUT
        if is_overdue:
            connection.hang_up()

    # Its thread.

    def _run(self) -> None:
        server = self._server
        while not server.closed or (server.has_calls() and self._connection):
            self.is_busy = False  # before it looks, or a call could come unseen and wake nobody
            if self._connection and self._is_spent():
                self._disconnect()
            elif not self._connection and self._should_connect():
                self._connect()
            elif self._connection and (call := server.next_call()):
                self._serve(call, self._connection)
            else:
                self._sleep()
        self._disconnect()

    def _others(self) -> Iterator[_Worker]:
        return (worker for worker in self._server.workers if worker is not self)

    def _should_connect(self) -> bool:
        is_needed = self._server.has_calls() and not any(one.is_active for one in self._others())
        return is_needed or self._is_wanted

    def _is_old(self) -> bool:
        return monotonic() > self._opened_at + _CONNECTION_LASTS

    def _is_spent(self) -> bool:
        is_idle = monotonic() >= self._used_at + _CLOSE_WHEN_IDLE_FOR
        if self._opened_at < self._server.broke_at or (is_idle and not self._server.has_calls()):
            return True
        return self._is_old() and any(one._opened_at > self._opened_at for one in self._others())

    def _sleep(self) -> None:
        connection = self._connection
        if not connection:
            self._alarm.wait(3600)
            return
        seconds = self._used_at + _CLOSE_WHEN_IDLE_FOR - monotonic()
        if not connection.is_listening:
            self._alarm.wait(seconds)
            return
        try:
            connection.wait_for_hints(seconds)
        except Exception:  # the server has closed it
            self._server.broke_at = monotonic()

    def _connect(self) -> None:
        server = self._server
        self.is_busy = True
        self.connecting_since = started = monotonic()
        abandoned = server.abandoned.copy()
        try:
            self._connection = connection = connection_to(server.database, server.on_hint)
            connection.open(abandoned)
            if connection.can_listen and started < server.listened_at + _CONNECTION_LASTS:
                connection.listen(server.channel)
        except Exception as error:  # also of whatever fetches the password
            server.refused_at = monotonic()
            self._is_wanted = False
            self._disconnect()
            self._fail_calls_unless_others_can_serve(error)
        else:
            server.abandoned -= abandoned
            self._opened_at = self._used_at = monotonic()
            self._is_wanted = False
            for other in self._others():
                other.ring()  # so that one that is old closes
        self.connecting_since = -math.inf

    def _fail_calls_unless_others_can_serve(self, error: Exception) -> None:
        server = self._server
        kind = _kind_of_refusal(str(error))
        calls = []  # taken out first, or a caller's next try would meet this same failure
        while not any(one.is_active for one in self._others()) and (call := server.next_call()):
            calls.append(call)
        for call in calls:
            call.error = kind(server.describe("can't be reached", error))
            call.error.__cause__ = error
            call.done.ring()

    def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        self._opened_at = -math.inf
        if connection:
            connection.close()
            for other in self._others():
                other.ring()  # it may have been woken for a call, which is now theirs

    def _serve(self, call: _Call[Any], connection: Connection) -> None:
        self.is_busy = True
        call.has_begun = True
        access = Access(functools.partial(self._execute, call, connection), connection.server)
        if connection.can_listen:
            access.listen = functools.partial(self._listen, call, connection)
        try:
            call.result = call.job(access)
        except Exception as error:
            call.error = error
        self._used_at = monotonic()
        self.is_busy = False
        call.done.ring()
        if self._connection and self._is_old() and not self._is_spent():
            self._server.add_connection(urgent=True)

    def _execute(
        self, call: _Call[Any], connection: Connection, sql: str, values: Sequence[object]
    ) -> Result:
        return self._within(call, connection, lambda: connection.execute(sql, values))

    def _listen(self, call: _Call[Any], connection: Connection, channel: str) -> None:
        self._server.channel = channel
        self._server.listened_at = monotonic()
        if not connection.is_listening:
            self._within(call, connection, lambda: connection.listen(channel))

    def _within(self, call: _Call[Any], connection: Connection, statement: Callable[[], T]) -> T:
        """Run a statement within the call's time, and say what a failure means for a lock."""
        server = self._server
        now = monotonic()
        if now > call.deadline:
            raise TimedOut(f"{server.title} did not answer in time.")
        self._running = (call, now)
        try:
            return statement()
        except ProgrammingError as error:
            advice = "Install the app, run `manage.py migrate`, and let this user write our tables."
            raise LockUnavailable(f"{server.describe('refuses', error)} {advice}") from error
        except Exception as error:
            if isinstance(error, IntegrityError) or error_code(error) in _CONFLICTS:
                raise Conflict(server.describe("has a conflict", error)) from error
            if monotonic() > call.deadline:
                server.abandoned.add(connection.id)
            else:
                server.broke_at = monotonic()
            self._disconnect()  # after a failover, a new connection may reach the new primary
            raise NoReply(server.describe("failed", error)) from error
        finally:
            self._running = None


def _kind_of_refusal(text: str) -> type[Unreachable]:
    if _IS_FULL.search(text):
        return Slow
    is_down = _IS_DOWN.search(text) and "timeout" not in text  # as another of its hosts may be up
    return Down if is_down else Unreachable
