"""Work that goes on in steps: a generator, an async generator or a streaming response.

Any thread or task may run the next step, and the consumer's own code runs in between. So the work
has one scope for its whole life, which is put on top of the consumer's chain for each step and
taken off again afterwards. Blocks that the work has open across a `yield` go along with it.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..orm.transaction import Ending
from .cancellation import CancelOnLoss
from .endings import abandon, can_end_on_loop, end_here, end_in_orm_thread, end_on_loop
from .lease import Lease, state_of
from .runners import current_runner, on_event_loop
from .scope import Scope, innermost
from .tracer import Tracer

T = TypeVar("T")


class Steps:
    """It owns a running lease, and ends it. If it is dropped first, the work has failed."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._state = state_of(lease)
        self._scope = Scope()
        self._scope.open_detached(self._state, lease)
        self._innermost = self._scope  # of the work's own scopes, as its last step left them
        self._tracer = Tracer()
        self.abandon = weakref.finalize(self, _abandon, self._scope)  # runs at most once
        self.abandon.atexit = False

    def promise_to_end(self) -> None:
        """For a generator that has begun. Python closes it when it is dropped, which is a step."""
        self.abandon.detach()

    def check(self) -> None:
        """Before a step, so that work which has lost its lock goes no further."""
        if self._state.options.on_lost == "raise" and not self._was_released():
            self._lease.check()

    async def acheck(self) -> None:
        if self._state.options.on_lost == "raise" and not self._was_released():
            await self._lease.acheck()

    def _was_released(self) -> bool:
        """By the work itself, so as to go on without its lock."""
        return not (self._state.running or self._state.lost)

    def run(self, step: Callable[..., T], *args: Any) -> T:
        consumers = self._step_in()
        try:
            return step(*args)
        finally:
            self._step_out(consumers)

    async def arun(self, step: Awaitable[T], *, may_cancel: bool = True) -> T:
        """The task that runs the step is cancelled if the lease is lost meanwhile."""
        canceller = CancelOnLoss(self._state) if may_cancel else None
        self._tracer.put_in()
        consumers = self._step_in()
        try:
            return await step
        except BaseException as error:
            if canceller and canceller.stop(error):
                raise self._state.loss() from None
            raise
        finally:
            self._step_out(consumers)
            self._tracer.take_out()
            if canceller:
                canceller.stop()

    def _step_in(self) -> Scope | None:
        consumers: Scope | None = innermost.get()
        self._scope.runner = current_runner()
        self._scope.go_inside(consumers)
        innermost.set(self._innermost)
        return consumers

    def _step_out(self, consumers: Scope | None) -> None:
        if self._scope.runner is current_runner():  # else the collector is destroying its task
            self._innermost = innermost.get() or self._scope
            innermost.set(consumers)

    def end(self, ending: Ending) -> bool:
        """Returns whether there is a loss to raise. Only the first end counts."""
        self.abandon.detach()
        try:
            return end_here(self._state, ending)
        except BaseException:
            abandon(self._state)
            raise
        finally:
            self._scope.mark_ended()

    async def aend(self, ending: Ending) -> bool:
        """As for an `AsyncScope`, the lease outlasts the ORM calls that the steps have left."""
        self.abandon.detach()
        if not on_event_loop():  # the task is being destroyed, and can't wait for anything
            _abandon(self._scope)
            return False
        if can_end_on_loop(self._state, ending) and not self._tracer.finds_work():
            self._scope.mark_ended()
            return await end_on_loop(self._state, ending)
        task = end_in_orm_thread(self._state, ending)
        task.add_done_callback(lambda task: self._scope.mark_ended())
        return await asyncio.shield(task)

    def loss(self) -> Exception:
        return self._state.loss()


def take_over(scope: Scope) -> Steps | None:
    """Give a call's lease to the work that it has returned. None if it has released the lease.

    The call's own scope re-enters, so that a transaction around the call still keeps the lock.
    """
    state = scope.state
    if not (state and state.running):
        return None
    steps = Steps(scope.lease)
    scope.state = state.reenter()
    return steps


def _abandon(scope: Scope) -> None:
    if state := scope.state:
        abandon(state)
        scope.mark_ended()
