"""What has become of a process's tickets. It stands in for Redis's messages.

It reads their rows, often for waiters and twice a second for holders. On PostgreSQL, a hint
usually brings the news first, and the polls are slow. A pooler passes no hints on.

Callers' threads say what to watch, and one thread of the backend's calls `poll` when it is due.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ...contract.messages import TIMEOUT, Message, Observer, Subscription
from ...contract.stacks import runner_of
from ...utils.batches import batches
from ...utils.threads import Mutex
from .rules import Lock
from .table import BATCH, Table
from .tickets import SECOND

PAUSE_FOR_HOLDERS = 0.5
_LONGEST_PAUSE_FOR_WAITERS = 0.05
_SHORTEST_PAUSE = 0.002
_SIGN_OF_LIFE_EVERY = 0.9
_TIDY_EVERY = 1.0
_FEW_HOLDERS = 10  # of more, only those are read whole that may have changed
# A lock that stays taken is put back after a failover only while it is watched. After this long,
# any standby that is fit to take over has it, and its process can close its connection.
_RESTING_IS_WATCHED_FOR = 10 * SECOND


class Run(Protocol):
    def __call__(self, job: Callable[[Table], Any], timeout: float, urgent: bool = False) -> Any:
        """Give a job a table, and return its result."""


@dataclass(slots=True)
class Held:
    name: str
    fence: int
    epoch_id: int  # in which it was last confirmed
    is_resting: bool = False
    is_marked_passed_on: bool = False  # in its row


def process_row(ticket_id: str) -> str:
    """The name of an empty row that a process writes while it holds a lock, as a sign of life."""
    return "\0process " + ticket_id.partition("-")[0]


class Poller:
    def __init__(
        self, run: Run, observer: Observer, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        """`wake` is called when `due_at` has moved forward."""
        self.subscription = Subscription()  # a poll can't miss news, so it stays open
        self.held: dict[str, Held] = {}  # by id
        self.waiting: dict[str, str] = {}  # names, by id
        self._run = run
        self._observer = observer
        self._clock = clock
        self._wake = wake
        self._awaited: dict[str, int] = {}  # how many wait for each name
        self._mutex = Mutex(threading.RLock())  # keeps that in step with `waiting`
        self._holders_due_at = 0.0
        self._waiters_due_at = math.inf
        self._sign_of_life_at = 0.0
        self._tidy_at = 0.0
        self._hears_hints = False

    # What to watch.

    def watch_holder(self, id_: str, held: Held) -> None:
        self.forget(id_)
        if not self.held:
            self._holders_due_at = self._clock() + PAUSE_FOR_HOLDERS
        self.held[id_] = held

    def watch_waiter(self, id_: str, name: str, is_next: bool) -> None:
        with self._mutex:
            is_only_waiter = not self.waiting
            if id_ not in self.waiting:
                self._awaited[name] = self._awaited.get(name, 0) + 1
                self.waiting[id_] = name
        if is_only_waiter and self._waiters_due_at < math.inf:  # that poll was for an earlier one
            self._waiters_due_at = self._clock() + _LONGEST_PAUSE_FOR_WAITERS
        # A release that came just before it joined the line has sent no hint.
        can_rely_on_hints = self._hears_hints and not is_next
        self._poll_waiters_within(
            _LONGEST_PAUSE_FOR_WAITERS if can_rely_on_hints else _SHORTEST_PAUSE
        )

    def forget(self, id_: str) -> None:
        """Call it before a request that ends a ticket, or that would look like a loss."""
        self.held.pop(id_, None)
        if id_ in self.waiting:
            with self._mutex:
                if (name := self.waiting.pop(id_, None)) is None:
                    return
                self._awaited[name] -= 1
                if not self._awaited[name]:
                    del self._awaited[name]

    # News that need not wait for the next poll.

    def hear_hint(self, id_: str) -> None:
        if id_ in self.held:
            self._holders_due_at = 0
            self._wake()
        else:  # it may have joined the line so lately that it is not watched yet
            self.tell("ask", id_)

    def notice_write(self, lock: Lock) -> None:
        """This process has changed a lock."""
        for id_ in [*lock.displaced, *lock.called()]:
            if id_ in self.held or id_ in self.waiting:
                self.hear_hint(id_)

    def notice_release(self, name: str) -> None:
        """This process has freed a lock without reading its line."""
        if name in self._awaited and not self._hears_hints:
            self._poll_waiters_within(0)

    def tell(self, kind: Literal["ask", "lost", "adopted"], id_: str, fence: int = 0) -> None:
        self._observer.hear(Message(kind, self.subscription, ticket=id_, number=fence))

    def _poll_waiters_within(self, seconds: float) -> None:
        if (at := self._clock() + seconds) < self._waiters_due_at:
            self._waiters_due_at = at
            self._wake()

    # Polling.

    @property
    def due_at(self) -> float:
        return min(self._waiters_due_at, self._holders_due_at if self.held else math.inf)

    def poll(self) -> None:
        """Do what is due. However many tickets there are, polls take up only a part of the time."""
        started = self._clock()
        if started >= self._waiters_due_at:
            self._poll_waiters(started)
        if self.held and started >= self._holders_due_at:
            self._holders_due_at = started + PAUSE_FOR_HOLDERS
            # Copied first, since a ticket that is stored during the read may be missing from it.
            for some in batches(list(self.held.copy().items()), BATCH):
                self._run(functools.partial(self._look_at_holders, some), TIMEOUT)
            if (took := self._clock() - started) > PAUSE_FOR_HOLDERS / 3:
                self._holders_due_at = self._clock() + 2 * took

    def _poll_waiters(self, started: float) -> None:
        self._waiters_due_at = math.inf
        if started >= self._tidy_at:
            self._tidy_at = started + _TIDY_EVERY
            self._forget_waiters_that_have_gone()
        if not (names := list(self._awaited)):
            return
        pause = PAUSE_FOR_HOLDERS  # after a failure
        try:
            pause = self._run(functools.partial(self._look_at_lines, names), TIMEOUT)
        finally:
            now = self._clock()
            self._waiters_due_at = min(self._waiters_due_at, now + max(pause, 2 * (now - started)))

    def _forget_waiters_that_have_gone(self) -> None:
        """The reply to a cancelled caller's ask can come after its withdrawal."""
        for id_ in list(self.waiting):
            if not self._observer.runner_of(id_):
                self.forget(id_)

    def _look_at_lines(self, names: Sequence[str], table: Table) -> float:
        """Returns how long to pause."""
        self._hears_hints = table.listen(self._observer.process)
        locks = table.read(names)
        for lock in locks:
            for id_ in lock.called():
                if id_ in self.waiting:
                    self.tell("ask", id_)
        if self._hears_hints:
            return _LONGEST_PAUSE_FOR_WAITERS
        return min(map(self._pause_for, locks))

    def _pause_for(self, lock: Lock) -> float:
        """Short for the head of the line, and longer the longer nothing has happened."""
        for position, id_ in enumerate(lock.waiters, 1):
            if id_ in self.waiting:
                latest = max(one.since for one in (*lock.holders.values(), *lock.waiters.values()))
                quiet_for = max(lock.now - latest, 0) / SECOND
                pause = position * (_SHORTEST_PAUSE + quiet_for / 20)
                return min(pause, _LONGEST_PAUSE_FOR_WAITERS)
        return _LONGEST_PAUSE_FOR_WAITERS

    def _look_at_holders(self, tickets: Sequence[tuple[str, Held]], table: Table) -> None:
        if len(tickets) > _FEW_HOLDERS:
            alone = table.sole_holders({held.name for _, held in tickets})
            tickets = [
                (id_, held)
                for id_, held in tickets
                if id_ not in alone or self._has_news(id_, held)
            ]
        # Noted first, since one that is put back during the read may be missing from it too.
        epoch_ids = [held.epoch_id for _, held in tickets]
        own_row = process_row(self._observer.process)
        names = dict.fromkeys([own_row, *(held.name for _, held in tickets)])
        locks = {lock.name: lock for lock in table.read(names)}
        assert table.epoch
        for (id_, held), epoch_id in zip(tickets, epoch_ids, strict=True):
            if epoch_id == table.epoch.id and self.held.get(id_) is held:
                self._judge(id_, held, locks[held.name])
        if self._clock() >= self._sign_of_life_at:
            self._sign_of_life_at = self._clock() + _SIGN_OF_LIFE_EVERY
            locks[own_row].needs_whole_row = True
        changed = [lock for lock in locks.values() if lock.changed]
        for lock in changed:
            lock.bring_readers_along()
        table.write(changed)  # or the next poll does

    def _has_news(self, id_: str, held: Held) -> bool:
        return not held.is_marked_passed_on and self._is_passed_on(id_)

    def _judge(self, id_: str, held: Held, lock: Lock) -> None:
        ticket = lock.holders.get(id_)
        if held.is_resting:
            if not ticket or lock.now > ticket.renewed + _RESTING_IS_WATCHED_FOR:
                self.forget(id_)
                self.tell("adopted", id_)
        elif not ticket:
            self.forget(id_)
            self.tell("lost", id_, held.fence)
        elif ticket.passed_on:
            held.is_marked_passed_on = True
        elif self._is_passed_on(id_):
            lock.mark_passed_on(ticket)

    def _is_passed_on(self, id_: str) -> bool:
        """The search for deadlocks needs to know, and here it can't ask the process."""
        if not (runner := self._observer.runner_of(id_)):
            return False
        return (self._observer.process, id(runner())) != runner_of(id_)
