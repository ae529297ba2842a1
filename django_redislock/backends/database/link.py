"""One process's way to the locks' tables: it turns requests into jobs, and answers into replies.

It has no threads and no sockets. Whoever drives it runs its jobs, and its poller when that is due.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...contract.messages import (
    TIMEOUT,
    Down,
    Epoch,
    Observer,
    Outcome,
    Reply,
    Request,
    Slow,
    TimedOut,
)
from ...exceptions import LockUnavailable
from .exchange import Exchange, Step
from .poller import Held, Poller, Run
from .rules import Lock
from .table import Table
from .tickets import SECOND

_MOST_WITNESSES = 100  # the epoch shows a failover, and the poller looks at every holder


class _Findings(NamedTuple):
    """What a job has found, beside its steps' answers."""

    epoch: Epoch | None = None  # unless it took a short cut
    missing: Sequence[str] = ()  # of a heartbeat's witnesses


class Link:
    def __init__(
        self,
        run: Run,
        observer: Observer,
        clock: Callable[[], float],
        wake_poller: Callable[[], None],
        on_write: Callable[[Lock], None],
        address: str,
    ) -> None:
        self.poller = Poller(run, observer, clock, wake_poller)
        self._run = run
        self._process = observer.process
        self._clock = clock
        self._on_write = on_write
        self._address = address
        self._hung_until = -math.inf
        self._crowded_name = ""  # that of the latest newcomer, if it had to queue

    def exchange(self, requests: Sequence[Request], timeout: float) -> list[Outcome]:
        steps = {one: [Step(one, intent) for intent in one.intents] for one in requests}
        all_steps = [step for some in steps.values() for step in some]
        for step in all_steps:
            if step.intent.state in ("leaving", "resting", "expiring"):
                self.poller.forget(step.intent.id)
        if self._clock() < self._hung_until and all(map(_can_be_left_to_the_keeper, requests)):
            return [Slow("The database has just failed to answer in time.")] * len(requests)
        job = functools.partial(self._carry_out, requests, all_steps)
        try:
            findings = self._run(job, timeout, urgent=requests[0].by_keeper)
        except LockUnavailable as error:
            if isinstance(error, TimedOut):
                self._hung_until = self._clock() + TIMEOUT
            elif isinstance(error, Down):
                error.address = self._address
            return [error] * len(requests)
        return [self._reply(request, steps[request], findings) for request in requests]

    # The job. It may go on after its caller has given up, so it must not change what is watched.

    def _carry_out(self, requests: Sequence[Request], steps: list[Step], table: Table) -> _Findings:
        exchange = Exchange(table, self._process, self._notice_write)
        if len(requests) == 1 and steps and not self._will_have_to_queue(steps[0]):
            exchange.try_short_cut(steps, self.poller.waiting)
            for step in steps:
                if step.answer and step.answer.verdict == "freed":
                    self.poller.notice_release(step.intent.name)
            steps = [step for step in steps if not step.answer]
            if not steps:
                return _Findings()
        witnesses = [id_ for one in requests for id_, _ in one.witnesses[:_MOST_WITNESSES]]
        if steps:
            exchange.carry_out(steps)
        missing = self._find_missing(table, witnesses) if witnesses or not steps else ()
        return _Findings(self._epoch_of(table), missing)

    def _will_have_to_queue(self, step: Step) -> bool:
        """Probably, so that a short cut would be a statement lost."""
        is_newcomer = step.request.kind == "ask" and step.intent.id not in self.poller.waiting
        return is_newcomer and step.intent.name == self._crowded_name

    def _notice_write(self, lock: Lock) -> None:
        self.poller.notice_write(lock)
        self._on_write(lock)

    def _find_missing(self, table: Table, ids: Sequence[str]) -> list[str]:
        names = {id_: held.name for id_ in ids if (held := self.poller.held.get(id_))}
        locks = {lock.name: lock for lock in table.read(dict.fromkeys(names.values()))}
        return [id_ for id_ in ids if id_ not in names or id_ not in locks[names[id_]].holders]

    def _epoch_of(self, table: Table) -> Epoch:
        stored = table.epoch
        assert stored
        age = max(table.time - stored.id, 0) / SECOND
        return Epoch(
            id=stored.id,
            server=str(stored.id),  # an epoch is bound to its server
            address=self._address,
            began=self._clock() - age,
            previous=stored.previous,
            # A restart keeps the rows too, so all that came since the previous epoch is known.
            server_started=-math.inf,
            announced=False,
        )

    # Replies.

    def _reply(self, request: Request, steps: Sequence[Step], findings: _Findings) -> Reply:
        reply = Reply(self.poller.subscription)
        if findings.epoch and findings.epoch.id != request.epoch.id:
            reply.epoch = findings.epoch
            return reply
        for step in steps:
            self._watch(step)
        answers = [step.answer for step in steps if step.answer]
        if request.kind == "ask":  # all its intents have the same answer
            reply.verdicts = [answers[0].verdict]
            reply.fence = answers[0].fence
            reply.holder = answers[0].holder
        else:
            reply.verdicts = [answer.verdict for answer in answers]
            reply.missing = findings.missing
        return reply

    def _watch(self, step: Step) -> None:
        assert step.answer
        poller = self.poller
        intent = step.intent
        verdict = step.answer.verdict
        epoch_id = step.request.epoch.id
        if step.request.kind == "ask" and intent.id not in poller.waiting:
            self._crowded_name = intent.name if verdict == "queued" else ""
        if verdict == "granted":
            poller.watch_holder(intent.id, Held(intent.name, step.answer.fence, epoch_id))
        elif verdict in ("queued", "recovering"):
            poller.watch_waiter(intent.id, intent.name, step.answer.is_next)
        elif step.request.kind == "ask":
            poller.forget(intent.id)
        elif verdict != "stands":
            return
        elif intent.state == "resting" and not epoch_id:
            # Nothing can make this store forget it, so its process has no more to do for it.
            poller.tell("adopted", intent.id)
        elif intent.state == "resting":
            held = Held(intent.name, intent.fence, epoch_id, is_resting=True)
            poller.watch_holder(intent.id, held)
        elif renewed := poller.held.get(intent.id):
            renewed.fence = max(renewed.fence, intent.fence)
            renewed.epoch_id = epoch_id


def _can_be_left_to_the_keeper(request: Request) -> bool:
    """A caller that has given up need not sit through more timeouts to withdraw its ticket."""
    never_granted = not any(intent.fence for intent in request.intents)
    return request.kind == "unlock" and never_granted and not request.by_keeper
