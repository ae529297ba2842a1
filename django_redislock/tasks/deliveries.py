"""One message's stay in a worker, from the queue's signal that it starts to the one that it ends.

Other decorators, and the queue's own hooks, can end a run before our wrapper is reached, and a
transaction can fail after it has returned. So it is the delivery that answers for the message's
mark, for its run's record and for sending it again. The wrapper, in `runs`, answers for the lock,
and tells the delivery what has happened.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ..core.epoch import SURE_FOR
from ..decorators.call import LockedFunction
from ..exceptions import LockError, LockLost, LockUnavailable
from ..leases.lease import Lease, state_of
from ..names import Args, Kwargs
from ..utils.clock import monotonic
from ..utils.context import context_variable
from .backlog import PAUSE_IN_OUTAGE
from .marks import Mark, Run
from .messages import Message, Note
from .rules import Rules, rules_of
from .twins import RunRecord, TwinAtWork, TwinHasSucceeded

logger = logging.getLogger("django_redislock")

_MOST_LOSSES = 5  # a body that loses its lock every time is itself the cause
_LONGEST_RETRY = 600  # new requests don't wait for a retry that is further off

_running = context_variable("django_redislock_delivery")
_in_any_thread: set[Delivery] = set()  # of `@unique` tasks


def running() -> Delivery | None:
    delivery: Delivery | None = _running.get()
    return delivery if delivery and not delivery.ended else None


@atexit.register
def _end_at_exit() -> None:
    """A worker that can't store a failure, as in its database's outage, exits with no signal."""
    if delivery := running():
        delivery.end(succeeded=False, lock_lost=False)


def remove_marks(rules: Rules) -> None:
    """For a call with no delivery. A decorator may have moved a run out of its worker's thread."""
    for delivery in list(_in_any_thread):
        if delivery.rules is rules:
            delivery.remove_mark()


