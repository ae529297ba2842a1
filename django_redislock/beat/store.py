"""Beat's state in Redis: where it is, how its scripts get there, and how changes are heard."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..backends import get_backend
from ..backends.base import BaseBackend
from ..contract.messages import TIMEOUT
from ..contract.tries import try_twice
from ..exceptions import LockMisconfigured, LockUnavailable
from ..redis_client.errors import Refused
from ..redis_client.replicas import Replicas
from ..redis_client.script import Script
from ..redis_client.server import Server
from ..redis_client.subscriber import Subscriber
from ..redis_client.topology import Topology
from ..utils.clock import monotonic
from ..utils.coroutines import run_blocking
from ..utils.text import to_bytes

logger = logging.getLogger("django_redislock")

T = TypeVar("T")

_RETRY_PAUSE_WHEN_REFUSED = 300.0

POLL = Script("beat/state", "beat/poll")
LIST = Script("beat/state", "beat/list")
CLAIM = Script("beat/state", "beat/claim")
EXCHANGE = Script("beat/state", "beat/exchange")


def redis_servers_of(backend: BaseBackend) -> Topology:
    topology = getattr(backend, "topology", None)
    if isinstance(topology, Topology):
        return topology
    config = backend.config
    raise LockMisconfigured(
        f"Beat keeps its state in Redis, and REDISLOCK[{config.alias!r}] keeps its locks "
        f"elsewhere, with the BACKEND {config.backend!r}. Add an alias with the default "
        "backend, and name it in CELERY_REDISLOCK_USING."
    )


class Store:
    def __init__(self, using: str) -> None:
        """Opens no connection."""
        backend = get_backend(using)
        self._config = backend.config
        self.topology = redis_servers_of(backend)
        self._shard = self.topology.shard_for("beat")
        # The key prefix comes last, because every key that starts with it is listed as a lock.
        self.key = b"redislock-beat:" + self._shard.prefix

    def channel(self, server: Server, app: str) -> bytes:
        return server.channels(self._config.key_prefix) + b"beat " + to_bytes(app)

    def request(self, request: Callable[[Server], T]) -> T:
        """The request must be safe to repeat: it is sent again if its connection proves dead."""
        return try_twice(lambda: self.topology.route(self._shard, request))

    def run(self, server: Server, script: Script, *args: bytes, replicated: bool = False) -> Any:
        command = script.call([self.key], args)
        with server.borrow() as connection:
            if not replicated:
                return connection.run(command)
            replicas = Replicas(self._config.replicas, monotonic)
            [reply], unacknowledged = run_blocking(replicas.call(connection, [command], TIMEOUT))
            if isinstance(reply, LockUnavailable):
                raise reply
            if unacknowledged:
                raise unacknowledged
            return reply


class Announcements:
    """A subscription to the changes of one app's records. While it is open, none is missed.

    It needs no thread, because the socket buffers what has not been read.
    """

    def __init__(self) -> None:
        self._server: Server | None = None
        self._subscriber: Subscriber | None = None
        self._retry_at = 0.0

    @property
    def open(self) -> bool:
        return self._subscriber is not None

    def start(self, server: Server, channel: bytes) -> bool:
        """Listen on this server. True if that began just now, so that there was a gap."""
        needs_no_try = self.open or monotonic() < self._retry_at
        if server is self._server and needs_no_try:
            return False
        self.close()
        self._server = server
        try:
            self._subscriber = Subscriber(server.connect(), channel)
        except Refused as error:
            self._retry_at = monotonic() + _RETRY_PAUSE_WHEN_REFUSED
            logger.warning("Beat will poll: %s", error)
        except LockUnavailable as error:
            logger.debug("Beat could not subscribe: %s", error)
        return self.open

    def read(self, until: bytes | None = None) -> Iterator[bytes]:
        """The lines announced so far, or all of them up to the message with this barrier."""
        timeout = self._server.timeout if self._server and until else 0
        try:
            while self._subscriber and (text := self._subscriber.read(timeout)) is not None:
                barrier, *lines = text.split(b"\n")
                yield from lines
                if barrier == until:
                    return
        except LockUnavailable:
            self.close()
        if until:
            self.close()

    def close(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = None
