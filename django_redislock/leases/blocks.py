"""Tying each `with` block to a scope of its own.

Many blocks may share one `Lock`, and `__exit__` isn't told which of them is ending. Nor is
it sure to run: Python can deliver a signal's exception before its first line.

But `with` and `ExitStack` look `__exit__` up just before they call `__enter__`, and keep the
result for just as long as the block lasts. So each lookup gives a new callable, for a new
scope, which the `__enter__` that follows opens. If the callable is dropped while its scope
has not ended, the scope is abandoned.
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
from .runners import current_runner
from .scope import Scope, open_scopes

T = TypeVar("T")
S = TypeVar("S", bound=Scope)

_STACK_ENTRIES = ("enter_context", "enter_async_context")


class _Block:
    """What one lookup of `__exit__` knows. Only the callable that the lookup gave refers to it."""

    __slots__ = ("manager", "scope", "watch")

    def __init__(self, manager: ContextManager[Any] | None) -> None:
        self.manager = manager
        self.scope: Any = None
        self.watch: weakref.ref[Any] | None = None


class _LatestLookup(threading.local):
    exit: weakref.ref[partial[Any]] | None = None


_latest = _LatestLookup()


class _Exit:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, manager: ContextManager[Any] | None, owner: type | None = None) -> Any:
        # A partial has no frame, so no traceback can keep it alive.
        if manager is None:
            exit = partial(self._function, _Block(None))
        else:
            exit = partial(self._function, _Block(manager), manager)
        _latest.exit = weakref.ref(exit)
        return exit


def _begin(manager: ContextManager[Any], scope: S) -> S:
    exit, _latest.exit = _latest.exit and _latest.exit(), None
    block: _Block | None = exit.args[0] if exit else None
    # A stack looks it up on the class, and does so in push() too, where no entry follows.
    if block is None or not (
        block.manager is manager or sys._getframe(2).f_code.co_name in _STACK_ENTRIES
    ):
        _unpaired.setdefault(manager, []).append(scope)
        return scope
    # Python calls a weak reference's callback only if the reference itself is not garbage. If a
    # suspended generator is collected, it must not be called: the generator's `finally` blocks
    # are still to run, under the lock. So only the block keeps it. An ExitStack that is collected
    # runs no exit, so there the scope keeps it too.
    block.watch = weakref.ref(exit, scope.abandon)
    if block.manager is None:
        scope.watch = block.watch
    block.scope = scope
    return scope


# The scopes of callers who call __enter__() by hand, and look __exit__ up only afterwards.
_unpaired: dict[ContextManager[Any], list[Any]] = {}


def _scope_of(block: _Block, manager: ContextManager[Any]) -> Any:
    if scope := block.scope:
        block.scope = None  # the exit may be kept, and used again after an entry by hand
        return scope
    scopes, runner = _unpaired.get(manager, []), current_runner()
    ours = (
        [scope for scope in open_scopes() if scope in scopes][:1]
        or [scope for scope in scopes if scope.runner is runner]
        or scopes
    )
    if not ours:
        raise RuntimeError(f"{manager!r} is left more often than it was entered.")
    scopes.remove(scope := ours[-1])
    if not scopes:
        del _unpaired[manager]
    return scope


def _failed(manager: ContextManager[Any], scope: Scope) -> None:
    scope.abandon()
    if scope in (scopes := _unpaired.get(manager, [])):
        scopes.remove(scope)
        if not scopes:
            del _unpaired[manager]


def _exit(block: _Block, manager: ContextManager[Any], kind: Any, error: Any, trace: Any) -> None:
    scope = _scope_of(block, manager)
    try:
        scope.exit(error)
    finally:
        if scope.state:
            scope.abandon()
        scope.watch = block.watch = None


def _aexit(block: _Block, manager: ContextManager[Any], kind: Any, error: Any, trace: Any) -> Any:
    scope = _scope_of(block, manager)
    leaving = _leave(block, scope, error)
    # `async with` drops its exit before it awaits the result.
    scope.watch = block.watch = weakref.ref(leaving, scope.abandon)
    return leaving


async def _leave(block: _Block, scope: AsyncScope, error: BaseException | None) -> None:
    try:
        await scope.aexit(error)
    finally:
        scope.abandon()
        scope.watch = block.watch = None


class ContextManager(Generic[T]):
    """For `with` and `async with`. A subclass says how a scope is opened."""

    __slots__ = ()

    def _open(self, scope: Scope) -> T:
        raise NotImplementedError

    def _aopen(self, scope: AsyncScope) -> Coroutine[Any, Any, T]:
        raise NotImplementedError

    def __enter__(self) -> T:
        scope = _begin(self, Scope())
        try:
            return self._open(scope)
        except BaseException:
            _failed(self, scope)
            raise

    def __aenter__(self) -> Coroutine[Any, Any, T]:
        return self._enter(_begin(self, AsyncScope()))

    async def _enter(self, scope: AsyncScope) -> T:
        try:
            return await self._aopen(scope)
        except BaseException:
            _failed(self, scope)
            raise

    if TYPE_CHECKING:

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

    else:
        __exit__ = _Exit(_exit)
        __aexit__ = _Exit(_aexit)
