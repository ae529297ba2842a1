"""Our own pool of connections to one server.

The cache's pool won't do: application code can exhaust it, `CLOSE_CONNECTION` disconnects it,
and it may have no timeout. A redis-py pool of our own would add a sixth to a lock's time, for
checks that a second try makes needless.

Taking an idle connection is one atomic step, with no mutex that a signal's exception could leave
locked. Only when there is none do callers queue.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..contract.messages import TIMEOUT, Slow, Unreachable
from ..utils.clock import monotonic
from ..utils.threads import Mutex, ThreadAlarm
from .connection import Connection

C = TypeVar("C", bound="PooledConnection")

_CALLER_CONNECTIONS = 8  # one more is kept, for urgent requests
_WRITE_OFF_AFTER = 1.5 * TIMEOUT


class PooledConnection(Connection):
    """`with` gives it back. After any error it is closed, since a reply may be on its way."""

    def __init__(self, raw: Any, pool: Pool[Any]) -> None:
        super().__init__(raw, pool.address)
        self.urgent = False
        self.membership: weakref.ref[Any] | None = None
        self._pool = pool

    def give_back(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pool = self._pool
        is_sound = error is None and self.membership in pool.members
        if is_sound and len(pool.idle) <= _CALLER_CONNECTIONS:
            self.on_loop = False
            pool.idle.append(self)
            if pool.closed:
                pool.close()
        else:
            pool.discard(self, error)
        if pool.someone_waits:
            pool.given_back.ring()


class Pool(Generic[C]):
    def __init__(self, address: str, make: Callable[[float], C]) -> None:
        """`make` takes a timeout for connecting, and gives a connection that is not open yet."""
        self.address = address
        # Idle or borrowed. Weak, since a signal's exception can keep one from being given back.
        self.members: set[weakref.ref[Any] | None] = set()
        self.idle: list[C] = []
        self.closed = False
        self.failed_at = -math.inf
        # Callers queue on the mutex, and the first of them waits for the alarm. It is reentrant
        # because a finalizer or a signal's handler may release a lock in the middle of a request.
        self._queue = Mutex(threading.RLock())
        self.given_back = ThreadAlarm()
        self.someone_waits = False
        self._timeouts = 0
        self._make = make

    def connect(self) -> C:
        """A connection outside the pool, which `with` closes."""
        return _opened(self._make(TIMEOUT))

    def borrow(self, timeout: float = TIMEOUT, urgent: bool = False) -> C:
        """An urgent request never queues. `timeout` is for connecting."""
        try:
            connection = self.idle.pop() if urgent or not self.someone_waits else None
        except IndexError:
            connection = None
        if connection is None:
            connection = self._add(timeout) if urgent else self._wait_for_turn(timeout)
        connection.urgent = urgent
        return connection if connection.is_open else _opened(connection)

    def borrow_idle(self) -> C | None:
        """Like `borrow`, but None where that would block."""
        if self.someone_waits or not (connection := self._pop_idle()):
            return None
        connection.urgent = False
        return connection

    def discard(self, connection: C, error: BaseException | None = None) -> None:
        is_member, was_open = connection.membership in self.members, connection.is_open
        if isinstance(error, Slow) and is_member and not connection.urgent:
            self._timeouts += 1
        self.members.discard(connection.membership)
        connection.close()
        if isinstance(error, Unreachable):
            self.failed_at = monotonic()
            # What broke it has probably broken the idle ones too. But they may still work
            # when no new connection can be made, as at `maxclients` or without DNS.
            if is_member and was_open:
                self._discard_idle()

    def close(self) -> None:
        """It still lends connections, for the last releases, but keeps none."""
        self.closed = True
        self._discard_idle()

    def _wait_for_turn(self, timeout: float) -> C:
        timeouts = self._timeouts
        with self._queue:
            self.someone_waits = True
            try:
                # A timeout ends every wait, or each caller in turn would sit out one of its own.
                while self._timeouts == timeouts:
                    if connection := self._pop_idle():
                        return connection
                    if len(self.members) < _CALLER_CONNECTIONS:
                        return self._add(timeout)
                    if not self.given_back.wait(_WRITE_OFF_AFTER):
                        # Requests end sooner. A stopped loop has these, or a traceback.
                        self.members &= {one.membership for one in list(self.idle)}
            finally:
                self.someone_waits = False
        raise Slow(f"Redis at {self.address} is not answering.")

    def _add(self, timeout: float) -> C:
        connection = self._make(timeout)
        self.members.add(membership := weakref.ref(connection, self.members.discard))
        connection.membership = membership
        return connection

    def _pop_idle(self) -> C | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _discard_idle(self) -> None:
        while connection := self._pop_idle():
            self.discard(connection)


def _opened(connection: C) -> C:
    try:
        connection.open()
    except BaseException as error:
        connection.__exit__(type(error), error, None)
        raise
    return connection
