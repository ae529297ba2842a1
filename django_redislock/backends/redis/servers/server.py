"""One Redis server, and our own pool of connections to it, made like those of the cache.

The cache's pool won't do: application code can exhaust it, `CLOSE_CONNECTION` disconnects it,
and it may have no timeout. A redis-py pool of our own would add a sixth to a lock's time, for
checks that a second try makes needless.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ....exceptions import LockUnavailable
from ....utils.clock import monotonic
from ....utils.text import to_bytes
from ....utils.threads import Mutex, ThreadAlarm, exchange_soon
from ...messages import TIMEOUT, Slow, Unreachable
from .connection import Connection
from .errors import Demoted
from .wire import REPLICATION, parse_info

T = TypeVar("T")

_CALLER_CONNECTIONS = 8  # the pool keeps one more, for urgent requests
_WRITE_OFF_AFTER = 1.5 * TIMEOUT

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


class Server:
    def __init__(
        self,
        connection_class: type,
        options: Mapping[str, Any],
        is_elected: Callable[[Any], bool] = lambda server: True,
    ) -> None:
        """`is_elected` asks those who choose the primary, where there are any, about a server."""
        self._connection_class = connection_class
        self._options = {
            **{name: v for name, v in options.items() if not name.startswith(_POOL_OPTIONS)},
            **_OUR_OPTIONS,
            **bounded_timeouts(options),
        }
        self._is_elected = is_elected
        self.timeout: float = self._options["socket_timeout"]
        self.address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self.closed = False
        self.failed_at = -math.inf
        self._pool: set[ServerConnection] = set()  # idle or borrowed
        self._idle: list[ServerConnection] = []
        # Callers queue on this mutex, and the first of them waits for the alarm. It is reentrant
        # because a finalizer or a signal's handler may release a lock in the middle of a request.
        self._queue = Mutex(threading.RLock())
        self._given_back = ThreadAlarm()
        self._someone_waits = False
        self._timeouts = 0

    def sibling(self, address: str) -> Server:
        """Another server of the same kind, reached with the same options."""
        host, _, port = address.rpartition(":")
        options = {**self._options, "host": host, "port": int(port)}
        return type(self)(self._connection_class, options, self._is_elected)

    def channels(self, key_prefix: str) -> bytes:
        """What the names of an alias's channels start with."""
        return b"%b%b:" % (to_bytes(key_prefix), self._channel_scope())

    def _channel_scope(self) -> bytes:
        """What sets this server's channels apart: pub/sub ignores database numbers."""
        return b"%d" % int(self._options.get("db") or 0)

    def command(self, *parts: bytes | str | int) -> Any:
        """Send a command that can safely be sent twice."""
        command = tuple(part if type(part) is bytes else str(part).encode() for part in parts)

        def send() -> Any:
            with self.borrow() as connection:
                return connection.run(command)

        return try_twice(send)

    def connect(self) -> ServerConnection:
        """A connection outside the pool, which `with` closes."""
        return self._open(self._new_connection(TIMEOUT))

    def borrow(self, timeout: float = TIMEOUT, urgent: bool = False) -> ServerConnection:
        """A connection of the pool, which `with` gives back. An urgent request never queues."""
        if connection := self.borrow_idle(urgent):
            return connection
        connection = self._add_to_pool(timeout) if urgent else self._wait_for_turn(timeout)
        connection.urgent = urgent
        return connection if connection.is_open else self._open(connection)

    def borrow_idle(self, urgent: bool = False) -> ServerConnection | None:
        """Like `borrow`, but None where that would block."""
        if self._someone_waits and not urgent:
            return None
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        connection.urgent = urgent
        return connection

    def _wait_for_turn(self, timeout: float) -> ServerConnection:
        timeouts = self._timeouts
        with self._queue:
            self._someone_waits = True
            try:
                # A timeout ends every wait, or each caller in turn would sit out one of its own.
                while self._timeouts == timeouts:
                    if connection := self.borrow_idle(urgent=True):
                        return connection
                    if len(self._pool) < _CALLER_CONNECTIONS:
                        return self._add_to_pool(timeout)
                    if not self._given_back.wait(_WRITE_OFF_AFTER):
                        # Requests end sooner. These were lost to a signal, or to a stopped loop.
                        self._pool = set(self._idle)
            finally:
                self._someone_waits = False
        raise Slow(f"Redis at {self.address} is not answering.")

    def _add_to_pool(self, timeout: float) -> ServerConnection:
        self._pool.add(connection := self._new_connection(timeout))
        return connection

    def _new_connection(self, timeout: float) -> ServerConnection:
        connect_within = min(self._options["socket_connect_timeout"], timeout)
        options = self._options | {"socket_connect_timeout": connect_within}
        return ServerConnection(self._connection_class(**options), self)

    def _open(self, connection: ServerConnection) -> ServerConnection:
        try:
            connection.open()
            self._recognize(connection)
        except BaseException as error:
            self.give_back(connection, error)
            raise
        return connection

    def _recognize(self, connection: Connection) -> None:
        """Raise if a new connection has reached a server that this object can't stand for."""

    def give_back(self, connection: ServerConnection, error: BaseException | None) -> None:
        """After any error the connection is closed, since a reply may still be on its way."""
        if error is None and connection in self._pool and len(self._idle) <= _CALLER_CONNECTIONS:
            connection.on_loop = False
            self._idle.append(connection)
        else:
            if isinstance(error, Slow) and connection in self._pool and not connection.urgent:
                self._timeouts += 1
            self._drop(connection)
            if isinstance(error, Unreachable):  # the cause has probably broken the idle ones too
                self.failed_at = monotonic()
                self._drop_idle_connections()
        if self.closed:
            self._drop_idle_connections()
        if self._someone_waits:
            self._given_back.ring()

    def look_up(self) -> dict[str, str] | None:
        """What a new connection is told of replication, if this is still the elected primary."""
        try:
            if self._is_elected(self):
                with self.connect() as connection:
                    return parse_info(connection.run(REPLICATION))
        except LockUnavailable:
            pass
        return None

    def close(self) -> None:
        self.closed = True
        self._drop_idle_connections()

    def _drop_idle_connections(self) -> None:
        while connection := self.borrow_idle(urgent=True):
            self._drop(connection)

    def _drop(self, connection: ServerConnection) -> None:
        self._pool.discard(connection)
        connection.close()


class ServerConnection(Connection):
    """A connection that knows its server, which makes it a whole `Wire`."""

    def __init__(self, raw: Any, server: Server) -> None:
        super().__init__(raw, server.address)
        self.urgent = False
        self._server = server

    def give_back(self) -> None:
        self._server.give_back(self, None)

    def __enter__(self) -> ServerConnection:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._server.give_back(self, error)

    async def look_up(self) -> bool:
        found = await _in_thread(self._server.look_up) if self.on_loop else self._server.look_up()
        [reply] = await self.call([REPLICATION], TIMEOUT)
        if not found or isinstance(reply, LockUnavailable):
            return False
        # A promoted replica takes a new replication id. Unlike run_id, Dragonfly has one too.
        same = found.get("master_replid") == parse_info(reply).get("master_replid")
        if not same or found.get("role") == "slave":
            raise Demoted(f"The primary at {self.address} is no longer the one that we talk to.")
        return True


def _in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Not the loop's own executor, which application code can fill."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    exchange_soon(run)
    return asyncio.wrap_future(future)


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
