"""Which leases the calling code works under, for the write guard, the router and `owned()`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

from ..contract.messages import EXCLUSIVE, SHARED
from ..core.keeper import Keeper
from ..names import Names
from ..orm import replicas
from ..orm.guard import guard_all_connections
from ..orm.transaction import (
    GuardedLease,
    anything_is_kept,
    kept_in_this_thread,
    leases_kept_in_this_thread,
)
from ..utils.context import context_variable
from .scope import covering_scopes, innermost
from .state import LeaseState

# Weak references to leases from `acquire()`, so that one which is dropped is noticed.
_without_scope = context_variable("django_redislock_without_scope")


def cover_without_scope(state: LeaseState) -> None:
    """The fence and reads from the primary must not be void for a caller who opens no scope."""
    if state.options.fenced or replicas.project_has_routers():
        _without_scope.set([weakref.ref(one) for one in (*_running_without_scope(), state)])


def _running_without_scope() -> Iterator[LeaseState]:
    for ref in _without_scope.get() or ():
        if (state := ref()) and state.running:
            yield state


def _guarding_leases() -> Sequence[LeaseState]:
    """Those on which this code's writes depend. This runs for each statement of the project."""
    states = []
    if _without_scope.get():
        states += [state for state in _running_without_scope() if state.options.fenced]
    if innermost.get():
        states += [state for _, state in covering_scopes()]
    return states


def _all_leases_here() -> Iterator[GuardedLease]:
    for _, state in covering_scopes():
        yield state
    yield from _running_without_scope()
    if anything_is_kept():
        yield from leases_kept_in_this_thread()


def _needs_fresh_reads() -> bool:
    """A semaphore only limits how many run, and puts nobody's writes in order."""
    return any(
        lease.options.mode in (EXCLUSIVE, SHARED) and not lease.options.replica_reads
        for lease in _all_leases_here()
    )


def outside_scopes(keeper: Keeper, names: Names) -> Names:
    """Those of the names that no scope around the calling code holds."""
    for _, state in covering_scopes():
        if state.keeper is keeper and not state.lost:
            names = tuple(name for name in names if not state.hold_named(name))
    return names


def are_kept_in_this_thread(keeper: Keeper, names: Names) -> bool:
    kept = {hold.name for lease, hold in kept_in_this_thread(keeper, names) if not lease.lost}
    return kept.issuperset(names)


guard_all_connections(_guarding_leases)
replicas.read_from_the_primary_when(_needs_fresh_reads)