class Delivery:
    def __init__(self, message: Message) -> None:
        self.message = message
        self.rules = rules_of(message.task.function)
        self.ended = False
        self.after_success: list[Callable[[], None]] = []
        self.next_note = _trusted_part(message)  # for a message that follows this one
        self._standing_mark = message.note.mark  # its name, until we know that it has gone
        self._has_successor = False  # a message is queued that carries on its work
        self._has_twin = self.next_note.spare
        self._record: RunRecord | None = None
        if self.rules and (run := self.next_note.run):
            self._record = RunRecord(self.next_note.mark, run, message.task.name, self.rules)
        self._calls: list[LockedFunction] = []
        self._lease: Lease | None = None  # once the body has started
        self._retry_mark: Mark | None = None  # while Celery publishes a retry
        self._retry_starts_in = 0.0
        self._outer: Delivery | None = None

    def begin(self) -> None:
        self._outer = running()
        _running.set(self)
        if self.rules:
            _in_any_thread.add(self)

    def end(self, succeeded: bool, lock_lost: bool) -> None:
        self.ended = True
        _running.set(self._outer)
        _in_any_thread.discard(self)
        if self._retry_mark:  # its publish has failed
            self._retry_mark.let_go()
        if lock_lost:
            self.requeue_after_loss()
        has_done_its_work = succeeded and not self._has_successor
        if self._record:
            self._record.end(has_done_its_work)
        if has_done_its_work:
            for callback in self.after_success:
                callback()
        if not self._has_successor:
            self.remove_mark()

    def remove_mark(self) -> None:
        """Remove the message's mark, unless the start of its body has done that."""
        if self.rules and self._standing_mark:
            self._mark(self._standing_mark, self.rules).remove_eventually()

    # What the wrapper tells it.

    def is_for(self, locked: LockedFunction) -> bool:
        """Whether a call of this function is the task's run, and no call from its body."""
        inner = inspect.unwrap(self.message.task.function, stop=lambda f: f is locked.function)
        return inner is locked.function and locked not in self._calls

    @contextlib.contextmanager
    def calling(self, locked: LockedFunction) -> Iterator[None]:
        self._calls.append(locked)
        try:
            yield
        finally:
            self._calls.remove(locked)

    def due_in(self) -> float:
        """How long later requests have postponed this run for."""
        rules = self.rules
        may_be_postponed = self._standing_mark and not self.message.retry
        if rules and rules.max_delay and may_be_postponed:
            return self._mark(self._standing_mark, rules).due_in()
        return 0

    def start_body(self, lease: Lease) -> None:
        """Remove the mark. Raises if it may still be there, or if a twin has started first."""
        message = self.message
        if self.rules and self._standing_mark:
            mark = self._mark(self._standing_mark, self.rules)
            try:
                mark.remove(after_look=self._raise_unless_first_twin)
            except TwinHasSucceeded:
                self._standing_mark = ""  # any mark that stands is that of a later run
                raise
        self._standing_mark = ""
        self._lease = lease
        self.next_note = self.next_note.on_its_own()
        if message.is_queued:  # the body may change them, and they may have to be sent again
            message.args = copy.deepcopy(message.args)
            message.kwargs = copy.deepcopy(message.kwargs)

    def _raise_unless_first_twin(self, marked: Run) -> None:
        """Raises `TwinAtWork` or `TwinHasSucceeded`. `marked` is the run that the mark names."""
        if not self._record:
            return
        is_own_mark = marked.id == self.next_note.run
        has_spares = self.next_note.spare or (is_own_mark and marked.spares > 0)
        if is_own_mark and not has_spares:  # as most runs are, so they need no record
            return
        if has_spares:
            self._record.begin()
        else:  # its mark has gone, and a spare may have removed it
            self._record.raise_if_twin_has_started()

    # Coming back.

    def send_again(self, pause: float, after_loss: bool = False) -> bool:
        """False if the queue refuses. This worker then has the only copy, and must keep it."""
        note = self.next_note._replace(returns=self.next_note.returns + 1)
        if after_loss:
            note = note._replace(losses=note.losses + 1)
        try:
            if self.rules and note.mark:
                note = self._send_under_mark(note, pause, self._mark(note.mark, self.rules))
            else:
                self.message.send_again(note, pause)
        except LockLost:  # an enclosing lock's guard, which would refuse each further try too
            raise
        except Exception as error:
            name = self.message.task.name
            logger.warning("Task %s waits, since it can't be sent again: %r", name, error)
            return False
        self._followed_by(note)
        return True

    def _send_under_mark(self, note: Note, pause: float, mark: Mark) -> Note:
        """Returns the note that was sent."""
        try:
            marked = mark.take_to_come_back(pause, note.run)
            if marked.id == note.run:
                self._has_twin |= marked.spares > 0
            elif self._twin_has_started():  # this message may step aside, so it gets no mark
                self._has_twin = True
                mark.let_go()
            elif mark.is_taken:  # later requests will depend on it, so it must run
                note = note.on_its_own()
            self.message.send_again(note, pause)
            mark.keep_at_end(latest_start=pause)
        finally:
            mark.let_go()
        return note

    def _twin_has_started(self) -> bool:
        if self._record and self.next_note.run:
            with contextlib.suppress(LockUnavailable):
                return self._record.exists()
        return False

    def step_aside(self, reason: LockError | None, pause: float) -> NoReturn:
        """Tell the worker that this run has been sent again."""
        has_twin = self._has_twin or isinstance(reason, TwinAtWork)
        self.message.step_aside(reason, pause, has_twin=has_twin)

    def requeue_after_loss(self) -> bool:
        """Publish the message again after `LockLost`. False if that is to stand as the run's end.

        While the queue refuses the message, this blocks, for up to `expires`.
        """
        if not (self.rules and self._deserves_another_run(self.rules)):
            return False
        logger.warning("Task %s has lost its lock, and is queued again.", self.message.task.name)
        give_up_at = monotonic() + self.rules.expires
        while not self.send_again(PAUSE_IN_OUTAGE, after_loss=True):
            if monotonic() >= give_up_at:
                self._lease = None  # or the delivery's end would try for as long again
                return False
            time.sleep(PAUSE_IN_OUTAGE)
        return True

    def _deserves_another_run(self, rules: Rules) -> bool:
        if not (self._lease and self._lease.lost):  # the error was about another lock
            return False
        if self._has_successor or not self.message.can_come_back:
            return False
        max_hold = rules.options.max_hold
        would_overrun_again = max_hold is not None and _worked_for(self._lease) > 0.9 * max_hold
        return not would_overrun_again and self.next_note.losses < _MOST_LOSSES

    # The task's own retry, which Celery publishes.

    def is_call(self, task: str, args: Args, kwargs: Kwargs) -> bool:
        message = self.message
        is_same_task = task == message.task.name
        return is_same_task and list(args) == list(message.args) and kwargs == message.kwargs

    def before_retry(self, starts_in: float) -> None:
        if self.rules and starts_in <= _LONGEST_RETRY:
            task = self.message.task.name
            self._retry_mark = Mark(self.next_note.mark, task, self.rules, retry=self.message.id)
            self._retry_starts_in = max(starts_in, 0)
            self._retry_mark.take()

    def after_retry(self) -> None:
        if mark := self._retry_mark:
            self._retry_mark = None
            mark.keep_at_end(latest_start=self._retry_starts_in)
            mark.let_go()
            self._followed_by(self.next_note)

    def _followed_by(self, note: Note) -> None:
        """From now on, the next message answers for the mark."""
        if note.mark != self._standing_mark:
            self.remove_mark()
        self._has_successor = True
        self._standing_mark = note.mark

    def _mark(self, name: str, rules: Rules) -> Mark:
        return Mark(name, self.message.task.name, rules, retry=self.message.retry)


def _worked_for(lease: Lease) -> float:
    """Not counting an outage at its end, in which the body may only have waited in doubt."""
    ticket = state_of(lease).holds[0].ticket
    in_doubt_from = ticket.session.heard_at + SURE_FOR
    return min(monotonic(), in_doubt_from) - ticket.granted_at


def _trusted_part(message: Message) -> Note:
    note = message.note
    if note.message_key != message.message_key:
        # It is a copy, which may be about another task or other arguments.
        return note.on_its_own()._replace(mark="", names=(), message_key=message.message_key)
    return note.on_its_own() if message.is_broadcast else note
