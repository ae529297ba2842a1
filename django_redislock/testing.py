"""For the tests of programs that use locks. `FakeBackend` needs the `testing` extra."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from importlib.util import find_spec

from django.db.models import Model
from django.test import override_settings

from . import conf
from .backends import get_backend, retire_backends
from .backends.redis import RedisBackend
from .contract.messages import Terms
from .core.hold import Hold
from .core.ports import BLOCKING, run_blocking
from .core.process import keeper_of
from .exceptions import InvalidLock, LockMisconfigured
from .leases.lease import Lease, current_lease, state_of
from .leases.options import check_options
from .leases.state import LeaseState
from .names import check_names, in_namespace, refuse_templates
from .orm.transaction import FAILED
from .redis_client.topology import FixedServers, Topology
from .utils import testruns
from .utils.clock import monotonic

__all__ = ["FakeBackend", "fake_locks", "held_elsewhere", "lose_lease"]


class FakeBackend(RedisBackend):
    """The real backend and its Lua, on a fakeredis server inside this process."""

    grace = 0  # its server has no past
    may_forget = False

    def __init__(self, config: conf.Config) -> None:
        super().__init__(dataclasses.replace(config, replicas=0))  # it has none to wait for
        testruns.between_tests(_drop_fake_locks)

    def make_topology(self) -> Topology:
        if not (find_spec("fakeredis") and find_spec("lupa")):
            raise LockMisconfigured(
                "FakeBackend needs fakeredis with Lua: pip install 'fakeredis[lua]'."
            )
        from .redis_client.fake import fake_pool

        return FixedServers(self.config.key_prefix, {"": fake_pool()})


def _drop_fake_locks() -> None:
    retire_backends(FakeBackend)


def fake_locks(**options: object) -> override_settings:
    """Put every alias on a new, empty `FakeBackend`, with settings such as `WAIT=0`.

    Use it like `override_settings`: in `with`, on a test or on a test class. Each test
    starts with no locks.
    """
    changes = {**options, "BACKEND": f"{__name__}.FakeBackend"}
    return override_settings(
        REDISLOCK={alias: {**given, **changes} for alias, given in conf.configured().items()}
    )


@contextlib.contextmanager
def held_elsewhere(
    key: str | Model | Collection[str | Model],
    *,
    shared: bool = False,
    limit: int | None = None,
    using: str = "default",
) -> Iterator[None]:
    """Hold locks as another process would: nothing re-enters them, and no signal is sent."""
    options = check_options(shared=shared, limit=limit, using=using)
    refuse_templates(check_names(key))
    names = in_namespace(check_names(key), get_backend(using).config)
    held = contextlib.ExitStack()

    def hold() -> None:
        held.close()
        backend = get_backend(using)
        terms = Terms(options.mode, backend.config.ttl, "elsewhere")
        state = LeaseState([Hold(keeper_of(backend), name, terms) for name in names], options)
        held.callback(lambda: run_blocking(state.end(FAILED, BLOCKING)))
        run_blocking(state.take(monotonic(), BLOCKING))

    with held:
        hold()
        testruns.between_tests(hold)  # the block may span tests, each of which starts with no locks
        try:
            yield
        finally:
            testruns.cancel(hold)


def lose_lease(lease: Lease | None = None) -> None:
    """Make a lease, by default the current one, get lost. `lost` is true on return."""
    lease = lease or current_lease()
    if lease is None:
        raise InvalidLock("There is no current lease. Call this inside a scope, or pass a lease.")
    if not isinstance(lease, Lease):
        raise InvalidLock(f"lose_lease() takes a Lease, or nothing, not {lease!r}.")
    for hold in state_of(lease).holds:
        hold.lose()
        hold.keeper.backend.force_release(hold.name, hold.ticket.id)
