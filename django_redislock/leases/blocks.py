"""Tying each `with` block to a scope of its own.

Many blocks may share one `Lock`, and `__exit__` isn't told which of them is ending. Nor is
it sure to run: Python can deliver a signal's exception before its first line.

But `with` and `ExitStack` look `__exit__` up just before they call `__enter__`, and keep the
result for just as long as the block lasts. So:

1. Each lookup makes a `_Block`, and gives a new callable that alone refers to it.
2. The `__enter__` that follows in the same thread *pairs* its scope with that block.
3. Calling the callable ends that scope. If the callable is dropped first, the scope is abandoned.

A caller who calls both methods by hand has no such lookup. Its scopes are *unpaired*, and an exit
that has no scope of its own ends the innermost one of the same manager.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Coroutine
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .async_scope import AsyncScope
from .outcome import ending_of
from .runners import current_runner
from .scope import Scope, open_scopes

T = TypeVar("T")

_STACK_ENTRIES = ("enter_context", "enter_async_context")


class ContextManager(Generic[T]):
    """For `with` and `async with`. A subclass says how a scope is opened."""

    __slots__ = ()

    def _open(self, scope: Scope) -> T:
        raise NotImplementedError

    def _aopen(self, scope: AsyncScope) -> Coroutine[Any, Any, T]:
        raise NotImplementedError

    def __enter__(self) -> T:
        scope = Scope()
        _pair(self, scope)
        try:
            return self._open(scope)
        except BaseException:
            _give_up(scope)
            raise

    def _aenter(self) -> Coroutine[Any, Any, T]:
        scope = AsyncScope()
        _pair(self, scope)  # now, since another task may look an exit up before the result runs
        return self._enter(scope)

    async def _enter(self, scope: AsyncScope) -> T:
        try:
            return await self._aopen(scope)
        except BaseException:
            _give_up(scope)
            raise

    if TYPE_CHECKING:  # the end of this module has the real ones

        async def __aenter__(self) -> T: ...

        def __exit__(
            self,
            kind: type[BaseException] | None,
            error: BaseException | None,
            traceback: TracebackType | None,
        ) -> None: ...

        async def __aexit__(
            self,
            kind: type[BaseException] | None,
            error: BaseException | None,
            traceback: TracebackType | None,
        ) -> None: ...


# 1. The lookup.


class _Block:
    __slots__ = ("manager", "scope", "watch")

    def __init__(self, manager: object) -> None:
        self.manager = manager  # None for a lookup on the class, as a stack makes it
        self.scope: Scope | None = None
        self.watch: object = None  # the weak reference that abandons the scope


class _LatestLookup(threading.local):
    exit: weakref.ref[partial[Any]] | None = None


_latest = _LatestLookup()


class _NewExitForEachLookup:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, manager: object, owner: type | None = None) -> Any:
        # A partial has no frame, so no traceback can keep it alive.
        if manager is None:
            exit = partial(self._function, _Block(None))
        else:
            exit = partial(self._function, _Block(manager), manager)
        _latest.exit = weakref.ref(exit)
        return exit


# 2. The entry.

_unpaired: dict[object, list[Scope]] = {}  # by manager


def _pair(manager: object, scope: Scope) -> None:
    scope.manager = manager
    exit = _latest.exit() if _latest.exit else None
    _latest.exit = None
    # A stack also looks an exit up in push(), where no entry follows.
    if not exit or not (exit.args[0].manager is manager or _is_entered_by_a_stack()):
        _unpaired.setdefault(manager, []).append(scope)
        return
    block: _Block = exit.args[0]
    # Python calls a weak reference's callback only if the reference itself is not garbage. If a
    # suspended generator is collected, it must not be called: the generator's `finally` blocks
    # are still to run, under the lock. So only the block keeps it. An ExitStack that is collected
    # runs no exit, so there the scope keeps it too.
    block.watch = weakref.ref(exit, scope.abandon)
    if block.manager is None:
        scope.watch = block.watch
    block.scope = scope


def _is_entered_by_a_stack() -> bool:
    caller_of_enter = sys._getframe(3)
    return caller_of_enter.f_code.co_name in _STACK_ENTRIES


def _give_up(scope: Scope) -> None:
    """After an entry that has failed."""
    scope.abandon()
    _forget(scope)


# 3. The exit.


def _scope_to_end(block: _Block, manager: object) -> Any:
    scope = block.scope
    block.scope = None  # the exit may be kept, and used again after an entry by hand
    if not scope or scope.manager is None:  # or another exit has ended it
        scope = _entered_by_hand(manager)
    _forget(scope)
    return scope


def _entered_by_hand(manager: object) -> Scope:
    """The innermost in this context, or else this runner's latest, or else anyone's."""
    for scope in open_scopes():
        if scope.manager is manager:
            return scope
    unpaired = _unpaired.get(manager)
    if not unpaired:
        raise RuntimeError(f"{manager!r} is left more often than it was entered.")
    runner = current_runner()
    ours = [scope for scope in unpaired if scope.runner is runner]
    return (ours or unpaired)[-1]


def _forget(scope: Scope) -> None:
    """No further exit is to find it."""
    manager = scope.manager
    scope.manager = None
    if _unpaired and scope in (scopes := _unpaired.get(manager, [])):
        scopes.remove(scope)
        if not scopes:
            del _unpaired[manager]


def _exit(block: _Block, manager: object, kind: Any, error: Any, traceback: Any) -> None:
    scope = _scope_to_end(block, manager)
    try:
        scope.exit(ending_of(error))
    finally:
        if scope.state:  # the exit was interrupted
            scope.abandon()
        scope.watch = block.watch = None


def _aexit(block: _Block, manager: object, kind: Any, error: Any, traceback: Any) -> Any:
    scope = _scope_to_end(block, manager)
    leaving = _leave(block, scope, error)
    # `async with` drops its exit before it awaits the result.
    scope.watch = block.watch = weakref.ref(leaving, scope.abandon)
    return leaving


async def _leave(block: _Block, scope: AsyncScope, error: BaseException | None) -> None:
    try:
        await scope.aexit(ending_of(error), error)
    finally:
        scope.abandon()
        scope.watch = block.watch = None


if not TYPE_CHECKING:
    ContextManager.__aenter__ = ContextManager._aenter
    ContextManager.__exit__ = _NewExitForEachLookup(_exit)
    ContextManager.__aexit__ = _NewExitForEachLookup(_aexit)
