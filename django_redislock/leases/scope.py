"""The stretch of code that runs under a lease: a `with` block or a decorated call.

Open scopes form a chain in a context variable. So they follow the code into `sync_to_async`
and into the tasks that it starts, where the write guard and `current_lease()` find them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.hold import Hold
from ..core.keeper import Keeper
from ..orm.guard import guard_all_connections
from ..utils.context import context_variable
from .endings import abandon, end_here
from .runners import current_runner
from .state import LeaseState

innermost = context_variable("django_redislock_scope")
_fenced_without_scope = context_variable("django_redislock_fenced")


class Scope:
    """It is made before its lease is taken, so that no exception can come between the two."""

    __slots__ = (
        "_names",
        "inner_by_name",
        "lease",
        "outer",
        "root",
        "runner",
        "state",
        "took_its_lease",
        "watch",
    )

    def __init__(self) -> None:
        self.state: LeaseState | None = None  # until it has been ended
        self.lease: Any = None  # what the user sees of it, while the scope is open
        self.took_its_lease = True  # else `with lease:` has brought one that began earlier
        self.outer: Scope | None = None
        self.runner = current_runner()
        self.watch: object = None  # keeps the weak reference that calls abandon()
        # Of the scopes that one runner has open inside each other, the root lists the others by
        # name. That spares a new name the walk through them all: an ExitStack can open thousands.
        self.root: Scope | None = None
        self.inner_by_name: dict[str, list[Scope]] = {}

    def open(self, lease: Any) -> None:
        if (outer := innermost.get()) and (outer := first_open(outer)):
            self.outer = outer
            if outer.root:
                outer.outer = first_open(outer.outer)  # let ended scopes go
            if outer.runner is self.runner:
                self.root, self._names = outer.root or outer, lease.names
                for name in self._names:
                    self.root.inner_by_name.setdefault(name, []).append(self)
        self.lease = lease
        innermost.set(self)

    def close(self) -> None:
        """Stop being current, and leave the lease as it is."""
        self.unlink()
        # Not reset(), which fails across two sync_to_async calls.
        current = innermost.get()
        innermost.set(None if current is self and not self.outer else first_open(current))

    def unlink(self) -> None:
        """Count as closed in every context. It changes no context, so any thread may call it."""
        was_open, self.lease = self.lease, None
        if was_open and self.root:
            by_name = self.root.inner_by_name
            for name in self._names:
                by_name[name].remove(self)
                if not by_name[name]:
                    del by_name[name]

    def exit(self, error: BaseException | None) -> None:
        self.close()
        if state := self.state:
            lost = end_here(state, error is None, self.took_its_lease)
            self.state = None
            if lost and error is None:
                raise state.loss()

    def abandon(self, block: object = None) -> None:
        """Its block is gone. Unless it has ended, an exception got in the way, as a signal's can.

        The garbage collector may call this, at any point and in any thread.
        """
        state, self.state = self.state, None
        if state:
            abandon(state, self.runner is current_runner(), self.took_its_lease)
            self.unlink()


def first_open(scope: Scope | None) -> Scope | None:
    """A scope may end out of order, or in another context, and so stay in the chain."""
    while scope and not scope.lease:
        scope = scope.outer
    return scope


def open_scopes() -> Iterator[Scope]:
    """Innermost first."""
    scope = first_open(innermost.get())
    while scope:
        yield scope
        scope = first_open(scope.outer)


def enclosing(keeper: Keeper, name: str) -> Iterator[tuple[Scope, Hold]]:
    """The open scopes that hold a name, also those of the runners that have started this one."""
    scope = first_open(innermost.get())
    while scope:
        root = scope.root or scope
        for scope in (root, *root.inner_by_name.get(name, ())):
            if (
                (state := scope.state)
                and state.keeper is keeper
                and (hold := state.hold_named(name))
            ):
                yield scope, hold
        scope = root.outer


def guard_without_scope(state: LeaseState) -> None:
    """`fenced=True` must not be void for a caller of `acquire()` who opens no scope."""
    _fenced_without_scope.set([weakref.ref(one) for one in (*_running_without_scope(), state)])


def _running_without_scope() -> list[LeaseState]:
    refs = _fenced_without_scope.get() or ()
    return [state for ref in refs if (state := ref()) and state.running]


def _guarding_leases() -> Sequence[LeaseState]:
    """Those on which this code's writes depend."""
    states = _running_without_scope() if _fenced_without_scope.get() else []
    scope = innermost.get()
    while scope:
        if scope.lease and (state := scope.state):
            states.append(state)
        scope = scope.outer
    return states


guard_all_connections(_guarding_leases)
