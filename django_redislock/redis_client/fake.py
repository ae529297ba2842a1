"""A fakeredis server whose clock runs on, as a real server's does, when a test freezes time.

fakeredis reads `time.time()`. Frozen, nothing would expire, and a jump would end every lease.
It has no setting for its clock, so this is the one module that reaches into it. Other fakeredis
servers in the process are left as they are.
"""

from __future__ import annotations

import threading
import time
from typing import Any

import fakeredis
import redis

from ..utils.clock import monotonic

_ZERO = time.time() - monotonic()


def _now() -> float:
    return _ZERO + monotonic()


def _time_command() -> list[bytes]:
    return [b"%d" % part for part in divmod(round(_now() * 1e6), 10**6)]


class _Connection(fakeredis.FakeRedisConnection):
    """A real socket can be closed while another thread sends. A fake one would crash the sender."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sending = threading.RLock()
        super().__init__(*args, **kwargs)

    def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        with self._sending:
            super().send_packed_command(*args, **kwargs)  # type: ignore[no-untyped-call]

    def disconnect(self, *args: Any, **kwargs: Any) -> None:
        with self._sending:
            super().disconnect(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _connect(self) -> Any:
        socket: Any = super()._connect()
        socket.time = _time_command
        return socket


class _Database(type(fakeredis.FakeServer().dbs[0])):  # type: ignore[misc]
    """fakeredis sets `time` before each command, and judges expiry by it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, _now() if name == "time" else value)


def fake_pool() -> redis.ConnectionPool:
    """Connections to a new, empty server."""
    server = fakeredis.FakeServer()
    server.dbs[0] = _Database(server.lock)
    client: redis.Redis = fakeredis.FakeRedis(server=server, connection_class=_Connection)
    return client.connection_pool
