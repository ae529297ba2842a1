"""Which server keeps which lock."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from ...text import printable, to_bytes
from .server import TIMEOUT, Redirected, Server, Unreachable, bounded_timeouts

T = TypeVar("T")

_REFRESH_PAUSE = 0.05


class Shard(NamedTuple):
    """Locks that share a registry, and so can share a script call."""

    prefix: bytes  # of its locks' keys. No name is empty, so this key is free for the registry.
    location: str = ""

    def key(self, name: str) -> bytes:
        return self.prefix + to_bytes(name)


class Topology(ABC):
    def __init__(self, prefix: str, shards: list[Shard]) -> None:
        self.common_prefix = to_bytes(prefix)
        self.shards = shards

    def shard_for(self, name: str) -> Shard:
        return self.shards[0]

    def name_in(self, key: bytes) -> bytes:
        return key.removeprefix(self.common_prefix)

    @abstractmethod
    def server_for(self, shard: Shard) -> Server: ...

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
        return [shard]

    def refresh(self) -> None:  # noqa: B027
        """Look for the servers again, after a failure."""

    def watch(self) -> None:  # noqa: B027
        """Called every second, to notice changes that cause no failure."""

    @abstractmethod
    def close(self) -> None: ...

    def route(self, shard: Shard, request: Callable[[Server], T]) -> T:
        """Make a request of the shard's server, following the shard if it moves."""
        give_up_at = None
        while True:
            try:
                return request(self.server_for(shard))
            except Unreachable as error:
                give_up_at = give_up_at or monotonic() + TIMEOUT
                self.refresh()
                if not isinstance(error, Redirected) or monotonic() > give_up_at:
                    raise
                time.sleep(0.01)


class FixedServers(Topology):
    """One primary, or several with a rule that picks one for each key."""

    def __init__(
        self, prefix: str, pools: dict[str, Any], locate: Callable[[str], str] | None = None
    ) -> None:
        super().__init__(prefix, [Shard(to_bytes(prefix), location) for location in pools])
        self._prefix = prefix
        self._locate = locate
        self._servers = {
            location: Server(pool.connection_class, pool.connection_kwargs)
            for location, pool in pools.items()
        }

    def shard_for(self, name: str) -> Shard:
        if self._locate is None:
            return self.shards[0]
        return Shard(self.shards[0].prefix, self._locate(printable(self._prefix + name)))

    def server_for(self, shard: Shard) -> Server:
        return self._servers[shard.location]

    def shard_at(self, server: Server, registry: bytes) -> Shard | None:
        return next((shard for shard in self.shards if self.server_for(shard) is server), None)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()


class DiscoveredServers(Topology):
    """Primaries that change over time."""

    def __init__(self, prefix: str, shards: list[Shard]) -> None:
        super().__init__(prefix, shards)
        self._servers: dict[Shard, Server] = {}
        self._discovering = threading.Lock()
        self._discovered_at = 0.0
        self._failure = ""

    @abstractmethod
    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        """Find each shard's primary, reusing the servers known by their address."""

    def server_for(self, shard: Shard) -> Server:
        if not self._servers:
            with self._discovering:
                self._update()
        try:
            return self._servers[shard]
        except KeyError:
            raise Unreachable(f"No Redis primary was found: {self._failure}") from None

    def neighbours(self, shard: Shard) -> list[Shard]:
        servers = self._servers
        return [other for other in self.shards if servers.get(other) is servers.get(shard)]

    def refresh(self) -> None:
        if not self._discovering.locked():
            with self._discovering:
                self._update()

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def _update(self) -> None:
        if monotonic() < self._discovered_at + _REFRESH_PAUSE:
            return
        known = {server.address: server for server in self._servers.values()}
        try:
            self._servers = self.discover(known)
        except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
            self._failure = printable(str(error))
        self._discovered_at = monotonic()
        for server in set(known.values()) - set(self._servers.values()):
            server.close()


class SentinelPrimary(DiscoveredServers):
    def __init__(self, prefix: str, pool: SentinelConnectionPool) -> None:
        super().__init__(prefix, [Shard(to_bytes(prefix))])
        self._service = pool.service_name
        secure = issubclass(pool.connection_class, redis.SSLConnection)
        self._connection_class = redis.SSLConnection if secure else redis.Connection
        self._options = {k: v for k, v in pool.connection_kwargs.items() if k != "connection_pool"}
        # A client of our own, because the cache's may wait for a hung sentinel for ever.
        theirs = pool.sentinel_manager
        sentinels = [client.connection_pool.connection_kwargs for client in theirs.sentinels]
        self._sentinel = Sentinel(
            [(options["host"], options["port"]) for options in sentinels],
            min_other_sentinels=theirs.min_other_sentinels,
            sentinel_kwargs={
                **theirs.sentinel_kwargs,
                **bounded_timeouts(theirs.sentinel_kwargs, TIMEOUT / 2),
                "retry": Retry(NoBackoff(), 0),
            },
        )

    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        host, port = self._sentinel.discover_master(self._service)
        server = known.get(f"{host}:{port}") or Server(
            self._connection_class, {**self._options, "host": host, "port": port}
        )
        return {self.shards[0]: server}

    def watch(self) -> None:
        # A replaced primary goes on accepting writes until the sentinels reach it.
        self.refresh()
