"""The backend's interface, made of the rules, the table and the poller."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from django.db import connections

from ...conf import Config
from ...exceptions import LockMisconfigured, LockUnavailable
from ...utils import testruns
from ..base import BaseBackend
from ..info import FoundNames, LockInfo
from ..messages import TIMEOUT, Intent, Message, NoReply, Outcome, Reply, Request
from ..report import ServerReport
from . import health
from .poller import Poller, Watched
from .rules import Answer, Lock
from .servers import Server
from .sqlite import MEMORY, File, path_beside
from .table import Conflict, MySQLTable, PostgreSQLTable, SQLiteTable, Table
from .testruns import is_off_limits, is_test_run

T = TypeVar("T")

_TABLES = {"postgresql": PostgreSQLTable, "mysql": MySQLTable, "sqlite": SQLiteTable}
_LISTING_TIMEOUT = 5.0


class DatabaseBackend(BaseBackend):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        where, alias = f"REDISLOCK[{config.alias!r}]", config.database
        if config.location:
            raise LockMisconfigured(f"{where}: LOCATION is for Redis. Use DATABASE, with an alias.")
        if alias not in connections:
            raise LockMisconfigured(f"{where} uses the database {alias!r}, which DATABASES lacks.")
        self._vendor = connections.create_connection(alias).vendor
        if self._vendor not in _TABLES:
            raise LockMisconfigured(
                f"{where} uses the database {alias!r}, whose ENGINE is "
                f"{connections.settings[alias]['ENGINE']!r}. Locks need PostgreSQL, MySQL, "
                "MariaDB or SQLite."
            )
        self._stores: dict[bool, Server | File] = {}  # by whether tests are running
        self._poller = Poller(self._read_for_poller, self._sweep, self._tell)

    # Requests.

    def exchange(self, requests: Sequence[Request], timeout: float = TIMEOUT) -> list[Outcome]:
        steps = [(request, intent) for request in requests for intent in request.intents]
        for _, intent in steps:
            if intent.state in ("leaving", "resting"):
                self._poller.watched.pop(intent.id, None)
        try:
            if not all(request.intents for request in requests):  # a heartbeat
                self._poller.poll(timeout)
            job = functools.partial(self._decide, steps)
            answers = self._run(job, timeout, requests[0].by_keeper) if steps else {}
        except LockUnavailable as error:
            return [error] * len(requests)
        for request, intent in steps:
            self._watch(request, intent, answers[id(intent)])
        self._poller.wants_sweep = True
        self._poller.start()
        return [self._reply(request, answers) for request in requests]

    def _decide(self, steps: list[tuple[Request, Intent]], table: Table) -> dict[int, Answer]:
        """The answer to each intent, by its identity, as a ticket can be in several requests."""
        if len(steps) == 1 and (answer := _short_cut(table, *steps[0])):
            return {id(steps[0][1]): answer}
        answers: dict[int, Answer] = {}
        by_name: dict[str, list[tuple[Request, Intent]]] = {}
        for request, intent in steps:
            if request.kind == "ask" and len(request.intents) > 1:  # a write decides one row
                answers[id(intent)] = Answer("apart")
            else:
                by_name.setdefault(intent.name, []).append((request, intent))

        def apply_rules(lock: Lock) -> None:
            for request, intent in by_name[lock.name]:
                answers[id(intent)] = _answer(lock, request, intent)

        self._update(table, by_name, apply_rules)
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

    def _watch(self, request: Request, intent: Intent, answer: Answer) -> None:
        if answer.verdict in ("granted", "queued"):
            self._poller.watch(intent.id, Watched(intent.name, answer.fence))
        elif request.kind == "ask":
            self._poller.watched.pop(intent.id, None)
        elif answer.verdict == "stands" and intent.state == "resting":
            # The database won't forget it, so its process has nothing more to do for it.
            self._tell(Message("adopted", self._poller.subscription, ticket=intent.id))
        elif intent.fence and (watched := self._poller.watched.get(intent.id)):
            watched.fence = max(watched.fence, intent.fence)

    def _reply(self, request: Request, answers: dict[int, Answer]) -> Reply:
        own = [answers[id(intent)] for intent in request.intents]
        reply = Reply(self._poller.subscription, [answer.verdict for answer in own])
        if request.kind == "ask":
            reply.fence, reply.holder = own[0].fence, own[0].holder
        return reply

    def _tell(self, message: Message) -> None:
        if self.observer:
            self.observer.hear(message)

    def _read_for_poller(self, names: Collection[str], timeout: float) -> list[Lock]:
        return self._run(lambda table: list(table.read(names)), timeout, urgent=True)

    def _sweep(self) -> bool:
        return self._run(Table.sweep, _LISTING_TIMEOUT)

    # Operators.

    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        return FoundNames(list(filter(wanted, self._run_twice(Table.names))), complete=True)

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        locks = self._run_twice(lambda table: list(table.read(names)))
        return [info for lock in locks if (info := lock.describe(self.config.alias))]

    def force_release(self, name: str, holder_id: str) -> bool:
        revoked: list[bool] = []

        def revoke(lock: Lock) -> None:
            revoked.append(lock.revoke(holder_id))

        self._run_twice(lambda table: self._update(table, [name], revoke))
        return revoked[-1]

    def examine(self) -> Iterator[ServerReport]:
        store = self._store()
        findings = health.examine(store, self._vendor)
        yield ServerReport(store.title, findings, lambda name: True)

    # The store.

    def _run(self, job: Callable[[Table], T], timeout: float, urgent: bool = False) -> T:
        store, prefix = self._store(), self.config.key_prefix
        table_class = SQLiteTable if isinstance(store, File) else _TABLES[self._vendor]
        return store.run(lambda execute: job(table_class(execute, prefix)), timeout, urgent)

    def _run_twice(self, job: Callable[[Table], T]) -> T:
        """The first try may meet a connection that the server has closed."""
        with contextlib.suppress(NoReply):
            return self._run(job, TIMEOUT)
        return self._run(job, _LISTING_TIMEOUT)

    def _store(self) -> Server | File:
        in_tests = is_test_run()
        return self._stores.get(in_tests) or self._stores.setdefault(in_tests, self._open(in_tests))

    def _open(self, in_tests: bool) -> Server | File:
        database = connections.create_connection(self.config.database)
        if in_tests:
            testruns.between_tests(self._end_test)
            if is_off_limits(database.alias):
                return File(MEMORY)
        if self._vendor != "sqlite":
            return Server(database)
        in_memory = database.is_in_memory_db()  # type: ignore[attr-defined]
        return File(MEMORY if in_memory else path_beside(str(database.settings_dict["NAME"])))

    def _end_test(self) -> None:
        """Free our own locks only, in case the tests run on a database that others use."""
        testruns.cancel(self._end_test)
        if self.observer:
            with contextlib.suppress(LockUnavailable):
                for lock in self.inspect(self.find_names(bool).names):
                    for holder in lock.holders:
                        if holder.id.startswith(self.observer.process):
                            self.force_release(lock.name, holder.id)
                self._poller.poll(TIMEOUT)
        self._poller.wants_sweep = False
        if store := self._stores.pop(True, None):
            store.close()

    def close(self) -> None:
        self._poller.stop()
        if store := self._stores.get(False):  # a test's is closed at the test's end
            store.close()


def _short_cut(table: Table, request: Request, intent: Intent) -> Answer | None:
    """A lock that nobody else wants is taken in one statement, and freed in one."""
    with contextlib.suppress(Conflict):
        if request.kind == "ask" and not request.adopts and (fence := table.take_if_empty(intent)):
            return Answer("granted", fence)
        if request.kind == "unlock" and not intent.tombstone and table.free_if_alone(intent):
            return Answer("freed")
    return None


def _answer(lock: Lock, request: Request, intent: Intent) -> Answer:
    if request.kind == "unlock":
        return lock.unlock(intent)
    if request.kind == "renew":
        return lock.renew(intent)
    if request.adopts:
        return lock.adopt(intent, *request.adopts)
    return lock.ask(intent, request.may_queue)
