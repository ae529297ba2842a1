"""A scope on an event loop. It cancels its task as soon as the lease is lost."""

from __future__ import annotations

import asyncio
import sys
import weakref
from collections.abc import Sequence
from contextvars import Context, ContextVar
from typing import Any

from ..core.hold import Hold
from ..utils.clock import monotonic
from ..utils.coroutines import call_on_loop
from .endings import abandon, can_end_on_loop, end_in_orm_thread, end_on_loop
from .scope import Scope, first_open, innermost
from .state import LeaseState

_SHORTEST_TIMER = 0.001

_tracer: ContextVar[_Tracer | None] = ContextVar("django_redislock_tracer", default=None)


class _Tracer:
    """Only contexts refer to it. So it outlives its scope only if work that began there does."""

    __slots__ = ("__weakref__", "outer")

    def __init__(self) -> None:
        self.outer = _tracer.get()


class AsyncScope(Scope):
    blocked_callers: list[None]  # counts sync code that began in this scope and waits for its lock
    _watched: Sequence[Hold] = ()
    _timer: asyncio.TimerHandle | None = None
    _cancelled = _is_ending = False

    def open(self, lease: Any) -> None:
        assert self.state
        self.blocked_callers = []
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()
        tracer = _Tracer()
        self._tracer = weakref.ref(tracer)
        _tracer.set(tracer)
        super().open(lease)
        if self.state.options.on_lost == "raise":
            self._watched = self.state.holds
            for hold in self._watched:
                hold.watchers.append(self._cancel_if_lost_soon)
            self._set_timer(self.state)

    def stop_watching(self, error: BaseException | None) -> bool:
        """Returns whether `error` is only our own cancellation."""
        self._unwatch()
        if self._timer:
            self._timer.cancel()
        if (tracer := _tracer.get()) and tracer is self._tracer():
            _tracer.set(tracer.outer)
        task, self._task, others_too = self._task, None, False
        if sys.version_info >= (3, 11) and self._cancelled and task:
            others_too = task.uncancel() > 0
        return self._cancelled and not others_too and isinstance(error, asyncio.CancelledError)

    def step_out(self) -> None:
        """Leave the scope open for work that it has started, whose writes are still guarded."""
        if innermost.get() is self:
            innermost.set(first_open(self.outer))

    async def aexit(self, error: BaseException | None) -> None:
        if not (state := self.state):
            return
        cancelled_by_us, succeeded = self.stop_watching(error), error is None
        if self._loop.is_closed():  # the task is being destroyed, and can't wait for anything
            return self.abandon()
        work_may_go_on = self._tracer() and not self.blocked_callers
        if succeeded and not work_may_go_on and can_end_on_loop(state):
            self.close()
            lost = await end_on_loop(state)
            self.state = None
        else:
            lost = await asyncio.shield(self._end_in_orm_thread(state, succeeded))
        if cancelled_by_us or (lost and succeeded):
            raise state.loss()

    def abandon(self, block: object = None) -> None:
        if not self._is_ending and (state := self.state):
            self._unwatch()
            self.state = self._task = None
            abandon(state)
            self.unlink()

    def _end_in_orm_thread(self, state: LeaseState, succeeded: bool) -> asyncio.Task[bool]:
        def close(task: object) -> None:
            self.unlink()
            self.state = None

        self.step_out()
        task = end_in_orm_thread(state, succeeded, self.took_its_lease)
        self._is_ending = True
        task.add_done_callback(close)
        return task

    def _unwatch(self) -> None:
        holds, self._watched = self._watched, ()
        for hold in holds:
            if self._cancel_if_lost_soon in hold.watchers:
                hold.watchers.remove(self._cancel_if_lost_soon)

    def _set_timer(self, state: LeaseState) -> None:
        # The loop's own timer, so that the body stops on time even if the keeper hangs.
        # A copy of our context would keep a tracer alive.
        delay = max(state.lost_at - monotonic(), _SHORTEST_TIMER)
        self._timer = self._loop.call_later(delay, self._cancel_if_lost, context=Context())

    def _cancel_if_lost_soon(self) -> None:
        call_on_loop(self._loop, self._cancel_if_lost)

    def _cancel_if_lost(self) -> None:
        if self._timer:
            self._timer.cancel()
        state = self.state
        if not (state and state.running and self._task) or self._cancelled:
            return
        if state.lost:
            self._cancelled = self._task.cancel()
        else:
            self._set_timer(state)
