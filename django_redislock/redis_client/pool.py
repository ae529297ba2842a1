"""Our own pool of connections to one server.

The cache's pool won't do: application code can exhaust it, `CLOSE_CONNECTION` disconnects it,
and it may have no timeout. A redis-py pool of our own would add a sixth to a lock's time, for
checks that a second try makes needless.

Taking a spare connection is one atomic step, with no mutex that a signal's exception could leave
locked. Only when there is none do callers queue.

A new connection may be impossible, as at `maxclients` or without descriptors, and holders must
renew all the same. So only a failure closes a connection, and not its borrower's cancellation.
And an *urgent* request that can't open one goes ahead of all callers for those that there are.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..contract.messages import TIMEOUT, Down, Slow, Unreachable
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic
from ..utils.threads import Mutex, ThreadAlarm
from .connection import Connection

C = TypeVar("C", bound="PooledConnection")

_CALLER_CONNECTIONS = 8  # one more is kept, for urgent requests
_WRITE_OFF_AFTER = 1.5 * TIMEOUT


class PooledConnection(Connection):
    """`with` gives it back. After a failure it is closed, since it may be broken."""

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
        is_sound = error is None or self._was_only_interrupted(error)
        is_wanted = self.membership in pool.members and len(pool.spare) <= _CALLER_CONNECTIONS
        if is_sound and is_wanted:
            self.on_loop = False
            if error is None:
                pool.spare.append(self)
            else:  # it is the last to be lent again, since its replies may be slow to come
                pool.spare.insert(0, self)
            if pool.closed:
                pool.close()
        else:
            pool.discard(self, error)
        if pool.someone_waits or pool.is_reserved:
            pool.wake_next()

    def _was_only_interrupted(self, error: BaseException) -> bool:
        return not isinstance(error, LockUnavailable) and self.survives_interruption


class Pool(Generic[C]):
    def __init__(self, address: str, make: Callable[[float], C]) -> None:
        """`make` takes a timeout for connecting, and gives a connection that is not open yet."""
        self.address = address
        # Spare or borrowed. Weak, since a signal's exception can keep one from being given back.
        self.members: set[weakref.ref[Any] | None] = set()
        self.spare: list[C] = []
        self.closed = False
        self.failed_at = -math.inf
        # Callers queue on the mutex, and the first of them waits for the alarm. It is reentrant
        # because a finalizer or a signal's handler may release a lock in the middle of a request.
        self._queue = Mutex(threading.RLock())
        self._given_back = ThreadAlarm()
        self.someone_waits = False
        self.is_reserved = False  # the next one that is given back is for an urgent request
        self._given_back_while_reserved = ThreadAlarm()
        self._timeouts = 0
        self._make = make

    def connect(self) -> C:
        """A connection outside the pool, which `with` closes."""
        return _opened(self._make(TIMEOUT))

    def borrow(self, timeout: float = TIMEOUT, urgent: bool = False) -> C:
        """An urgent request never queues behind callers. `timeout` is for connecting."""
        try:
            if urgent or not (self.someone_waits or self.is_reserved):
                connection = self.spare.pop()
                connection.urgent = urgent
                return connection
        except IndexError:
            pass
        connection = self._get_one_urgently(timeout) if urgent else self._wait_for_turn(timeout)
        connection.urgent = urgent
        return connection if connection.is_open else _opened(connection)

    def borrow_spare(self) -> C | None:
        """Like `borrow`, but None where that would block."""
        if self.someone_waits or self.is_reserved:
            return None
        if connection := self._pop_spare():
            connection.urgent = False
        return connection

    def wake_next(self) -> None:
        alarm = self._given_back_while_reserved if self.is_reserved else self._given_back
        alarm.ring()

    def discard(self, connection: C, error: BaseException | None = None) -> None:
        is_member = connection.membership in self.members
        was_open = connection.is_open
        if isinstance(error, Slow) and is_member and not connection.urgent:
            self._timeouts += 1
        self.members.discard(connection.membership)
        connection.close()
        if isinstance(error, Unreachable):
            self.failed_at = monotonic()
            # What broke it has probably broken the spare ones too. But they may still work
            # when no new connection can be made, as at `maxclients` or without DNS.
            if is_member and was_open:
                self._discard_spare()

    def close(self) -> None:
        """It still lends connections, for the last releases, but keeps none."""
        self.closed = True
        self._discard_spare()

    def _get_one_urgently(self, timeout: float) -> C:
        connection = self._add(timeout)
        connection.urgent = True
        try:
            return _opened(connection)
        except (Down, Slow):  # the others are no better off
            raise
        except Unreachable:
            if given_back := self._wait_for_one_in_use(timeout):
                return given_back
            raise

    def _wait_for_one_in_use(self, timeout: float) -> C | None:
        give_up_at = monotonic() + timeout
        self.is_reserved = True
        try:
            while self._has_an_open_member():
                if connection := self._pop_spare():
                    return connection
                if not self._given_back_while_reserved.wait(give_up_at - monotonic()):
                    break
            return None
        finally:
            self.is_reserved = False
            self._given_back.ring()

    def _has_an_open_member(self) -> bool:
        members = [membership() for membership in list(self.members) if membership]
        return any(member and member.is_open for member in members)

    def _wait_for_turn(self, timeout: float) -> C:
        timeouts = self._timeouts
        with self._queue:
            self.someone_waits = True
            try:
                # A timeout ends every wait, or each caller in turn would sit out one of its own.
                while self._timeouts == timeouts:
                    if not self.is_reserved:
                        if connection := self._pop_spare():
                            return connection
                        if len(self.members) < _CALLER_CONNECTIONS:
                            return self._add(timeout)
                    if not self._given_back.wait(_WRITE_OFF_AFTER):
                        # Requests end sooner. A stopped loop has these, or a traceback.
                        self.members &= {one.membership for one in list(self.spare)}
            finally:
                self.someone_waits = False
        raise Slow(f"Redis at {self.address} is not answering.")

    def _add(self, timeout: float) -> C:
        connection = self._make(timeout)
        connection.membership = weakref.ref(connection, self.members.discard)
        self.members.add(connection.membership)
        return connection

    def _pop_spare(self) -> C | None:
        try:
            return self.spare.pop()
        except IndexError:
            return None

    def _discard_spare(self) -> None:
        while connection := self._pop_spare():
            self.discard(connection)


def _opened(connection: C) -> C:
    try:
        connection.open()
    except BaseException as error:
        if not isinstance(error, LockUnavailable):
            connection.close()  # half opened, it must not be kept
        connection.__exit__(type(error), error, None)
        raise
    return connection
