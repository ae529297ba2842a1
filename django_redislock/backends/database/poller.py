"""A thread that reads the rows of a process's tickets, and says what has become of them.

It stands in for Redis's messages. PostgreSQL's LISTEN would hear nothing through a pooler.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.threads import Daemon, ThreadAlarm
from ..messages import TIMEOUT, Message, Subscription
from .rules import SECOND, Lock

logger = logging.getLogger("django_redislock")

_PAUSE_FOR_HOLDERS = 0.5
_LONGEST_PAUSE_FOR_WAITERS = 0.05
_PAUSE_PER_PLACE_IN_QUEUE = 0.002
_SWEEP_EVERY = 60.0


@dataclass(slots=True)
class Watched:
    name: str
    fence: int  # 0 for a waiter


class Poller:
    def __init__(
        self,
        read: Callable[[Collection[str], float], list[Lock]],
        sweep: Callable[[], bool],
        tell: Callable[[Message], None],
    ) -> None:
        self.subscription = Subscription()  # a poll can't miss news, so it stays open
        # By id. Take a ticket out before a request that ends it, or that would look like a loss.
        self.watched: dict[str, Watched] = {}
        self.wants_sweep = True
        self._read, self._sweep, self._tell = read, sweep, tell
        self._due_at = self._sweep_at = 0.0
        self._stopped = False
        self._alarm = ThreadAlarm()
        self.start = Daemon("poller", self._run).start

    def watch(self, id_: str, ticket: Watched) -> None:
        self.watched[id_] = ticket
        if not ticket.fence:
            self._poll_within(_PAUSE_PER_PLACE_IN_QUEUE)

    def notice_write(self, lock: Lock) -> None:
        """News that this process has made itself needs no wait for the next poll."""
        admitted = (self.watched.get(id_) for id_ in lock.holders)
        if any(t and not t.fence for t in admitted) or self.watched.keys() & lock.tombstones:
            self._poll_within(0)

    def _poll_within(self, seconds: float) -> None:
        self._due_at = min(self._due_at, monotonic() + seconds)
        self._alarm.ring()

    def stop(self) -> None:
        self._stopped = True
        self._alarm.ring()

    def poll(self, timeout: float) -> None:
        started, pause = monotonic(), _PAUSE_FOR_HOLDERS
        self._due_at = started + pause  # if this one fails
        # Only tickets that were stored before the read can be missing from it.
        tickets = self.watched.copy()
        # With no ticket, it reads a name that none can have, to show that the database answers.
        names = {ticket.name for ticket in tickets.values()} or {""}
        locks = {lock.name: lock for lock in self._read(names, timeout)}
        for id_, ticket in tickets.items():
            lock = locks[ticket.name]
            if id_ in (lock.holders if ticket.fence else lock.waiters):
                continue
            if self.watched.get(id_) is ticket:
                self.watched.pop(id_, None)
                kind: Literal["lost", "ask"] = "lost" if ticket.fence else "ask"
                self._tell(Message(kind, self.subscription, ticket=id_, number=ticket.fence))
        for lock in locks.values():
            pause = min(pause, self._pause_for(lock))
        # However many tickets there are, polls take up a part of the time only.
        self._due_at = min(self._due_at, monotonic() + max(pause, 2 * (monotonic() - started)))

    def _pause_for(self, lock: Lock) -> float:
        """Short for the head of the queue, and longer the longer the lock has been held."""
        for place, id_ in enumerate(lock.waiters, 1):
            if id_ in self.watched:
                held_for = (lock.now - max(t.since for t in lock.tickets)) / SECOND
                pause = place * _PAUSE_PER_PLACE_IN_QUEUE + max(held_for, 0) / 20
                return min(pause, _LONGEST_PAUSE_FOR_WAITERS)
        return _PAUSE_FOR_HOLDERS

    def _run(self) -> None:
        while not self._stopped:
            try:
                self._do_what_is_due()
            except LockUnavailable as error:  # the keeper warns of it
                logger.debug("Polling for locks failed: %s", error)
            except Exception:
                logger.exception("Polling for locks failed.")
            self._alarm.wait(self._due_at - monotonic() if self.watched else _PAUSE_FOR_HOLDERS)

    def _do_what_is_due(self) -> None:
        if self.watched and monotonic() >= self._due_at:
            self.poll(TIMEOUT)
        if self.wants_sweep and monotonic() >= self._sweep_at:
            self._sweep_at = monotonic() + _SWEEP_EVERY
            if more := self._sweep():
                self._sweep_at = 0
            self.wants_sweep = more
