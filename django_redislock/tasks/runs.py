"""The worker's side: a run takes its lock, or else comes back later.

Each class here is a call of a decorated function that may be a task's. If it is, `deliveries` has
a `Delivery` for it, which sends the message again. If not, it acts as any locked call does.
"""

from __future__ import annotations

import contextlib
from typing import Any

from ..backends import get_backend
from ..core.ports import ASYNC, BLOCKING, Port, run_blocking
from ..decorators.call import Call, LockedFunction
from ..decorators.wrappers import wrap
from ..exceptions import LockBusy, LockError, LockLost, LockUnavailable
from ..leases.acquire import LeaseRequest, withdraw
from ..leases.lease import Lease
from ..leases.scope import Scope
from ..names import Args, Names, check_names, in_namespace
from ..orm.transaction import transactions_in_this_thread
from . import deliveries
from .backlog import LONGEST_PAUSE, PAUSE_IN_OUTAGE, patience_for, pause_after, take_place_in_line
from .deliveries import Delivery
from .marks import Mark
from .merging import mark_name, variant_of
from .messages import NOTE, Note
from .queues import refuse_a_run_on_old_celery, watch_queues
from .rules import MAY_COME_BACK, Rules
from .twins import SecondDelivery, TwinAtWork, TwinHasSucceeded

_SHORTEST_PAUSE = 0.5  # that is worth a message


def wrap_for_queues(locked: LockedFunction) -> Any:
    """The wrapper of a function whose message may have to come back, if it is a task."""
    watch_queues()
    if isinstance(locked, Rules):
        wrapper = wrap(locked, UniqueCall)
    elif locked.options.on_busy == "retry":
        wrapper = wrap(locked, RetryingCall)
    else:
        wrapper = wrap(locked, SkippingCall)
    setattr(wrapper, MAY_COME_BACK, True)
    return wrapper


async def _step_aside_or_pause(
    delivery: Delivery, reason: LockError | None, pause: float, port: Port
) -> None:
    """Send the message again, and raise to end its delivery.

    Only if it can't be sent does this return, after a short pause, for the caller to try again.
    """
    pause = max(pause, _SHORTEST_PAUSE)
    if delivery.message.can_come_back:
        if not delivery.message.task.can_defer:
            await port.alarm().wait(_SHORTEST_PAUSE)
        if await port.call_in_orm_thread(delivery.send_again, pause):
            delivery.step_aside(reason, pause)
    await port.alarm().wait(min(pause, PAUSE_IN_OUTAGE))


class SkippingCall(Call):
    """For `on_busy="skip"` or a callable.

    A broker can deliver a task again while it runs. If the copy skipped, it would store a success,
    and a chain would go on, before the work was done. So it comes back later, and then runs only
    if the first delivery has not succeeded.
    """

    __slots__ = ()

    async def start(self, scope: Scope, port: Port) -> bool:
        delivery = self._delivery()
        if not delivery:
            return await super().start(scope, port)
        message = delivery.message
        second = SecondDelivery(message.message_key, message.task.name, self.locked.options.using)
        if delivery.next_note.returns and await port.call(second.is_needless):
            message.leave_to_twin()
        while True:
            try:
                has_lock = await super().start(scope, port)
            except TwinAtWork as busy:
                await port.call(second.announce)
                pause = pause_after(busy, delivery.next_note.returns)
                await _step_aside_or_pause(delivery, busy, pause, port)  # normally raises
                continue
            if has_lock:
                delivery.after_success.append(second.tell_of_success)
            return has_lock

    async def when_busy(self, busy: LockBusy, port: Port) -> None:
        if self._delivery() and await self._is_held_by_twin(busy, port):
            raise TwinAtWork(str(busy), name=busy.name, holder=busy.holder)
        await super().when_busy(busy, port)

    def _delivery(self) -> Delivery | None:
        """Only under Celery does a message have a key, and a holder's label the task's id."""
        delivery = deliveries.running()
        if not (delivery and delivery.is_for(self.locked)):
            return None
        return delivery if delivery.message.message_key and delivery.message.can_come_back else None

    async def _is_held_by_twin(self, busy: LockBusy, port: Port) -> bool:
        """A holder that rests has succeeded, so a skip for it claims nothing too soon."""
        holders = [busy.holder] if busy.holder else []
        is_semaphore = self.locked.options.mode.isdigit()
        if is_semaphore and busy.name:  # the error names only one of its holders
            locks = await port.call(get_backend(self.locked.options.using).inspect, [busy.name])
            holders += [holder for lock in locks for holder in lock.holders]
        label = self.label()
        return any(holder.label == label and not holder.resting for holder in holders)


