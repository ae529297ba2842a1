"""The backend's interface. It gives the link a store to run its jobs, and its poller a thread."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence

from ...conf import Config
from ...contract.info import FoundNames, LockInfo
from ...contract.messages import TIMEOUT, Outcome, Request, Unreachable
from ...contract.report import ServerReport
from ...exceptions import LockUnavailable
from ...history.recorder import History
from ...utils import testruns
from ...utils.batches import batches
from ...utils.clock import monotonic
from ...utils.threads import Daemon, NoThread, ThreadAlarm
from .. import retire_backends
from ..base import BaseBackend
from . import health
from .exchange import Exchange
from .history import DatabaseHistory
from .link import Link
from .poller import PAUSE_FOR_HOLDERS, process_row
from .rules import Lock
from .store import Store
from .table import BATCH, Table

logger = logging.getLogger("django_redislock")

_SWEEP_EVERY = 60.0


class DatabaseBackend(BaseBackend):
    most_names_in_an_ask = BATCH  # unlike on Redis, a long request holds nobody else up

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._store = Store(config, on_test_run=self._begin_test, on_hint=self._hear_hint)
        self.history = History(DatabaseHistory(self._store, config.key_prefix), config.history)
        self._link: Link | None = None  # from the first exchange on
        self._poller_alarm = ThreadAlarm()
        self._poller_thread = Daemon("poller", self._run_poller)
        self._used_at = 0.0
        self._sweep_at = 0.0
        self._in_test = False
        self._closed = False

    # Requests.

    async def exchange(
        self, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> list[Outcome]:
        link = self._link or self._make_link()
        try:
            self._poller_thread.start()  # first, so that no holder goes without
        except NoThread as error:
            return [Unreachable(str(error))] * len(requests)
        outcomes = link.exchange(requests, timeout)
        self._used_at = monotonic()
        return outcomes

    def _make_link(self) -> Link:
        assert self.observer  # it is attached before the first exchange
        link = Link(
            run=self._store.run,
            observer=self.observer,
            clock=monotonic,
            wake_poller=self._poller_alarm.ring,
            on_write=self._record_expiries,
            address=self.config.database,
        )
        with self._attached:
            self._link = self._link or link
        return self._link

    def _hear_hint(self, ticket_id: str) -> None:
        if self._link:
            self._link.poller.hear_hint(ticket_id)

    def _record_expiries(self, lock: Lock) -> None:
        for ticket in lock.expired if lock.name else ():
            self.history.record_expiry(lock.name, ticket.as_holder(lock.now))

    # The poller's thread.

    def _run_poller(self) -> None:
        assert self._link
        poller = self._link.poller
        while True:
            self._poller_alarm.wait(min(poller.due_at - monotonic(), PAUSE_FOR_HOLDERS))
            if self._closed:
                return
            try:
                poller.poll()
                self._sweep()
            except LockUnavailable as error:  # the keeper warns of it
                logger.debug("Polling for locks failed: %s", error)
            except Exception:
                logger.exception("Polling for locks failed.")

    def _sweep(self) -> None:
        """Only a process that takes locks sweeps, so an idle one needs no connection."""
        if self._used_at > self._sweep_at:
            self._sweep_at = monotonic() + _SWEEP_EVERY
            for lock in self._store.run(Table.sweep):
                self._record_expiries(lock)
                self._sweep_at = 0  # there may be more

    # Operators.

    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        names = self._store.run_with_retry(Table.names)
        return FoundNames(list(filter(wanted, names)), complete=True)

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        taken = [lock for lock in self._read(names, whole_lines=True) if lock.occupants()]
        processes = {process_row(one.id) for lock in taken for one in lock.occupants()}
        heard_at = {row.name: row.written_at for row in self._read(processes)}
        return [
            lock.describe(self.config.alias, lambda id_: heard_at[process_row(id_)])
            for lock in taken
        ]

    def any_taken(self, names: Sequence[str]) -> bool:
        return any(lock.occupants() for lock in self._read(names))

    def may_be_passed_on(self, name: str, holder_id: str) -> bool:
        [lock] = self._read([name])
        return holder_id not in lock.holders or lock.holders[holder_id].passed_on

    def force_release(self, name: str, holder_id: str) -> bool:
        results: list[bool] = []

        def revoke(lock: Lock) -> None:
            # If only the reply to the first try was lost, the second finds the work done.
            was_done = any(results) and holder_id in lock.revoked
            results.append(lock.revoke(holder_id) or was_done)

        self._change([name], revoke)
        return results[-1]

    def report_expiries(self) -> None:
        def drop_expired(lock: Lock) -> None:
            lock.needs_whole_row = bool(lock.expired) or not lock.occupants()

        self._change(self._store.run_with_retry(Table.stored_names), drop_expired)

    def examine(self) -> Iterator[ServerReport]:
        database = self._store.open()
        yield ServerReport(database.title, health.examine(database), lambda name: True)

    def _read(self, names: Collection[str], whole_lines: bool = False) -> list[Lock]:
        if not names:
            return []
        return self._store.run_with_retry(lambda table: table.read(names, whole_lines=whole_lines))

    def _change(self, names: Sequence[str], change: Callable[[Lock], None]) -> None:
        def on_write(lock: Lock) -> None:
            self._record_expiries(lock)
            if self._link:
                self._link.poller.notice_write(lock)

        def job(some: Sequence[str], table: Table) -> None:
            Exchange(table, process="", on_write=on_write).change(some, change)

        for some in batches(names, BATCH):
            self._store.run_with_retry(functools.partial(job, some))

    def close(self) -> None:
        self._closed = True
        self._poller_alarm.ring()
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
                self._free_locks_of(self.observer.process)
        self._in_test = False
        retire_backends(DatabaseBackend)
        if self._closed:
            self.close()

    def _free_locks_of(self, process: str) -> None:
        for lock in self._read(self.find_names(bool).names):
            for id_ in lock.holders:
                if id_.startswith(process):
                    self.force_release(lock.name, id_)
