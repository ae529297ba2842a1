"""A scope on an event loop. Two things set it apart from one in a thread.

It cancels its task as soon as the lease is lost, which `cancellation.py` sees to.

And ORM work goes on in its thread after the task that awaited it has been cancelled. So the lease
ends in that thread, behind that work, unless `tracer.py` shows that there is none. The scope stays
open until then, so that the work's writes are guarded and fenced to the last.
"""

from __future__ import annotations

import asyncio
from typing import Any

from ..orm.transaction import Ending
from .cancellation import CancelOnLoss
from .endings import abandon, can_end_on_loop, end_in_orm_thread, end_on_loop
from .scope import Scope
from .state import LeaseState
from .tracer import Tracer


class AsyncScope(Scope):
    __slots__ = ("_canceller", "_is_ending", "_loop", "_tracer", "blocked_callers")

    def __init__(self) -> None:
        super().__init__()
        self.blocked_callers: set[object] = set()  # sync code that began here, and wants its lock
        self._canceller: CancelOnLoss | None = None
        self._is_ending = False  # the ORM's thread is going to end the lease

    def open(self, lease: Any) -> None:
        assert self.state
        self._loop = asyncio.get_running_loop()
        self._tracer = Tracer()
        self._tracer.put_in()
        super().open(lease)
        is_a_block = self.manager is not None
        self._canceller = CancelOnLoss(self.state, may_span_steps=is_a_block)

    async def aexit(self, ending: Ending, error: BaseException | None = None) -> None:
        state = self.state
        if not (state and self._canceller):
            return
        is_our_cancellation = self._canceller.stop(error)
        self._canceller = None
        self._tracer.take_out()
        if self._loop.is_closed():  # the task is being destroyed, and can't wait for anything
            return self.abandon()
        self.step_out()
        # A blocked caller may be occupying the ORM's thread, so the release must not queue there.
        may_have_orm_work = self._tracer.finds_work() and not self.blocked_callers
        if can_end_on_loop(state, ending) and not may_have_orm_work:
            self.mark_ended()
            lost = await end_on_loop(state, ending)
            self.state = None
        else:
            lost = await asyncio.shield(self._end_in_orm_thread(state, ending))
        if lost or is_our_cancellation:
            raise state.loss()

    def abandon(self, block: object = None) -> None:
        state = self.state
        if state and not self._is_ending:
            if self._canceller:
                self._canceller.detach()
            self.state = None
            abandon(state)
            self.mark_ended()

    def _end_in_orm_thread(self, state: LeaseState, ending: Ending) -> asyncio.Task[bool]:
        def close(task: object) -> None:
            self.mark_ended()
            self.state = None

        task = end_in_orm_thread(state, ending, self.began_in_block)
        self._is_ending = True
        task.add_done_callback(close)
        return task
