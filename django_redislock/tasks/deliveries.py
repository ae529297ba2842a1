"""One message's stay in a worker, from the queue's signal that it starts to the one that it ends.

Other decorators, and the queue's own hooks, can end a run before our wrapper is reached, and a
transaction can fail after it has returned. So it is the delivery that answers for the message's
mark and for sending it again, and the wrapper only tells it what has happened.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import inspect
import logging
import time
from collections.abc import Iterator

from ..decorators.call import LockedFunction
from ..exceptions import LockLost
from ..leases.lease import Lease, state_of
from ..utils.clock import monotonic
from ..utils.context import context_variable
from .marks import Mark
from .messages import Args, Kwargs, Message, Note
from .rules import Rules, rules_of

logger = logging.getLogger("django_redislock")

PAUSE_IN_OUTAGE = 2.0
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
        delivery.end(failed=True, lock_lost=False)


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
        self.note = note = message.note  # what a message that follows this one will carry
        if note.message != message.key:  # it may be about another task, or other arguments
            self.note = note._replace(mark="", names=(), message=message.key)
        self._mark_may_stand = bool(note.mark)
        self._has_successor = False  # a message is queued that carries on its work
        self._calls: list[LockedFunction] = []
        self._lease: Lease | None = None
        self._retry_mark: tuple[Mark, float] | None = None
        self._outer: Delivery | None = None

    def begin(self) -> None:
        self._outer = running()
        _running.set(self)
        if self.rules:
            _in_any_thread.add(self)

    def end(self, failed: bool, lock_lost: bool) -> None:
        self.ended = True
        _running.set(self._outer)
        _in_any_thread.discard(self)
        if self._retry_mark:  # its publish has failed
            self._retry_mark[0].let_go()
        if failed and lock_lost and self.run_again():
            return
        if failed or not self._has_successor:
            self.remove_mark()

    def remove_mark(self) -> None:
        """Unless its body has started, and so has removed it."""
        if self.rules and self._mark_may_stand:
            self._mark(self.message.note.mark, self.rules).remove_eventually()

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
        message, rules = self.message, self.rules
        if not (rules and rules.max_delay and self._mark_may_stand and not message.retry):
            return 0
        return self._mark(message.note.mark, rules).due_in()

    def start_body(self, lease: Lease) -> None:
        """Raises `LockUnavailable` if the mark may still be there."""
        message = self.message
        if self.rules and self._mark_may_stand:
            self._mark(message.note.mark, self.rules).remove()
        self._mark_may_stand, self._lease = False, lease
        if message.is_queued:  # the body may change them, and they may have to be sent again
            message.args, message.kwargs = copy.deepcopy((message.args, message.kwargs))

    # Coming back.

    def send_again(self, pause: float, after_loss: bool = False) -> bool:
        """False if the queue refuses. This worker then has the only copy, and must keep it."""
        message, note = self.message, self.note
        note = note._replace(returns=note.returns + 1, losses=note.losses + after_loss)
        try:
            if self.rules and note.mark:
                mark = self._mark(note.mark, self.rules)
                mark.publish_again(lambda: message.send_again(note, pause), pause)
            else:
                message.send_again(note, pause)
        except LockLost:  # an enclosing lock's guard, which would refuse each further try too
            raise
        except Exception as error:
            name = message.task.name
            logger.warning("Task %s waits, since it can't be sent again: %r", name, error)
            return False
        self._followed_by(note)
        return True

    def run_again(self) -> bool:
        """After `LockLost`. False if that is to stand as the run's end."""
        if not (self.rules and self.message.is_queued and self._lease and self._lease.lost):
            return False
        max_hold = self.rules.options.max_hold
        held_for = monotonic() - state_of(self._lease).holds[0].ticket.granted_at
        overran = max_hold and held_for > 0.9 * max_hold  # as it would again
        if overran or self._has_successor or self.note.losses >= _MOST_LOSSES:
            return False
        logger.warning("Task %s has lost its lock, and is queued again.", self.message.task.name)
        give_up_at = monotonic() + self.rules.expires
        while not self.send_again(PAUSE_IN_OUTAGE, after_loss=True):
            if monotonic() >= give_up_at:
                self._lease = None  # or the delivery's end would try for as long again
                return False
            time.sleep(PAUSE_IN_OUTAGE)
        return True

    # The task's own retry, which Celery publishes.

    def is_call(self, task: str, args: Args, kwargs: Kwargs) -> bool:
        message = self.message
        return (task, list(args), kwargs) == (message.task.name, list(message.args), message.kwargs)

    def before_retry(self, starts_in: float) -> None:
        if self.rules and starts_in <= _LONGEST_RETRY:
            mark = Mark(self.note.mark, self.message.task.name, self.rules, self.message.id)
            self._retry_mark = mark, max(starts_in, 0)
            mark.take()

    def after_retry(self) -> None:
        if self._retry_mark:
            (mark, starts_in), self._retry_mark = self._retry_mark, None
            mark.queued_for(starts_in)
            mark.let_go()
            self._followed_by(self.note)

    def _followed_by(self, note: Note) -> None:
        """The next message answers for its mark, unless a rollback takes that message back."""
        if note.mark != self.message.note.mark:
            self.remove_mark()
        self.message.note = note
        self._has_successor, self._mark_may_stand = True, bool(note.mark)

    def _mark(self, name: str, rules: Rules) -> Mark:
        return Mark(name, self.message.task.name, rules, self.message.retry)
