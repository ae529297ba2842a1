"""The mark that says that a task's run is queued, and has not started.

A request is dropped on the strength of a mark, so a wrong one loses work, while a missing one
only costs a run. Four rules keep a mark from being wrong:

- Its sender holds it while it publishes, and hands it over once the queue has the message.
  Only a mark in transit counts, so a publish that fails or is killed misleads nobody.
- The message names it, and the worker removes it before the body starts, or when the delivery
  ends without the body.
- It doesn't count once the backend has forgotten. What a snapshot, a replica or its sender has
  brought back may have been removed since.
- A request that finds its run late sends a spare message, as `twins` explains.

A mark stores no time. It lasts until `expires` after the latest time at which its run is due, so
its expiry tells that time. With `max_delay`, each request hands the mark over anew and keeps its
expiry. The run is then due `delay` after the last hand-over, unless the latest time comes first.
Both are measured by the backend's clock.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import time
import uuid
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from ..contract.info import HolderInfo
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..leases.labels import is_mark, is_retrys_mark, label_for_mark
from ..utils.clock import monotonic
from ..utils.threads import start_daemon
from .claims import Claim
from .rules import Rules

logger = logging.getLogger("django_redislock")

T = TypeVar("T")

LATE_AFTER = 15.0  # and twice as long after each spare, so that a deep queue gets few of them
_PUBLISH_TAKES = 2.0  # another sender that needs longer is not waited for
_FIRST_PAUSE = 0.004
_LONGEST_PAUSE = 0.1
_PAUSE_IN_OUTAGE = 1.0
_STEP = 0.05  # a burst postpones its run at most once in this time, and by this much more
_SAME_TIME = 1.0  # two runs that are scheduled this close together are one
_LONGEST_TASK_NAME = 120  # in a label, which must keep its ending
_RUN_IN_LABEL = re.compile(r"\[([0-9a-f-]{36})\](?:, sent (\d+) times)?$")


class Run(NamedTuple):
    """The run that a mark stands for, as its label tells it. Not every mark names one."""

    id: str = ""
    spares: int = 0

    @classmethod
    def new(cls) -> Run:
        return cls(str(uuid.uuid4()))

    @classmethod
    def of(cls, mark: HolderInfo | None) -> Run:
        if not mark or mark.restored:
            return cls()
        if match := _RUN_IN_LABEL.search(mark.label or ""):
            return cls(match[1], spares=int(match[2] or 1) - 1)
        return cls()

    def label(self, task: str) -> str:
        label = f"{label_for_mark(task[:_LONGEST_TASK_NAME])}[{self.id}]"
        return f"{label}, sent {self.spares + 1} times" if self.spares else label


class _Found(NamedTuple):
    """What a caller met under the mark's name. Unless that will do, the caller publishes."""

    mark: HolderInfo | None  # one that will do, or that the caller's own has replaced
    will_do: bool


