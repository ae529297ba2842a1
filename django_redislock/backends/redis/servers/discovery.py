"""Primaries that change over time."""

from __future__ import annotations

import queue
import threading
import time
from abc import abstractmethod

from ....utils.text import printable
from ....utils.threads import Daemon, ThreadAlarm
from ...messages import TIMEOUT, Shard, Unreachable
from .server import Server
from .topology import Topology

_SHORTEST_PAUSE = 0.05


class DiscoveredServers(Topology):
    """A thread of its own looks for them, so that a hung node delays no renewal or message."""

    look_every: float

    def __init__(self, prefix: str, shards: list[Shard]) -> None:
        super().__init__(prefix, shards)
        self._servers: dict[Shard, Server] = {}
        self._scout = Daemon("discovery", self._run)
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._alarm = ThreadAlarm()
        self._failure = "the search has not ended"
        self._closed = False

    @abstractmethod
    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        """Find each shard's primary, reusing the servers known by their address."""

    def server_for(self, shard: Shard) -> Server:
        if not self._servers:
            self.refresh()
        try:
            return self._servers[shard]
        except KeyError:
            raise Unreachable(f"No Redis primary was found: {self._failure}") from None

    def known_server(self, shard: Shard) -> Server | None:
        return self._servers.get(shard)

    def server_at(self, address: str) -> Server | None:
        return next((one for one in self._servers.values() if one.address == address), None)

    def neighbours(self, shard: Shard) -> list[Shard]:
        servers = self._servers
        return [other for other in self.shards if servers.get(other) is servers.get(shard)]

    def refresh(self, wait: bool = True) -> None:
        self._requests.put(done := threading.Event())
        self._alarm.ring()
        self._scout.start()
        if wait:
            done.wait(TIMEOUT)

    def close(self) -> None:
        self._closed = True
        for server in self._servers.values():
            server.close()

    def _run(self) -> None:
        while not self._closed:
            self._alarm.wait(self.look_every)
            requests = [self._requests.get() for _ in range(self._requests.qsize())]
            if not self._closed:
                self._update(requests)
            time.sleep(_SHORTEST_PAUSE)

    def _update(self, requests: list[threading.Event]) -> None:
        known = {server.address: server for server in self._servers.values()}
        try:
            self._servers = self.discover(known)
        except Exception as error:  # whatever it is, callers get it as their reason
            self._failure = printable(str(error))
        for server in set(known.values()) - set(self._servers.values()):
            server.close()
        for done in requests:
            done.set()
        self.on_discovery()
