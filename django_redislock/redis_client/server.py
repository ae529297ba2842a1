"""One Redis server, reached with the options of the cache's connections."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..contract.messages import TIMEOUT
from ..contract.tries import try_twice
from ..exceptions import LockUnavailable
from ..utils.coroutines import in_thread
from ..utils.text import to_bytes
from ..utils.threads import exchange_soon
from .connection import Connection
from .errors import Demoted
from .pool import Pool, PooledConnection
from .wire import REPLICATION, parse_info

_OUR_OPTIONS: dict[str, Any] = {
    "decode_responses": False,
    "health_check_interval": 0,
    "protocol": 2,  # we need nothing of RESP3, and asking for it takes a round trip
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
        self.pool: Pool[ServerConnection] = Pool(self.address, self._new_connection)
        self.connect = self.pool.connect
        self.borrow = self.pool.borrow
        self.close = self.pool.close

    @property
    def closed(self) -> bool:
        return self.pool.closed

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

    def recognize(self, connection: Connection) -> None:
        """Raise if a new connection has reached a server that this object can't stand for."""

    def look_up(self) -> dict[str, str] | None:
        """What a new connection is told of replication, if this is still the elected primary."""
        try:
            if self._is_elected(self):
                with self.connect() as connection:
                    return parse_info(connection.run(REPLICATION))
        except LockUnavailable:
            pass
        return None

    def _new_connection(self, timeout: float) -> ServerConnection:
        connect_within = min(self._options["socket_connect_timeout"], timeout)
        options = self._options | {"socket_connect_timeout": connect_within}
        return ServerConnection(self._connection_class(**options), self)


class ServerConnection(PooledConnection):
    """A connection that knows its server, and so can serve as a `Wire`."""

    def __init__(self, raw: Any, server: Server) -> None:
        super().__init__(raw, server.pool)
        self._server = server

    def open(self) -> None:
        super().open()
        self._server.recognize(self)

    async def look_up(self) -> bool:
        # Not in the loop's own executor, which application code can fill.
        look_up = self._server.look_up
        found = await in_thread(exchange_soon, look_up) if self.on_loop else look_up()
        [reply] = await self.call([REPLICATION], TIMEOUT)
        if not found or isinstance(reply, LockUnavailable):
            return False
        # A promoted replica takes a new replication id. Unlike run_id, Dragonfly has one too.
        same = found.get("master_replid") == parse_info(reply).get("master_replid")
        if not same or found.get("role") == "slave":
            raise Demoted(f"The primary at {self.address} is no longer the one that we talk to.")
        return True


def bounded_timeouts(options: Mapping[str, Any], limit: float = TIMEOUT) -> dict[str, float]:
    return {
        name: min(options.get(name) or limit, limit)
        for name in ("socket_timeout", "socket_connect_timeout")
    }
