"""Locks on Redis Cluster."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, cast

from redis.cluster import RedisCluster

from ....utils.text import to_bytes
from ...messages import Shard
from .discovery import DiscoveredServers
from .server import Server

# Part of the stored format: every process must put a name in the same bucket.
BUCKETS = 256


class ClusterNode(Server):
    _node_id = b""

    def sibling(self, address: str) -> ClusterNode:
        host, _, port = address.rpartition(":")
        return ClusterNode(
            self._connection_class, {**self._options, "host": host, "port": int(port)}
        )

    def _channel_scope(self) -> bytes:
        """A cluster spreads messages to all nodes, but counts only local listeners."""
        if not self._node_id:  # some hosts have no CLUSTER MYID
            nodes = [line.split() for line in self.command("CLUSTER", "NODES").splitlines()]
            self._node_id = next(words[0] for words in nodes if b"myself" in words[2])
        return self._node_id


class ClusterPrimaries(DiscoveredServers):
    """A lock must share a slot with its registry, so names are dealt into tagged buckets."""

    look_every = 5.0

    def __init__(self, prefix: str, connect: Callable[[], RedisCluster]) -> None:
        # The first pair of braces decides the slot, so ours must come first.
        opening = prefix.replace("%", "%25").replace("{", "%7B") + "{"
        super().__init__(opening, [Shard(to_bytes(f"{opening}{n}}}")) for n in range(BUCKETS)])
        self._connect = connect
        self._cluster: Any = None
        self._newcomers: dict[str, Server] = {}  # nodes that are being given their first slot

    def shard_for(self, name: str) -> Shard:
        return self.shards[zlib.crc32(to_bytes(name)) % BUCKETS]

    def name_in(self, key: bytes) -> bytes:
        return super().name_in(key).partition(b"}")[2]

    def server_at(self, address: str) -> Server | None:
        if server := super().server_at(address) or self._newcomers.get(address):
            return server
        like = cast(ClusterNode, self.server_for(self.shards[0]))
        return self._newcomers.setdefault(address, like.sibling(address))

    def close(self) -> None:
        super().close()
        for server in list(self._newcomers.values()):
            server.close()

    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        if self._cluster is None:
            self._cluster = self._connect()
        else:
            self._cluster.nodes_manager.initialize()
        nodes, servers = dict(known), {}
        for shard in self.shards:
            node = self._cluster.get_node_from_key(shard.prefix)
            if node.name in self._newcomers:
                nodes[node.name] = self._newcomers.pop(node.name)
            elif node.name not in nodes:
                pool = self._cluster.get_redis_connection(node).connection_pool
                nodes[node.name] = ClusterNode(pool.connection_class, pool.connection_kwargs)
            servers[shard] = nodes[node.name]
        return servers
