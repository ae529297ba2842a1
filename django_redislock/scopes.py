"""The stretch of code that runs under a lease: a `with` block or a decorated call."""

from __future__ import annotations

import asyncio
import sys
import threading
from contextvars import ContextVar
from time import monotonic

from .backends.base import BaseBackend
from .hold import Hold
from .lease import Lease
from .ports import call_on_loop

_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("django_redislock_scopes", default=())


def current_lease() -> Lease | None:
    """The lease of the innermost scope, or None outside any."""
    return next((scope.lease for scope in open_scopes()), None)


def open_scopes() -> list[Scope]:
    """Innermost first. A copied context may still list scopes that have ended."""
    return [scope for scope in reversed(_scopes.get()) if scope.is_open]


def enclosing_hold(backend: BaseBackend, name: str) -> Hold | None:
    """A context is inherited by child tasks and threads, so the runner must match too."""
    for scope in reversed(_scopes.get()):
        if scope.is_open and scope.runner == current_runner():
            for hold in scope.lease._to_end:
                if hold.backend is backend and hold.ticket.name == name:
                    return hold
    return None


def current_runner() -> object:
    try:
        return asyncio.current_task() or threading.get_ident()
    except RuntimeError:
        return threading.get_ident()


class Scope:
    __slots__ = ("is_open", "lease", "runner")

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.runner = current_runner()
        self.is_open = True
        _scopes.set((*_scopes.get(), self))

    def close(self) -> None:
        """Stop being current, and leave the lease as it is."""
        self.is_open = False
        # Not reset(): a scope may end out of order, or in another context.
        _scopes.set(tuple([scope for scope in _scopes.get() if scope.is_open]))

    def exit(self, error: BaseException | None) -> None:
        self.close()
        if self.lease._end(error is None) and error is None:
            raise self.lease._loss()


class AsyncScope(Scope):
    """Cancels its task as soon as the lease is lost."""

    __slots__ = ("_cancelled", "_loop", "_task", "_timer")

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease)
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()
        self._cancelled = False
        for hold in lease._holds:
            hold.watchers.append(self._look_soon)
        self._set_timer()

    def close(self) -> None:
        super().close()
        self._timer.cancel()
        for hold in self.lease._holds:
            hold.watchers.remove(self._look_soon)

    def stop_watching(self, error: BaseException | None) -> bool:
        """Close, and return whether `error` is only our own cancellation."""
        self.close()
        others_too = False
        if sys.version_info >= (3, 11) and self._cancelled and self._task:
            others_too = self._task.uncancel() > 0
        return self._cancelled and not others_too and isinstance(error, asyncio.CancelledError)

    async def aexit(self, error: BaseException | None) -> None:
        cancelled_by_us = self.stop_watching(error)
        lost = await self.lease._aend(error is None)
        if cancelled_by_us or (lost and error is None):
            raise self.lease._loss()

    def _set_timer(self) -> None:
        # The loop's own timer, so that the body stops on time even if the keeper hangs.
        deadline = min(hold.ticket.deadline for hold in self.lease._holds)
        delay = 0 if self.lease.lost else deadline - monotonic()
        self._timer = self._loop.call_later(delay, self._look)

    def _look_soon(self) -> None:
        call_on_loop(self._loop, self._look)

    def _look(self) -> None:
        self._timer.cancel()
        if not self.is_open or self._cancelled or not self.lease._to_end:
            return
        if not self.lease.lost:
            self._set_timer()
        elif self._task:
            self._cancelled = self._task.cancel()
