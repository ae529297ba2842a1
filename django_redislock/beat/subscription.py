"""A beat's subscription to the changes of its app's records."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from ..backends.redis.servers.server import Server
from ..backends.redis.servers.subscriber import Refused, Subscriber
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic

logger = logging.getLogger("django_redislock")

_RETRY_PAUSE_WHEN_REFUSED = 300.0


class Announcements:
    """While it stays open, no announcement is missed. It needs no thread: the socket queues."""

    def __init__(self) -> None:
        self._server: Server | None = None
        self._subscription: Subscriber | None = None
        self._retry_at = 0.0

    @property
    def open(self) -> bool:
        return self._subscription is not None

    def start(self, server: Server, channel: bytes) -> bool:
        """Listen on this server. True if that began just now, so that there was a gap."""
        if server is self._server and (self.open or monotonic() < self._retry_at):
            return False
        self.close()
        self._server = server
        try:
            self._subscription = Subscriber(server.connect(), channel)
        except Refused as error:
            self._retry_at = monotonic() + _RETRY_PAUSE_WHEN_REFUSED
            logger.warning("Beat will poll: %s", error)
        except LockUnavailable as error:
            logger.debug("Beat could not subscribe: %s", error)
        return self.open

    def read(self, until: bytes | None = None) -> Iterator[bytes]:
        """The lines announced so far, or all of them up to a mark."""
        patience = self._server.timeout if self._server and until else 0
        try:
            while self._subscription and (text := self._subscription.read(patience)) is not None:
                mark, *lines = text.split(b"\n")
                yield from lines
                if mark == until:
                    return
        except LockUnavailable:
            self.close()
        if until:
            self.close()

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()
        self._subscription = None
