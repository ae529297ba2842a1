"""For the tests of programs that use locks. `FakeBackend` needs the `testing` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import redis
from django.test import override_settings

from . import conf
from .backends import get_backend
from .backends.redis import RedisBackend
from .backends.redis.topology import FixedServers, Topology
from .exceptions import InvalidLock
from .hold import Hold
from .lease import Lease
from .names import check_names
from .options import check_options
from .ports import BLOCKING, run_blocking
from .scopes import current_lease

__all__ = ["FakeBackend", "fake_locks", "held_elsewhere", "lose_lease"]


class FakeBackend(RedisBackend):
    """The real backend and its Lua, on a fakeredis server inside this process."""

    def make_topology(self) -> Topology:
        import fakeredis

        client: redis.Redis = fakeredis.FakeRedis(server=fakeredis.FakeServer())
        return FixedServers(self.config.key_prefix, {"": client.connection_pool})


@contextlib.contextmanager
def fake_locks() -> Iterator[None]:
    """Put every alias on a new, empty `FakeBackend`. Works as a decorator too."""
    backend = {"BACKEND": f"{__name__}.FakeBackend"}
    aliases = {alias: {**options, **backend} for alias, options in conf.configured().items()}
    with override_settings(REDISLOCK=aliases):
        yield


@contextlib.contextmanager
def held_elsewhere(
    name: str, *, shared: bool = False, limit: int | None = None, using: str = "default"
) -> Iterator[None]:
    """Hold a lock as another process would: nothing re-enters it, and no signal is sent."""
    mode = check_options(None, 0, "raise", None, None, False, shared, limit, using).mode
    backend = get_backend(using)
    hold = _QuietHold(backend, check_names(name)[0], mode, backend.config.ttl, None, "elsewhere")
    try:
        run_blocking(backend.acquire(hold.ticket, 0, BLOCKING))
        yield
    finally:
        backend.release(hold.ticket)


class _QuietHold(Hold):
    def report_loss_soon(self) -> None:
        pass


def lose_lease(lease: Lease | None = None) -> None:
    """Make a lease, by default the current one, get lost. `lost` is true on return."""
    lease = lease or current_lease()
    if lease is None:
        raise InvalidLock("There is no current lease. Call this inside a scope, or pass a lease.")
    for hold in lease._holds:
        hold.ticket.mark_lost()
        hold.report_loss()
        hold.backend.force_release(hold.ticket.name, hold.ticket.id)
        hold.ticket.lose()
