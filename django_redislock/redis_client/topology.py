"""Which server keeps which lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..contract.messages import TIMEOUT, Moving, Shard, Unreachable
from ..utils.clock import monotonic
from ..utils.text import printable, to_bytes
from .server import Server

T = TypeVar("T")


class Topology:
    locks_move = False  # whether a lock that is held can go from one primary to another

    def __init__(self, prefix: str, shards: list[Shard]) -> None:
        self.common_prefix = to_bytes(prefix)
        self.shards = shards
        self.servers: dict[Shard, Server] = {}  # as far as they are known
        self.on_discovery: Callable[[], None] = lambda: None

    def shard_for(self, name: str) -> Shard:
        return self.shards[0]

    def name_in(self, key: bytes) -> bytes:
        return key.removeprefix(self.common_prefix)

    def server_for(self, shard: Shard) -> Server:
        """It may have to be searched for."""
        return self.servers[shard]

    def server_at(self, address: str) -> Server | None:
        """The server that another has referred us to."""
        return next((one for one in self.servers.values() if one.address == address), None)

    def by_server(self) -> dict[Server, list[Shard]]:
        servers: dict[Server, list[Shard]] = {}
        for shard in self.shards:
            servers.setdefault(self.server_for(shard), []).append(shard)
        return servers

    def shard_at(self, server: Server, registry: bytes) -> Shard | None:
        """The shard that a message from this server is about."""
        return next((shard for shard in self.shards if shard.prefix == registry), None)

    def neighbours(self, shard: Shard) -> list[Shard]:
        """The shards on the same server as this one, itself included."""
        servers = self.servers
        return [other for other in self.shards if servers.get(other) is servers.get(shard)]

    def refresh(self, wait: bool = True) -> None:
        """Search for the servers again, as after a failure."""

    def close(self) -> None:
        for server in self.servers.values():
            server.close()

    def route(self, shard: Shard, request: Callable[[Server], T]) -> T:
        """Make a request of the shard's server, and follow a shard that moves."""
        give_up_at = None
        while True:
            try:
                return request(self.server_for(shard))
            except Unreachable as error:
                give_up_at = give_up_at or monotonic() + TIMEOUT
                self.refresh()
                if not isinstance(error, Moving) or monotonic() > give_up_at:
                    raise


class FixedServers(Topology):
    """One primary, or several with a rule that picks one for each key."""

    def __init__(
        self, prefix: str, pools: dict[str, Any], locate: Callable[[str], str] | None = None
    ) -> None:
        self._shards = {location: Shard(to_bytes(prefix)) for location in pools}
        super().__init__(prefix, list(self._shards.values()))
        self._prefix = prefix
        self._locate = locate
        self.servers = {
            self._shards[location]: Server(pool.connection_class, pool.connection_kwargs)
            for location, pool in pools.items()
        }

    def shard_for(self, name: str) -> Shard:
        if self._locate is None:
            return self.shards[0]
        return self._shards[self._locate(printable(self._prefix + name))]

    def shard_at(self, server: Server, registry: bytes) -> Shard | None:
        return next((shard for shard in self.shards if self.servers[shard] is server), None)
