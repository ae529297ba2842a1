"""The worker's side: a run takes its lock, or else comes back later."""

from __future__ import annotations

import contextlib
from typing import Any

from ..backends import get_backend
from ..core.ports import ASYNC, BLOCKING, Port, run_blocking
from ..decorators.call import Args, Call, LockedFunction
from ..exceptions import LockBusy, LockError, LockLost, LockUnavailable
from ..leases.acquire import acquire, give_back
from ..leases.lease import Lease
from ..leases.scope import Scope
from ..names import Names, check_names, in_namespace
from ..orm.transaction import transactions_in_this_thread
from . import deliveries
from .deliveries import PAUSE_IN_OUTAGE, Delivery
from .marks import Mark, mark_name
from .messages import NOTE, Note
from .rules import Rules

_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_GROWTH = 1.1  # so that a pause is about a tenth of the time that the run has waited


class RetryingCall(Call):
    """For `on_busy="retry"`. Outside a queue's worker, it waits and raises as any call does."""

    __slots__ = ("_delivery", "_note")

    def __init__(self, locked: LockedFunction, args: Args, kwargs: dict[str, Any]) -> None:
        super().__init__(locked, args, kwargs)
        delivery, note = deliveries.running(), Note.read(kwargs.pop(NOTE, None))
        self._delivery = delivery if delivery and delivery.is_for(locked) else None
        self._note = self._delivery.note if self._delivery else note

    def run(self) -> Any:
        with self._calling():
            return super().run()

    async def arun(self, work: Any = None) -> Any:
        with self._calling():
            return await super().arun(work)

    async def start(self, scope: Scope, port: Port) -> bool:
        delivery, wait = self._delivery, self.locked.options.wait
        if not (delivery and delivery.message.is_queued):
            await self._take(wait, scope, port)
            return True
        while True:
            reason: LockError | None = None
            try:
                if (pause := await self._due_in(delivery, port)) <= 0:
                    await self._take(wait or 0, scope, port)
                    return True
            except (LockBusy, LockUnavailable, LockLost) as error:
                reason, pause = error, _pause_after(error, delivery.note.returns)
            if not delivery.message.task.can_defer:
                await port.alarm().wait(_SHORTEST_PAUSE)
            if await port.call_in_orm_thread(delivery.send_again, pause):
                delivery.message.step_aside(reason, pause)
                return False
            await port.alarm().wait(min(pause, PAUSE_IN_OUTAGE))

    async def _due_in(self, delivery: Delivery, port: Port) -> float:
        return 0

    async def _take(self, wait: float | None, scope: Scope, port: Port) -> Lease:
        names, locked = await port.call_in_orm_thread(self._stored_names), self.locked
        return await acquire(
            names, locked.options, wait, self.label(), locked.key, port, scope, as_stored=True
        )

    def _stored_names(self) -> Names:
        names = self.locked.names(self.args, self.kwargs)
        return in_namespace(names, get_backend(self.locked.options.using).config)

    def _calling(self) -> contextlib.AbstractContextManager[None]:
        return self._delivery.calling(self.locked) if self._delivery else contextlib.nullcontext()


class UniqueCall(RetryingCall):
    """For `@unique`. It also comes back if requests have postponed it, or it loses its lock."""

    __slots__ = ()
    locked: Rules

    def run(self) -> Any:
        try:
            return super().run()
        except LockLost as error:
            if not run_blocking(self._run_again(error, BLOCKING)):
                raise

    async def arun(self, work: Any = None) -> Any:
        try:
            return await super().arun(work)
        except LockLost as error:
            if not await self._run_again(error, ASYNC):
                raise

    async def _run_again(self, error: LockLost, port: Port) -> bool:
        # An open transaction must roll back, and could take the message with it.
        # The end of the delivery then sends it.
        transactions = await port.call_in_orm_thread(transactions_in_this_thread)
        if transactions or not self._delivery:
            return False
        if sent := await port.call_in_orm_thread(self._delivery.run_again):
            self._delivery.message.step_aside(error, PAUSE_IN_OUTAGE)
        return sent

    async def _due_in(self, delivery: Delivery, port: Port) -> float:
        due_in = await port.call(delivery.due_in)
        if 0 < due_in < _SHORTEST_PAUSE:  # not worth a message
            await port.alarm().wait(due_in)
            due_in = await port.call(delivery.due_in)
        return due_in

    async def _take(self, wait: float | None, scope: Scope, port: Port) -> Lease:
        if not self._delivery:
            if self._note.mark:  # from a worker that sends no signals
                await port.call(Mark(self._note.mark, self.locked.path, self.locked).remove)
            await port.call(deliveries.remove_marks, self.locked)
            return await super()._take(wait, scope, port)
        lease = await super()._take(wait, scope, port)
        try:
            # No sooner, or requests would queue more runs while this one waits for the lock.
            await port.call(self._delivery.start_body, lease)
        except Exception:
            scope.close()
            if scope.state:
                await give_back(scope.state, scope, port)
            raise
        return lease

    def _stored_names(self) -> Names:
        """The sender's, as far as the note has them. What it lacks is filled in."""
        note = self._note
        names = note.names or self.locked.names(self.args, self.kwargs)
        if note.prefix is None:
            stored = in_namespace(names, get_backend(self.locked.options.using).config)
        else:
            stored = check_names([note.prefix + name for name in names])
        if delivery := self._delivery:
            prefix = stored[0].removesuffix(names[0])
            mark = note.mark or mark_name(stored, prefix, delivery.message.task.name)
            delivery.note = delivery.note._replace(mark=mark, prefix=prefix, names=names)
        return stored


def _pause_after(error: LockError, returns: int) -> float:
    """Work that has gone on for long will probably go on for long, and so will a long line."""
    if not (isinstance(error, LockBusy) and (holder := error.holder)):
        pause = PAUSE_IN_OUTAGE
    elif holder.resting:
        pause = holder.expires_in or 0
    else:
        pause = (holder.held_for or 0) / 10
    return min(max(pause, _SHORTEST_PAUSE * _GROWTH ** min(returns, 100)), _LONGEST_PAUSE)