class RetryingCall(Call):
    """For `on_busy="retry"`."""

    __slots__ = ("_delivery", "_note")

    def __init__(self, locked: LockedFunction, args: Args, kwargs: dict[str, Any]) -> None:
        super().__init__(locked, args, kwargs)
        self._note = Note.read(kwargs.pop(NOTE, None))
        self._delivery: Delivery | None = None
        delivery = deliveries.running()
        if delivery and delivery.is_for(locked):
            self._delivery = delivery
            self._note = delivery.next_note
        else:
            refuse_a_run_on_old_celery(locked.function)

    def run(self) -> Any:
        with self._calling():
            return super().run()

    async def arun(self, work: Any = None) -> Any:
        with self._calling():
            return await super().arun(work)

    async def start(self, scope: Scope, port: Port) -> bool:
        delivery = self._delivery
        if not (delivery and delivery.message.is_queued):
            await self._take(self.locked.options.wait, scope, port)
            return True
        while True:
            reason: LockError | None = None
            try:
                pause = await self._due_in(delivery, port)
                if pause <= 0:
                    await self._take_in_turn(delivery, scope, port)
                    return True
            except TwinHasSucceeded:
                delivery.message.leave_to_twin()
                return False
            except (LockBusy, LockUnavailable, LockLost) as error:
                reason = error
                pause = pause_after(error, delivery.next_note.returns)
            await _step_aside_or_pause(delivery, reason, pause, port)  # normally raises

    async def _due_in(self, delivery: Delivery, port: Port) -> float:
        return 0

    async def _take_in_turn(self, delivery: Delivery, scope: Scope, port: Port) -> Lease:
        """Unless `wait` says otherwise, one task for each name stands in line: see `backlog`."""
        options = self.locked.options
        if delivery.message.is_broadcast:  # it can't come back
            return await self._take(LONGEST_PAUSE, scope, port)
        if options.wait is not None:
            return await self._take(options.wait, scope, port)
        try:
            return await self._take(0, scope, port)
        except TwinAtWork:
            raise
        except LockBusy as busy:
            patience = patience_for(
                busy.holder, delivery.next_note.returns, delivery.message.time_limit
            )
            if not (patience and busy.name):
                raise
            place = await port.call(take_place_in_line, busy.name, options.using, self.label())
            if not place:
                raise
        try:
            return await self._take(patience, scope, port)
        finally:
            await port.call(place.let_go)

    async def _take(self, wait: float | None, scope: Scope, port: Port) -> Lease:
        locked = self.locked
        names = await port.call_in_orm_thread(self._settle_names)
        request = LeaseRequest(
            names, locked.options, wait=wait, label=self.label(), key=locked.key, has_namespace=True
        )
        return await request.acquire(port, scope)

    def _settle_names(self) -> Names:
        """Returns them as they are stored."""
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
            run_blocking(self._step_aside_after_loss(error, BLOCKING))
            raise

    async def arun(self, work: Any = None) -> Any:
        try:
            return await super().arun(work)
        except LockLost as error:
            await self._step_aside_after_loss(error, ASYNC)
            raise

    async def _step_aside_after_loss(self, error: LockLost, port: Port) -> None:
        """Send the message again, and raise to end its delivery. Returns if the loss stands."""
        # An open transaction must roll back, and could take the message with it.
        # The end of the delivery then sends it.
        transactions = await port.call_in_orm_thread(transactions_in_this_thread)
        if transactions or not self._delivery:
            return
        if await port.call_in_orm_thread(self._delivery.requeue_after_loss):
            self._delivery.step_aside(error, PAUSE_IN_OUTAGE)

    async def _due_in(self, delivery: Delivery, port: Port) -> float:
        due_in = await port.call(delivery.due_in)
        if 0 < due_in < _SHORTEST_PAUSE:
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
            await withdraw(scope, port)
            raise
        return lease

    def _settle_names(self) -> Names:
        """They are the sender's, as far as the note has them.

        What it lacks is worked out here, and written into the note for a message that follows.
        """
        note = self._note
        names = note.names or self.locked.names(self.args, self.kwargs)
        if note.prefix is None:
            stored = in_namespace(names, get_backend(self.locked.options.using).config)
        else:
            stored = check_names([note.prefix + name for name in names])
        if delivery := self._delivery:
            prefix = stored[0].removesuffix(names[0])
            mark = note.mark or self._mark_name(stored, prefix, delivery)
            delivery.next_note = delivery.next_note._replace(mark=mark, prefix=prefix, names=names)
        return stored

    def _mark_name(self, stored: Names, prefix: str, delivery: Delivery) -> str:
        """For a message that was sent without a mark. Once it comes back, requests can merge."""
        if delivery.message.may_have_unknown_options():  # those requests would share its fate
            return ""
        task = delivery.message.task
        unnamed = self.locked.unnamed_arguments(
            self.args, self.kwargs, implicit=len(task.implicit_args)
        )
        return mark_name(stored, prefix, task.name, variant_of(unnamed, task.chosen_options()))
