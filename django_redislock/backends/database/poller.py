"""A thread that reads the rows of a process's tickets, and says what has become of them.

It stands in for Redis's messages. PostgreSQL's LISTEN would hear nothing through a pooler.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ...contract.messages import TIMEOUT, Message, Observer, Subscription
from ...contract.stacks import runner_of
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.threads import Daemon, ThreadAlarm
from ..base import BaseBackend
from .rules import SECOND, Lock
from .store import Store
from .table import Table

logger = logging.getLogger("django_redislock")

_PAUSE_FOR_HOLDERS = 0.5
_LONGEST_PAUSE_FOR_WAITERS = 0.05
_SHORTEST_PAUSE = 0.002
_SIGN_OF_LIFE_EVERY = 0.9


@dataclass(slots=True)
class Watched:
    name: str
    fence: int  # 0 for a waiter


def process_row(ticket_id: str) -> str:
    """The name of an empty row that a process writes while it runs, as a sign of life."""
    return "\0process " + ticket_id.partition("-")[0]


class Poller:
    def __init__(self, backend: BaseBackend, store: Store, sweep: Callable[[], None]) -> None:
        self.subscription = Subscription()  # a poll can't miss news, so it stays open
        # By id. Take a ticket out before a request that ends it, or that would look like a loss.
        self.watched: dict[str, Watched] = {}
        self._backend, self._store, self._sweep = backend, store, sweep
        self._due_at = self._sign_of_life_at = 0.0
        self._stopped = False
        self._alarm = ThreadAlarm()
        self.start = Daemon("poller", self._run).start

    @property
    def _observer(self) -> Observer:
        assert self._backend.observer  # it is attached before the first exchange
        return self._backend.observer

    def watch(self, id_: str, ticket: Watched) -> None:
        self.watched[id_] = ticket
        if not ticket.fence:
            self._poll_within(_SHORTEST_PAUSE)

    def notice_write(self, lock: Lock) -> None:
        """News that this process has made itself need not wait for the next poll."""
        admitted = (self.watched.get(id_) for id_ in lock.holders)
        if any(t and not t.fence for t in admitted) or any(map(self.watched.get, lock.revoked)):
            self._poll_within(0)

    def tell(self, kind: Literal["ask", "lost", "adopted"], id_: str, fence: int = 0) -> None:
        self._observer.hear(Message(kind, self.subscription, ticket=id_, number=fence))

    def stop(self) -> None:
        self._stopped = True
        self._alarm.ring()

    def poll(self, timeout: float) -> None:
        started = monotonic()
        self._due_at = started + _PAUSE_FOR_HOLDERS
        # Copied first, since a ticket that is stored during the read may be missing from it.
        tickets = self.watched.copy()
        locks = self._store.run(lambda table: self._read(table, tickets), timeout, urgent=True)
        for id_, ticket in tickets.items():
            lock = locks[ticket.name]
            stands = id_ in (lock.holders if ticket.fence else lock.waiters)
            if not stands and self.watched.get(id_) is ticket:
                self.watched.pop(id_, None)
                self.tell("lost" if ticket.fence else "ask", id_, ticket.fence)
        # However many tickets there are, polls take up only a part of the time.
        pause = max(min(map(self._pause_for, locks.values())), 2 * (monotonic() - started))
        self._due_at = min(self._due_at, monotonic() + pause)

    def _read(self, table: Table, tickets: dict[str, Watched]) -> dict[str, Lock]:
        own = process_row(self._observer.process)
        locks = {lock.name: lock for lock in table.read({own, *(t.name for t in tickets.values())})}
        if monotonic() >= self._sign_of_life_at and any(t.fence for t in tickets.values()):
            self._sign_of_life_at = monotonic() + _SIGN_OF_LIFE_EVERY
            locks[own].changed = True
        for id_, watched in tickets.items():
            lock = locks[watched.name]
            ticket = lock.holders.get(id_)
            if ticket and watched.fence and not ticket.passed_on and self._is_passed_on(id_):
                ticket.passed_on = lock.changed = True
        if changed := [lock for lock in locks.values() if lock.changed]:
            table.write(changed)  # if that fails, the next poll does it
        return locks

    def _is_passed_on(self, id_: str) -> bool:
        """The search for deadlocks needs to know, and here it can't ask the process."""
        if not (runner := self._observer.runner_of(id_)):
            return False
        return (self._observer.process, id(runner())) != runner_of(id_)

    def _pause_for(self, lock: Lock) -> float:
        """Short for the head of the queue, and longer the longer nothing has happened."""
        for position, id_ in enumerate(lock.waiters, 1):
            if id_ in self.watched:
                quiet_for = max(lock.now - max(t.since for t in lock.tickets), 0) / SECOND
                pause = position**2 * _SHORTEST_PAUSE + quiet_for / 20
                return min(pause, _LONGEST_PAUSE_FOR_WAITERS)
        return _PAUSE_FOR_HOLDERS

    def _poll_within(self, seconds: float) -> None:
        self._due_at = min(self._due_at, monotonic() + seconds)
        self._alarm.ring()

    def _run(self) -> None:
        while True:
            self._alarm.wait(self._due_at - monotonic() if self.watched else _PAUSE_FOR_HOLDERS)
            if self._stopped:
                return
            try:
                if self.watched and monotonic() >= self._due_at:
                    self.poll(TIMEOUT)
                self._sweep()
            except LockUnavailable as error:  # the keeper warns of it
                logger.debug("Polling for locks failed: %s", error)
            except Exception:
                logger.exception("Polling for locks failed.")
