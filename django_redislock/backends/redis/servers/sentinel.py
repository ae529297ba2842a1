"""Locks on the primary that Sentinel names."""

from __future__ import annotations

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from ....utils.text import to_bytes
from ...messages import TIMEOUT, Shard
from .discovery import DiscoveredServers
from .server import Server, bounded_timeouts


class SentinelPrimary(DiscoveredServers):
    # A replaced primary goes on accepting writes until the sentinels reach it.
    look_every = 1.0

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
