"""Cancelling a task as soon as the lease that it works under is lost.

The cancellation is ours, so it must reach the scope, which turns it into `LockLost`. That isn't
so for a block inside an async generator: between two steps, the task runs the consumer's code,
where a cancellation would pass for its owner's. Such a task is cancelled only while it waits
inside the generator. Otherwise its writes are refused, and the end of the block raises.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import sys
from collections.abc import Iterator
from contextvars import Context
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

from ..utils.coroutines import call_on_loop
from .state import LeaseState

_SHORTEST_TIMER = 0.001
_LOOK_AGAIN_AFTER = 0.02  # for a task that is between the steps of a generator
_CAN_AWAIT = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR


class CancelOnLoss:
    """Watches from its making until `stop()`, for the task that makes it."""

    __slots__ = ("_generator", "_has_cancelled", "_loop", "_state", "_task", "_timer")

    def __init__(self, state: LeaseState, may_span_steps: bool = False) -> None:
        self._state = state
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task() if state.options.on_lost == "raise" else None
        self._generator = _enclosing_generator() if may_span_steps else None
        self._timer: asyncio.TimerHandle | None = None
        self._has_cancelled = False
        if self._task:
            for hold in state.holds:
                hold.watchers.append(self._look_soon)
            self._look_at_the_deadline()

    def stop(self, error: BaseException | None = None) -> bool:
        """Returns whether `error` is only our own cancellation."""
        task = self._task
        self.detach()
        if self._timer:
            self._timer.cancel()
        if not (task and self._has_cancelled):
            return False
        others_cancelled_it_too = sys.version_info >= (3, 11) and task.uncancel() > 0
        return isinstance(error, asyncio.CancelledError) and not others_cancelled_it_too

    def detach(self) -> None:
        """Unlike `stop()`, from any thread."""
        if self._task:
            self._task = None
            for hold in self._state.holds:
                if self._look_soon in hold.watchers:
                    hold.watchers.remove(self._look_soon)

    def _look_soon(self) -> None:
        call_on_loop(self._loop, self._look)

    def _look_at_the_deadline(self) -> None:
        # The loop's own timer, so that the body stops on time even if the keeper hangs.
        self._look_in(max(self._state.lost_at - self._state.keeper.clock(), _SHORTEST_TIMER))

    def _look_in(self, seconds: float) -> None:
        # A copy of our context would look like work that goes on.
        self._timer = self._loop.call_later(seconds, self._look, context=Context())

    def _look(self) -> None:
        if self._timer:
            self._timer.cancel()
        task = self._task
        if not task or task.done() or self._has_cancelled or not self._state.running:
            return
        if not self._state.lost:
            self._look_at_the_deadline()
        elif self._generator and self._generator not in map(id, _awaiting_frames(task)):
            self._look_in(_LOOK_AGAIN_AFTER)
        else:
            self._has_cancelled = task.cancel()


def _enclosing_generator() -> int | None:
    """The id of the frame of the async generator in whose step we are called, if any.

    One under `@asynccontextmanager` doesn't count: its caller's block is its work, and an
    exception there is passed to it.
    """
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_flags & _CAN_AWAIT:
        frame = frame.f_back
    while frame and (flags := frame.f_code.co_flags) & _CAN_AWAIT:
        if flags & inspect.CO_ASYNC_GENERATOR and not is_context_managers_entry(frame.f_back):
            return id(frame)
        frame = frame.f_back
    return None


def is_context_managers_entry(frame: FrameType | None) -> bool:
    """Whether this is where `@contextmanager` or its async twin takes a generator's first step."""
    if not frame or frame.f_globals.get("__name__") != "contextlib":
        return False
    return frame.f_code.co_name in ("__enter__", "__aenter__")


def _awaiting_frames(task: asyncio.Task[object]) -> Iterator[FrameType | None]:
    """Those in which a task is suspended, from the outermost."""
    pending: list[object] = [task.get_coro()]
    while pending:
        awaited = pending.pop()
        if isinstance(awaited, CoroutineType):
            yield awaited.cr_frame
            pending.append(awaited.cr_await)
        elif isinstance(awaited, AsyncGeneratorType):
            yield awaited.ag_frame
            pending.append(awaited.ag_await)
        elif isinstance(awaited, GeneratorType):
            yield awaited.gi_frame
            pending.append(awaited.gi_yieldfrom)
        elif type(awaited).__module__ == "builtins" and hasattr(awaited, "__await__"):
            # What `anext()` and `asend()` return has no public way to its generator.
            pending += gc.get_referents(awaited)[:1]
