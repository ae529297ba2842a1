"""The backend's interface, made of the rules, the table and the poller."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from ...conf import Config
from ...contract.info import FoundNames, LockInfo
from ...contract.messages import TIMEOUT, Intent, Outcome, Reply, Request, Slow, TimedOut
from ...contract.report import ServerReport
from ...exceptions import LockUnavailable
from ...history.recorder import History
from ...utils import testruns
from ...utils.clock import monotonic
from .. import retire_backends
from ..base import BaseBackend
from . import health
from .history import DatabaseHistory
from .poller import Poller, Watched, process_row
from .rules import SECOND, Answer, Lock
from .store import Store
from .table import Conflict, Table

_SWEEP_EVERY = 60.0


Step = tuple[Request, Intent]


class DatabaseBackend(BaseBackend):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._store = Store(config, self._begin_test)
        self.history = History(DatabaseHistory(self._store, config.key_prefix), config.history)
        self._poller = Poller(self, self._store, self._sweep)
        self._used_at = self._sweep_at = self._hung_until = 0.0
        self._in_test = self._closed = False

    # Requests.

    async def exchange(
        self, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> list[Outcome]:
        steps = [(request, intent) for request in requests for intent in request.intents]
        for _, intent in steps:
            if intent.state in ("leaving", "resting"):
                self._poller.watched.pop(intent.id, None)
        if monotonic() < self._hung_until and all(map(_can_be_left_to_the_keeper, requests)):
            return [Slow("The database has just failed to answer in time.")] * len(requests)
        try:
            if not all(request.intents for request in requests):  # one is a heartbeat
                self._poller.poll(timeout)
            job = functools.partial(self._decide, steps)
            answers = iter(self._store.run(job, timeout, requests[0].by_keeper) if steps else ())
        except LockUnavailable as error:
            if isinstance(error, TimedOut):
                self._hung_until = monotonic() + TIMEOUT
            return [error] * len(requests)
        self._used_at = monotonic()
        self._poller.start()
        return [self._reply(request, answers) for request in requests]

    def _decide(self, steps: list[Step], table: Table) -> list[Answer]:
        if len(steps) == 1 and (answer := _short_cut(table, *steps[0])):
            return [answer]
        # A write decides one row, so an ask for several names keeps this answer.
        answers = [Answer("apart")] * len(steps)
        positions: dict[str, list[int]] = {}
        for position, (request, intent) in enumerate(steps):
            if request.kind != "ask" or len(request.intents) == 1:
                positions.setdefault(intent.name, []).append(position)

        def apply_rules(lock: Lock) -> None:
            for position in positions[lock.name]:
                answers[position] = _answer(lock, *steps[position])

        self._update(table, positions, apply_rules)
        return answers

    def _update(self, table: Table, names: Collection[str], change: Callable[[Lock], None]) -> None:
        """Change each lock atomically. Each try that fails has let another process through."""
        while names:
            locks = list(table.read(names))
            for lock in locks:
                change(lock)
            changed = [lock for lock in locks if lock.changed]
            written = table.write(changed) if changed else []
            names = {lock.name for lock in changed} - {lock.name for lock in written}
            for lock in written:
                self._poller.notice_write(lock)
                self._record_expiries(lock)

    def _watch(self, request: Request, intent: Intent, answer: Answer) -> None:
        if answer.verdict in ("granted", "queued"):
            self._poller.watch(intent.id, Watched(intent.name, answer.fence))
        elif request.kind == "ask":
            self._poller.watched.pop(intent.id, None)
        elif answer.verdict == "stands" and intent.state == "resting":
            # The database won't forget it, so its process has nothing more to do for it.
            self._poller.tell("adopted", intent.id)
        elif intent.fence and (watched := self._poller.watched.get(intent.id)):
            watched.fence = max(watched.fence, intent.fence)

    def _reply(self, request: Request, answers: Iterator[Answer]) -> Reply:
        """It takes one of the answers for each of the request's intents."""
        verdicts = []
        for intent in request.intents:
            answer = next(answers)
            self._watch(request, intent, answer)
            verdicts.append(answer.verdict)
        if request.kind == "ask":  # all its intents have the same answer
            return Reply(self._poller.subscription, verdicts[:1], answer.fence, answer.holder)
        return Reply(self._poller.subscription, verdicts)

    def _record_expiries(self, lock: Lock) -> None:
        for ticket in lock.expired if lock.name else ():
            self.history.record_expiry(lock.name, ticket.as_holder(lock.now))

    def _sweep(self) -> None:
        """Only a process that takes locks sweeps, so an idle one needs no connection."""
        if self._used_at > self._sweep_at:
            self._sweep_at = monotonic() + _SWEEP_EVERY
            for lock in self._store.run(Table.sweep):
                self._record_expiries(lock)
                self._sweep_at = 0  # there may be more

    # Operators.

    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        return FoundNames(list(filter(wanted, self._store.run_with_retry(Table.names))), True)

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        taken = [lock for lock in self._read(names) if lock.holders]
        processes = self._read({process_row(id_) for lock in taken for id_ in lock.holders})
        heard_at = {row.name: row.written_at / SECOND for row in processes}
        return [
            lock.describe(self.config.alias, lambda id_: heard_at[process_row(id_)])
            for lock in taken
        ]

    def any_taken(self, names: Sequence[str]) -> bool:
        return any(lock.holders for lock in self._read(names))

    def may_be_passed_on(self, name: str, holder_id: str) -> bool:
        [lock] = self._read([name])
        return holder_id not in lock.holders or lock.holders[holder_id].passed_on

    def _read(self, names: Collection[str]) -> list[Lock]:
        return self._store.run_with_retry(lambda table: list(table.read(names))) if names else []

    def force_release(self, name: str, holder_id: str) -> bool:
        revoked: list[bool] = []

        def revoke(lock: Lock) -> None:
            # If only the reply to the first try was lost, the second finds the work done.
            revoked.append(lock.revoke(holder_id) or (any(revoked) and holder_id in lock.revoked))

        self._store.run_with_retry(lambda table: self._update(table, [name], revoke))
        return revoked[-1]

    def examine(self) -> Iterator[ServerReport]:
        database = self._store.open()
        yield ServerReport(database.title, health.examine(database), lambda name: True)

    def close(self) -> None:
        self._closed = True
        self._poller.stop()
        if not self._in_test:  # else the test's end needs it
            self._store.close()

    # A project's tests.

    def _begin_test(self) -> None:
        self._in_test = True
        testruns.between_tests(self._end_test)

    def _end_test(self) -> None:
        """Free our own locks only, in case the tests run on a database that others use."""
        testruns.cancel(self._end_test)
        if self.observer:
            with contextlib.suppress(LockUnavailable):
                for lock in self._read(self.find_names(bool).names):
                    for id_ in lock.holders:
                        if id_.startswith(self.observer.process):
                            self.force_release(lock.name, id_)
        self._in_test = False
        retire_backends(DatabaseBackend)
        if self._closed:
            self.close()


def _can_be_left_to_the_keeper(request: Request) -> bool:
    """A caller that has given up need not sit through more timeouts to withdraw its ticket."""
    never_granted = not any(intent.fence for intent in request.intents)
    return request.kind == "unlock" and never_granted and not request.by_keeper


def _short_cut(table: Table, request: Request, intent: Intent) -> Answer | None:
    """A lock that nobody else wants is taken in one statement, and freed in one."""
    try:
        if request.kind == "ask" and not request.adopts and (fence := table.take_if_empty(intent)):
            return Answer("granted", fence)
        is_plain_unlock = request.kind == "unlock" and intent.fence and not intent.tombstone
        if is_plain_unlock and table.free_if_alone(intent):
            return Answer("freed")
    except Conflict:
        pass
    return None


def _answer(lock: Lock, request: Request, intent: Intent) -> Answer:
    if request.kind == "unlock":
        return lock.unlock(intent)
    if request.kind == "renew":
        return lock.renew(intent)
    if request.adopts:
        return lock.adopt(intent, *request.adopts)
    return lock.ask(intent, request.may_queue)
