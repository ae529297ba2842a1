"""The stretch of code that runs under a lease: a `with` block, a decorated call or a generator.

Scopes form a chain in a context variable, from the innermost outwards. So they follow the code
into `sync_to_async` and into the tasks that it starts, each of which gets a copy of the context.

The rule is that work which began inside a scope belongs to it. As a scope ends, it steps out of
the context that opened it, so the code after the block is free. It can't step out of the copies.
There it goes on *covering* the work unless its lease has ended well, and `coverage.py` refuses
that work's writes for as long as it runs.

Only the runner that opened a scope, a thread or a task, can step out of the right context. If
another one ends it, as when a generator is collected, the scope covers nothing any more.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..contract.messages import EXCLUSIVE
from ..core.hold import Hold
from ..core.keeper import Keeper
from ..orm.transaction import Ending
from ..utils.context import context_variable
from .endings import abandon, end_here
from .runners import current_runner
from .state import LeaseState

innermost = context_variable("django_redislock_scope")


class Scope:
    """It is made before its lease is taken, so that no exception can come between the two."""

    __slots__ = (
        "_has_stepped_out",
        "_names",
        "_opened_with",
        "began_in_block",
        "inner_by_name",
        "is_open",
        "lease",
        "manager",
        "outer",
        "root",
        "runner",
        "state",
        "watch",
    )

    def __init__(self) -> None:
        self.state: LeaseState | None = None  # what it has yet to end
        self.lease: Any = None  # what the user sees of it, for as long as it may cover work
        self.is_open = False
        self.began_in_block = True  # false if `with lease:` has brought one that began earlier
        self.outer: Scope | None = None
        self.runner = current_runner()
        self._opened_with: LeaseState | None = None
        self._has_stepped_out = False
        # For `blocks.py`: what was entered, and the weak reference that calls abandon().
        self.manager: object = None
        self.watch: object = None
        # Of the scopes that one runner has open inside each other, the root lists the others by
        # name. That spares a new name the walk through them all: an ExitStack can open thousands.
        self.root: Scope | None = None
        self.inner_by_name: dict[str, list[Scope]] = {}

    # Its life.

    def open(self, lease: Any) -> None:
        self.lease = lease
        self._opened_with = self.state
        self.outer = innermost.get()
        if self.outer:
            self._join_chain()
        self.is_open = True
        innermost.set(self)

    def open_detached(self, state: LeaseState, lease: Any) -> None:
        """For work in steps. It is in no context's chain, except during a step."""
        self.state = state
        self.lease = lease
        self._opened_with = state
        self._has_stepped_out = True
        self.is_open = True

    def go_inside(self, outer: Scope | None) -> None:
        """For a step. A task that an earlier step has started is inside this scope already."""
        scope = outer
        while scope and scope is not self:
            scope = scope.outer
        if not scope:
            self.outer = outer

    def _join_chain(self) -> None:
        outer = self.enclosing()
        if outer and outer.is_open and outer.runner is self.runner:
            outer._drop_spent_outers()
            self.root = outer.root or outer
            self._names = self.lease.names
            for name in self._names:
                self.root.inner_by_name.setdefault(name, []).append(self)
            return
        # Tasks that start each other inside their locks would else make an endless chain.
        while outer:
            outer._drop_spent_outers()
            outer = outer.outer

    def exit(self, ending: Ending) -> None:
        self.step_out()
        self.mark_ended()
        if state := self.state:
            lost = end_here(state, ending, self.began_in_block)
            self.state = None
            if lost:
                raise state.loss()

    def close_keeping_lease(self) -> None:
        """Stop being open, and leave the lease as it is."""
        self.step_out()
        self.mark_ended()

    def step_out(self) -> None:
        """Leave this context's chain. The work that it has started is still inside it."""
        scope = innermost.get()
        if scope is self:
            innermost.set(self.outer)  # not reset(), which fails across two sync_to_async calls
        else:
            while scope and scope.outer is not self:
                scope = scope.outer
            if not scope:
                return
            scope.outer = self.outer  # it ends out of order, as a block in a generator can
        self._has_stepped_out = self.runner is current_runner()

    def mark_ended(self) -> None:
        """Count as ended in every context. It changes no context, so any thread may call it."""
        if not self.is_open:
            return
        self.is_open = False
        if not self._has_stepped_out:
            self._opened_with = None
            self.lease = None
        if self.root:
            by_name = self.root.inner_by_name
            for name in self._names:
                by_name[name].remove(self)
                if not by_name[name]:
                    del by_name[name]

    def abandon(self, block: object = None) -> None:
        """Its block is gone. Unless it has ended, an exception got in the way, as a signal's can.

        The garbage collector may call this, at any point and in any thread.
        """
        state = self.state
        self.state = None
        if state:
            in_its_thread = self.runner is current_runner()
            abandon(state, in_its_thread=in_its_thread, began_in_block=self.began_in_block)
            self.mark_ended()

    # What it covers.

    @property
    def covering_state(self) -> LeaseState | None:
        """The lease on which work inside it depends now, if any."""
        if self.is_open:
            return self.state or self._opened_with
        state = self._opened_with
        if state and state.options.on_lost == "raise" and not state.sure:
            return state
        return None

    def enclosing(self) -> Scope | None:
        """The next scope outwards that may still cover work."""
        self._drop_spent_outers()
        return self.outer

    def _drop_spent_outers(self) -> None:
        outer = self.outer
        while outer and not outer.is_open and (outer._is_spent() or self._has_retaken(outer)):
            outer = outer.outer
            self.outer = outer

    def _is_spent(self) -> bool:
        """Of a scope that has ended: whether it will never cover work again."""
        state = self._opened_with
        return not state or state.options.on_lost == "log" or (state.is_over and not state.lost)

    def _has_retaken(self, ended: Scope) -> bool:
        """Work that takes a lost lock anew is its rightful holder, and so is what it starts."""
        ours = self._opened_with
        theirs = ended._opened_with
        if not (ours and theirs and ours.keeper is theirs.keeper) or ours.lost:
            return False
        is_as_strong = ours.options.mode in (EXCLUSIVE, theirs.options.mode)
        return is_as_strong and all(ours.hold_named(hold.name) for hold in theirs.holds)


def covering_scopes() -> Iterator[tuple[Scope, LeaseState]]:
    """Those that the calling code belongs to, innermost first, each with its lease."""
    scope = innermost.get()
    while scope:
        if state := scope.covering_state:
            yield scope, state
        scope = scope.outer and scope.enclosing()


def open_scopes() -> Iterator[Scope]:
    """Innermost first."""
    return (scope for scope, _ in covering_scopes() if scope.is_open)


def scopes_holding(keeper: Keeper, name: str) -> Iterator[tuple[Scope, Hold]]:
    """The open scopes that hold a name, innermost first, also in the runners that started this."""
    scope = innermost.get()
    while scope:
        if not scope.is_open:
            scope = scope.outer
            continue
        root = scope.root or scope
        for candidate in (*reversed(root.inner_by_name.get(name, ())), root):
            state = candidate.state
            if state and state.keeper is keeper and (hold := state.hold_named(name)):
                yield candidate, hold
        scope = root.outer