class Mark:
    """For one caller. `retry` is the id of its message, if that is one of Celery's retries."""

    def __init__(self, name: str, task: str, rules: Rules, retry: str = "") -> None:
        self.name = name
        self._task = task
        self._rules = rules
        self._plain_label = label_for_mark(task, retry)  # for a mark that names no run
        self._claim = Claim(name, rules.options.using)
        self._asked_at = 0.0

    # The sender's side.

    def publish_once(self, publish: Callable[[Run], T]) -> T | None:
        """Publish a run that is due after the task's delay, unless one is queued and on time."""
        rules = self._rules
        new_run = Run.new()

        def will_do(mark: HolderInfo) -> bool:
            return _counts(mark) and not self._is_late(mark) and not self._is_too_soon(mark)

        def run_after(mark: HolderInfo | None) -> Run:
            if not (mark and _counts(mark)):
                return new_run
            queued = Run.of(mark)
            spares = queued.spares + 1 if self._is_late(mark) else queued.spares
            return Run(queued.id or new_run.id, spares)

        try:
            found = self._take_unless(will_do, lambda mark: run_after(mark).label(self._task))
            if found.will_do:
                return None
            replaced = found.mark
            if replaced and _counts(replaced) and not self._is_late(replaced):
                # Its run is only postponed, so ours keeps its expiry.
                since_then = monotonic() - self._asked_at
                self._claim.hand_over_at_end((replaced.expires_in or 0) - since_then)
                return None
            # With no mark of ours, as in an outage, publish all the same.
            run = run_after(replaced)
            result = publish(run)
            self.keep_at_end(latest_start=0 if run.spares else (rules.max_delay or rules.delay))
            return result
        finally:
            self.let_go()

    def publish_for(self, publish: Callable[[], T], starts_in: float) -> T | None:
        """Publish a run for a time that its sender has chosen.

        A queued run will do if it is due no later, and was asked to wait no less.
        """

        def will_do(mark: HolderInfo) -> bool:
            due_in = self._latest_start(mark)
            was_to_wait = due_in + (mark.renewed_ago or 0)
            fits = due_in - _SAME_TIME <= starts_in <= was_to_wait + _SAME_TIME
            return _counts(mark) and fits and due_in > -LATE_AFTER

        try:
            if self._take_unless(will_do).will_do:
                return None
            result = publish()
            self.keep_at_end(latest_start=starts_in)
            return result
        finally:
            self.let_go()

    # The worker's side.

    def due_in(self) -> float:
        """How long later requests have postponed the run for."""
        mark = self._claim.holder()
        if not mark or not is_mark(mark) or is_retrys_mark(mark):
            return 0
        if not mark.in_transit:
            is_being_postponed = (mark.held_for or 0) < _PUBLISH_TAKES
            return _STEP if is_being_postponed else 0
        return self._due_in(mark)

    def remove(self, after_look: Callable[[Run], None] = lambda run: None) -> None:
        """Raises `LockUnavailable` if it may still be there.

        `after_look` is called after each look at the name, with the mark's run, or with an empty
        one if there is no mark. It may raise to leave the mark.

        A retry that is waiting keeps its mark, or each failing run would let one more queue.
        """
        try:
            while True:
                # Not inspect(), which would not wait for a sender that is putting its mark back.
                mark = self._ask(self._plain_label)
                after_look(Run.of(mark))
                if not mark or self._is_another_retrys(mark):
                    return
                if self._claim.backend.force_release(self.name, mark.id):
                    return  # else a sender has just replaced it
        finally:
            self.let_go()

    def remove_eventually(self) -> None:
        """Through an outage too, which may be the very thing that has ended the run."""
        try:
            self.remove()
        except LockUnavailable as error:
            logger.warning("%r can't be removed for now, and will be later: %s", self.name, error)
            give_up_at = monotonic() + self._rules.expires
            _remover(os.getpid()).put((self, give_up_at))

    # The steps of a worker's publish: take the mark, publish, `keep_at_end()` and `let_go()`.

    def take(self) -> None:
        """For one of Celery's retries."""
        self._take_unless(lambda mark: False)

    def take_to_come_back(self, pause: float, run_id: str) -> Run:
        """Take the mark, unless it will outlast the pause as it is.

        Were it to lapse, runs would pile up behind the one that comes back.
        Returns the run of the mark that was there. Ours goes on naming it if it is the caller's.
        """

        def will_do(mark: HolderInfo) -> bool:
            lasts = self._latest_start(mark) >= pause - _STEP
            return _counts(mark) and (lasts or self._is_another_retrys(mark))

        def label_after(mark: HolderInfo | None) -> str:
            run = Run.of(mark)
            return run.label(self._task) if run_id and run.id == run_id else self._plain_label

        return Run.of(self._take_unless(will_do, label_after).mark)

    @property
    def is_taken(self) -> bool:
        return self._claim.is_taken

    def keep_at_end(self, *, latest_start: float) -> None:
        """Have `let_go()` leave the mark, for a run that is due within that many seconds."""
        self._claim.hand_over_at_end(latest_start + self._rules.expires)

    def let_go(self) -> None:
        """Hand it over after `keep_at_end()`, and else free it."""
        self._claim.let_go()

    def _take_unless(
        self,
        will_do: Callable[[HolderInfo], bool],
        label_after: Callable[[HolderInfo | None], str] | None = None,
    ) -> _Found:
        """Set a mark of ours, in place of any that is there, unless that one will do.

        If ours can't be set, as in an outage, the answer is the same as if there was no mark.
        """
        label_after = label_after or (lambda mark: self._plain_label)
        give_up_at = monotonic() + 2 * _PUBLISH_TAKES
        pause = _FIRST_PAUSE
        try:
            while mark := self._ask(label_after(None)):
                if will_do(mark):
                    return _Found(mark, will_do=True)
                if monotonic() > give_up_at:
                    break
                if mark.in_transit:
                    with contextlib.suppress(LockLost, LockBusy):  # someone was quicker
                        # In one step, so that no request comes between.
                        self._claim.take(label_after(mark), replacing=mark.id)
                        return _Found(mark, will_do=False)
                elif (mark.held_for or 0) > _PUBLISH_TAKES:
                    self._claim.backend.force_release(self.name, mark.id)
                else:
                    time.sleep(pause)
                    pause = min(pause * 2, _LONGEST_PAUSE)
        except LockUnavailable as error:
            logger.warning("%r can't be set, so the task may run once more: %s", self.name, error)
        return _Found(None, will_do=False)

    def _ask(self, label: str) -> HolderInfo | None:
        """Take the name if it is free. Returns the mark that is there instead, if it is one."""
        self._asked_at = monotonic()
        try:
            self._claim.take(label)
        except LockBusy as busy:
            if busy.holder and is_mark(busy.holder):
                return busy.holder
        return None

    # What a mark's times say.

    def _latest_start(self, mark: HolderInfo) -> float:
        return (mark.expires_in or 0) - self._rules.expires

    def _due_in(self, mark: HolderInfo) -> float:
        after_last_request = self._rules.delay + _STEP - (mark.renewed_ago or 0)
        return min(after_last_request, self._latest_start(mark))

    def _is_late(self, mark: HolderInfo) -> bool:
        rules = self._rules
        spares = Run.of(mark).spares
        if -self._latest_start(mark) > LATE_AFTER * 2.0**spares:
            return True
        if spares or not rules.max_delay or is_retrys_mark(mark):
            return False
        # Requests that each find it overdue would else postpone a stuck run until `max_delay`.
        is_overdue = self._due_in(mark) < -_SAME_TIME
        since_first_request = rules.max_delay - self._latest_start(mark)
        return is_overdue and since_first_request > rules.delay + LATE_AFTER

    def _is_too_soon(self, mark: HolderInfo) -> bool:
        """Whether a request that is made now must postpone the mark's run."""
        if not self._rules.max_delay or is_retrys_mark(mark):
            return False
        return self._due_in(mark) < min(self._rules.delay, self._latest_start(mark))

    def _is_another_retrys(self, mark: HolderInfo) -> bool:
        return is_retrys_mark(mark) and mark.label != self._plain_label


def _counts(mark: HolderInfo) -> bool:
    return mark.in_transit and not mark.restored


@functools.cache
def _remover(pid: int) -> SimpleQueue[tuple[Mark, float]]:
    """This process's queue of marks that are still to be removed, each with its expiry."""
    marks: SimpleQueue[tuple[Mark, float]] = SimpleQueue()

    def run() -> None:
        while True:
            mark, expires_at = marks.get()
            try:
                if monotonic() < expires_at:
                    mark.remove()
            except LockUnavailable:
                marks.put((mark, expires_at))
                time.sleep(_PAUSE_IN_OUTAGE)

    start_daemon("marks", run)
    return marks
