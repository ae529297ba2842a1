"""Our own connections to one Redis server, made like those of the cache's pool.

The pool itself won't do: application code can exhaust it, `CLOSE_CONNECTION`
disconnects it, and it may have no timeout. A redis-py pool of our own would add a sixth to a
lock's time, for checks that a second try makes needless.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import redis

from ....utils.clock import monotonic
from ....utils.text import to_bytes
from ....utils.threads import Mutex
from ...messages import TIMEOUT, Unreachable
from .connection import Connection

T = TypeVar("T")

_CALLER_CONNECTIONS = 8
_FAIL_FAST_FOR = 0.5

_OUR_OPTIONS: dict[str, Any] = {
    "decode_responses": False,
    "health_check_interval": 0,
    # Only the protocol knows which requests can be sent twice, and what that means.
    "retry": None,
    "retry_on_error": [],
    "retry_on_timeout": False,
}
# Options that would tie a connection to the cache's pool, or let it relax our timeouts.
_POOL_OPTIONS = ("maint", "orig_", "oss_cluster")


class Turn(Mutex):
    """A mutex and no semaphore, because `with` on it is safe from a signal's exception."""

    __slots__ = ("thread",)

    def __init__(self) -> None:
        super().__init__(threading.Lock())
        self.thread = 0  # whose request it is for, until that has succeeded

    def __enter__(self) -> None:
        thread = threading.get_ident()
        for _ in self._acquisitions:
            self.thread = thread
            return


class Server:
    def __init__(self, connection_class: type, options: Mapping[str, Any]) -> None:
        self._connection_class = connection_class
        self._options = {
            **{name: v for name, v in options.items() if not name.startswith(_POOL_OPTIONS)},
            **_OUR_OPTIONS,
            **bounded_timeouts(options),
        }
        self.timeout: float = self._options["socket_timeout"]
        self.address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self._idle: list[Connection] = []
        self._turns = [Turn() for _ in range(_CALLER_CONNECTIONS)]
        self._in_turn = itertools.cycle(self._turns)
        self._timeouts = 0  # in a row
        self._hanging_until = 0.0
        self.closed = False

    def channels(self, key_prefix: str) -> bytes:
        """What the names of an alias's channels start with."""
        return b"%b%b:" % (to_bytes(key_prefix), self._channel_scope())

    def _channel_scope(self) -> bytes:
        """What sets this server's channels apart: pub/sub ignores database numbers."""
        return b"%d" % int(self._options.get("db") or 0)

    def connect(self, timeout: float = TIMEOUT) -> Connection:
        """A connection that is the caller's to close."""
        connect_within = min(self._options["socket_connect_timeout"], timeout)
        options = self._options | {"socket_connect_timeout": connect_within}
        return Connection(self._connection_class(**options), self.address)

    def use(
        self, talk: Callable[[Connection], T], timeout: float = TIMEOUT, urgent: bool = False
    ) -> T:
        """Run `talk` on a connection. An urgent one never queues behind the others."""
        with (turn := self.turn(urgent)):
            connection = self.take(timeout, urgent)
            try:
                result = talk(connection)
            except BaseException as error:
                self.discard(connection, error, urgent)
                raise
            self.give_back(connection)
            turn.thread = 0
            return result

    def turn(self, urgent: bool) -> Turn:
        """A thread holds this while it has a connection, which limits their number."""
        if urgent:
            return Turn()
        for turn in self._turns:
            if not turn.lock.locked():
                return turn
        if threading.get_ident() in [turn.thread for turn in self._turns]:
            return Turn()  # a finalizer or a signal's handler has interrupted its own thread's
        return next(self._in_turn)

    def take(self, timeout: float, urgent: bool) -> Connection:
        if self._timeouts > 1 and not urgent and monotonic() < self._hanging_until:
            # Else each caller in line would wait out a timeout of its own.
            raise Unreachable(f"Redis at {self.address} is not answering.")
        try:
            return self.borrow() or self.connect(timeout)
        except Unreachable as error:
            self.discard(None, error, urgent)
            raise

    def borrow(self) -> Connection | None:
        """An idle connection, to be given back only once its replies are accounted for."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, connection: Connection) -> None:
        connection.on_loop, self._timeouts = False, 0
        self._idle.append(connection)
        if self.closed:
            self._drop_idle_connections()

    def discard(
        self, connection: Connection | None, error: BaseException, urgent: bool = False
    ) -> None:
        if connection:
            connection.close()
        if isinstance(error.__cause__, redis.TimeoutError | TimeoutError) and not urgent:
            self._timeouts += 1
            self._hanging_until = monotonic() + _FAIL_FAST_FOR
        if isinstance(error, Unreachable):  # what broke it has probably broken the idle ones too
            self._drop_idle_connections()

    def command(self, *parts: bytes | str | int) -> Any:
        """Send a command that can safely be sent twice."""
        return try_twice(lambda: self.use(lambda connection: connection.command(*parts)))

    def close(self) -> None:
        self.closed = True
        self._drop_idle_connections()

    def _drop_idle_connections(self) -> None:
        while connection := self.borrow():
            connection.close()


def try_twice(request: Callable[[], T]) -> T:
    """The first try may meet a connection that the server closed for being idle."""
    try:
        return request()
    except Unreachable:
        return request()


def bounded_timeouts(options: Mapping[str, Any], limit: float = TIMEOUT) -> dict[str, float]:
    return {
        name: min(options.get(name) or limit, limit)
        for name in ("socket_timeout", "socket_connect_timeout")
    }
