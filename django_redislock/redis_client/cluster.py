"""Locks on Redis Cluster."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from redis.cluster import RedisCluster

from ..contract.messages import Shard, Unreachable
from ..exceptions import LockUnavailable
from ..utils.text import to_bytes
from .connection import Connection
from .discovery import DiscoveredServers, ask_in_turn
from .server import Server

# Part of the stored format: every process must put a name in the same bucket.
BUCKETS = 256

_NODES = (b"CLUSTER", b"NODES")  # some hosts have no CLUSTER MYID
# Columns of its reply.
_FLAGS = 2
_SLOTS = 8


class ClusterNode(Server):
    """It stands for one node id. Another node at the same address gets a new object."""

    id = b""  # known from the first connection

    def _channel_scope(self) -> bytes:
        """A cluster spreads messages to all nodes, but counts only local listeners."""
        if not self.id:
            self.connect().close()
        return self.id

    def recognize(self, connection: Connection) -> None:
        rows = map(bytes.split, connection.run(_NODES).splitlines())
        found = next(row[0] for row in rows if b"myself" in row[_FLAGS])
        self.id = self.id or found
        if found != self.id:
            self.close()
            raise Unreachable(f"Another Cluster node has taken the place of {self.address}.")


class ClusterPrimaries(DiscoveredServers):
    """A lock must share a slot with its registry, so names are dealt into tagged buckets."""

    search_every = 5.0
    locks_move = True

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
        server = super().server_at(address) or self._newcomers.get(address)
        if server is None or server.closed:
            server = self._newcomers[address] = self.server_for(self.shards[0]).sibling(address)
        return server

    def close(self) -> None:
        super().close()
        for server in list(self._newcomers.values()):
            server.close()

    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        if self._cluster is None:
            self._cluster = self._connect()
        else:
            self._cluster.nodes_manager.initialize()
        # Only our own connections notice when other code closes their descriptors.
        self._cluster.disconnect_connection_pools()
        nodes = dict(known)
        servers: dict[Shard, Server] = {}
        for shard in self.shards:
            node = self._cluster.get_node_from_key(shard.prefix)
            if node.name in self._newcomers:
                nodes[node.name] = self._newcomers.pop(node.name)
            elif node.name not in nodes:
                pool = self._cluster.get_redis_connection(node).connection_pool
                nodes[node.name] = ClusterNode(
                    pool.connection_class, pool.connection_kwargs, self._is_elected
                )
            servers[shard] = nodes[node.name]
        return servers

    def close_replaced_servers(self) -> None:
        """CLUSTER RESET HARD gives a node a new id, and breaks none of its connections."""
        nodes = self._nodes()
        if primaries := next(_working_primaries(nodes), None):
            for node in nodes:
                if node.id and node.id not in primaries:
                    with contextlib.suppress(LockUnavailable):
                        node.connect().close()

    def _is_elected(self, node: ClusterNode) -> bool:
        """Whether most primaries see this node at work. A failover needs a majority too."""
        others = self._nodes() - {node}
        needed = (len(others) + 1) // 2  # beside its own vote
        views = _working_primaries(others)
        while needed and (primaries := next(views, None)) is not None:
            needed -= node.id in primaries
        return not needed

    def _nodes(self) -> set[ClusterNode]:
        return cast("set[ClusterNode]", set(self.servers.values()))


def _working_primaries(nodes: Iterable[ClusterNode]) -> Iterator[set[bytes]]:
    """As each node that answers sees them: the ids that have slots and aren't thought to fail."""
    for _, answer in ask_in_turn(nodes, _NODES):
        if isinstance(answer, list) and answer[0]:
            rows = map(bytes.split, answer[0].splitlines())
            yield {row[0] for row in rows if row[_SLOTS:] and b"fail" not in _flags(row)}


def _flags(row: list[bytes]) -> list[bytes]:
    """`fail?` is one node's suspicion, which counts here as much as a majority's `fail`."""
    return row[_FLAGS].replace(b"?", b"").split(b",")
