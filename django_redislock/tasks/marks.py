"""The mark that says that a task's run is queued, and has not started.

A request is dropped on the strength of a mark, so a wrong one loses work, while a missing one
only costs a run. Three rules keep a mark from being wrong:

- Its sender holds it while it publishes, and hands it over once the queue has the message.
  Only a mark in transit counts, so a publish that fails or is killed misleads nobody.
- The message names it, and the worker removes it before the body starts, or when the delivery
  ends without the body.
- It doesn't count once the backend has forgotten. What a snapshot, a replica or its sender has
  brought back may have been removed since.

A mark lasts until `expires` after the latest time at which its run is due, so its expiry tells
that time. With `max_delay`, each request hands the mark over anew and keeps its expiry. The run
is then due `delay` after the last hand-over, unless the latest time comes first. Both are
measured by the backend's clock.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

from django.db import connections

from ..backends import get_backend
from ..contract.info import HolderInfo
from ..contract.messages import EXCLUSIVE, Terms
from ..core.hold import Hold
from ..core.ports import BLOCKING, run_blocking
from ..core.process import keeper_of
from ..core.ticket import ENDED
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..leases.labels import is_mark, is_retrys_mark, label_for_mark
from ..leases.options import Options
from ..leases.state import LeaseState
from ..names import Names
from ..orm.transaction import SUCCEEDED
from ..utils.clock import monotonic
from ..utils.threads import start_daemon
from .rules import Rules

logger = logging.getLogger("django_redislock")

T = TypeVar("T")

_TTL = 5.0  # while its sender publishes
_PUBLISH_TAKES = 2.0  # another sender that needs longer is not waited for
_LONGEST_PAUSE = 0.1
_PAUSE_IN_OUTAGE = 1.0
_PROOF = "queued"  # no token has it, so resume() can't take a mark
_PLAIN = Options()
_STEP = 0.05  # a burst postpones its run at most once in this time, and by this much more
_SAME_TIME = 1.0  # two runs that are scheduled this close together are one


def mark_name(names: Names, prefix: str, task: str) -> str:
    """`names` are as stored, and `prefix` is their namespace.

    Tasks and tenants that share a lock have a mark each, since none does another's work.
    """
    name = names[0]
    if len(names) > 1:
        name += "+" + hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]
    schema = "" if prefix else _tenants_schema()
    return f"{name}#queued:{task}@{schema}" if schema else f"{name}#queued:{task}"


def _tenants_schema() -> str:
    """The current schema of django-tenants, unless that is the public one."""
    if not (utils := sys.modules.get("django_tenants.utils")):
        return ""
    schema = getattr(connections[utils.get_tenant_database_alias()], "schema_name", "")
    return "" if schema == utils.get_public_schema_name() else schema


class Mark:
    """For one caller. It reports no grant, so it sends no signal and counts in no metric.

    `retry` is the id of the caller's message, if that is one of Celery's retries.
    """

    def __init__(self, name: str, task: str, rules: Rules, retry: str = "") -> None:
        self.name = name
        self._rules = rules
        self._terms = Terms(EXCLUSIVE, _TTL, label_for_mark(task, retry))
        self._backend = get_backend(rules.options.using)
        self._lease: LeaseState | None = None  # of the latest try
        self._replaced: HolderInfo | None = None
        self._asked_at = 0.0

    # The sender's side.

    def publish_once(self, publish: Callable[[], T]) -> T | None:
        """Publish a run that is due after the task's delay, unless one is queued."""
        rules = self._rules
        try:
            if self._take_unless(lambda mark: _counts(mark) and not self._is_too_soon(mark)):
                return None
            if self._replaced and _counts(self._replaced):  # the queued run is only postponed
                self._hand_over((self._replaced.expires_in or 0) - (monotonic() - self._asked_at))
                return None
            result = publish()
            self.queued_for(rules.max_delay or rules.delay)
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
            return _counts(mark) and due_in - _SAME_TIME <= starts_in <= was_to_wait + _SAME_TIME

        try:
            if self._take_unless(will_do):
                return None
            result = publish()
            self.queued_for(starts_in)
            return result
        finally:
            self.let_go()

    # The worker's side.

    def publish_again(self, publish: Callable[[], object], pause: float) -> None:
        """For a run that comes back. Were its mark to lapse, runs would pile up behind it."""

        def will_do(mark: HolderInfo) -> bool:
            lasts = self._latest_start(mark) >= pause - _STEP
            return _counts(mark) and (lasts or self._is_another_retrys(mark))

        try:
            self._take_unless(will_do)
            publish()
            self.queued_for(pause)
        finally:
            self.let_go()

    def due_in(self) -> float:
        """How long later requests have postponed the run for."""
        locks = self._backend.inspect([self.name])
        mark = next((one for lock in locks for one in lock.holders if is_mark(one)), None)
        if not mark or is_retrys_mark(mark):
            return 0
        if not mark.in_transit:  # a sender is postponing it just now
            return _STEP if (mark.held_for or 0) < _PUBLISH_TAKES else 0
        return self._due_in(mark)

    def remove(self) -> None:
        """Raises `LockUnavailable` if it may still be there.

        A retry that is waiting keeps its mark, or each failing run would let one more queue.
        """
        try:
            # Not inspect(), which would not wait for a sender that is putting its mark back.
            while (mark := self._ask()) and not self._is_another_retrys(mark):
                if self._backend.force_release(self.name, mark.id):
                    break  # else a sender has just replaced it
        finally:
            self.let_go()

    def remove_eventually(self) -> None:
        """Through an outage too, which may be the very thing that has ended the run."""
        try:
            self.remove()
        except LockUnavailable as error:
            logger.warning("%r can't be removed for now, and will be later: %s", self.name, error)
            _remover(os.getpid()).put((self, monotonic() + self._rules.expires))

    # The steps of a publish, for one that Celery makes.

    def take(self) -> None:
        self._take_unless(lambda mark: False)

    def queued_for(self, latest_start: float) -> None:
        self._hand_over(latest_start + self._rules.expires)

    def let_go(self) -> None:
        """Hand it over if its run is queued, and else free it."""
        lease, self._lease = self._lease, None
        if lease and lease.holds[0].ticket.state != ENDED:  # as after a try that was turned away
            try:
                run_blocking(lease.end(SUCCEEDED, BLOCKING))
            finally:
                lease.holds[0].forget()  # so that a sender's memory doesn't grow with its marks

    def _take_unless(self, will_do: Callable[[HolderInfo], bool]) -> bool:
        """Returns whether the mark that is there will do. If not, ours replaces it if it can."""
        give_up_at, pause = monotonic() + 2 * _PUBLISH_TAKES, 0.002
        try:
            while (mark := self._ask()) and not will_do(mark):
                if monotonic() > give_up_at:
                    return False
                if mark.in_transit:
                    with contextlib.suppress(LockLost, LockBusy):  # someone was quicker
                        self._take(mark)  # in one step, so that no request comes between
                        self._replaced = mark
                        return False
                elif (mark.held_for or 0) > _PUBLISH_TAKES:
                    self._backend.force_release(self.name, mark.id)
                else:
                    time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
        except LockUnavailable as error:
            logger.warning("%r can't be set, so the task may run once more: %s", self.name, error)
            return False
        return mark is not None

    def _ask(self) -> HolderInfo | None:
        """Take the name if it is free. Returns the mark that is there instead, if it is one."""
        self._asked_at = monotonic()
        try:
            self._take()
        except LockBusy as busy:
            return busy.holder if busy.holder and is_mark(busy.holder) else None
        return None

    def _take(self, replacing: HolderInfo | None = None) -> None:
        self.let_go()
        hold = Hold(keeper_of(self._backend), self.name, self._terms)
        self._lease = LeaseState([hold], _PLAIN)
        adopts = [(replacing.id, _PROOF)] if replacing else ()
        run_blocking(self._lease.take(monotonic(), BLOCKING, adopts))

    def _hand_over(self, within: float) -> None:
        if self._lease:
            self._lease.hand_over_at_end(within, _PROOF)

    def _latest_start(self, mark: HolderInfo) -> float:
        return (mark.expires_in or 0) - self._rules.expires

    def _due_in(self, mark: HolderInfo) -> float:
        return min(self._rules.delay + _STEP - (mark.renewed_ago or 0), self._latest_start(mark))

    def _is_too_soon(self, mark: HolderInfo) -> bool:
        """Whether a request that is made now must postpone the mark's run."""
        if not self._rules.max_delay or is_retrys_mark(mark):
            return False
        return self._due_in(mark) < min(self._rules.delay, self._latest_start(mark))

    def _is_another_retrys(self, mark: HolderInfo) -> bool:
        return is_retrys_mark(mark) and mark.label != self._terms.label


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
