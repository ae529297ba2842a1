"""Looking after a process's tickets: what happens with no caller waiting for it.

Like `callers`, it is coroutines over a port, and takes its time from the clock that it is
given. Threads drive them in production, and a virtual clock does in the simulation.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import math
import random
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

from ..backends.base import BaseBackend
from ..backends.messages import GRACE, TIMEOUT, Message, Moving, Outcome, Reply
from ..exceptions import LockUnavailable
from ..utils.backoff import backoff
from ..utils.threads import Mutex, report_soon
from .contact import Contact
from .ports import Driver, Port
from .table import BATCH, Errand, TicketTable
from .ticket import CHECK_IN_EVERY, ENDING, HOLDING, RESTING, Ticket

logger = logging.getLogger("django_redislock")

Work = list[tuple[Contact, list[Ticket]]]


class Lane:
    """The keeper's traffic with one server, so that one that hangs delays no other."""

    busy = False
    failures = 0  # in a row
    retry_at = -math.inf
    spread_at = -math.inf  # when news of a new epoch was last taken to all its shards


class Keeper:
    def __init__(
        self,
        backend: BaseBackend,
        process: str,
        clock: Callable[[], float],
        driver: Driver,
        chance: random.Random,
    ) -> None:
        self.backend = backend
        self.process = process
        self.clock = clock
        self.table = TicketTable(process)
        # Guards the book, and is never held during I/O. Reentrant, for finalizers.
        self.mutex = Mutex(threading.RLock())
        self.stopped = False
        self._driver = driver
        self._chance = chance
        self._alarm = driver.alarm()
        self._next_round = math.inf
        self._lanes: dict[Hashable, Lane] = collections.defaultdict(Lane)
        self._dropped: collections.deque[tuple[Ticket, bool]] = collections.deque()
        self.start = driver.once(self._run)

    def hear(self, message: Message) -> None:
        with self.mutex:
            self.table.hear(message)
        if message.kind != "offer":
            self.wake()

    def wake(self, at: float = 0) -> None:
        """Have a round by then."""
        if at < self._next_round:
            self._next_round = at
            self._alarm.ring()

    def drop(self, ticket: Ticket, free: bool) -> None:
        """Its owner is gone. The garbage collector calls this, so it takes no mutex."""
        self._dropped.append((ticket, free))
        self.wake()

    def apply(self, errand: Errand, outcome: Outcome) -> None:
        contact = errand.contact
        with self.mutex:
            self.table.apply(self.clock(), errand, outcome)
            if type(outcome) is Reply and outcome.epoch and outcome.epoch.new:
                self._spread_news(contact)
        if contact.due_at < self._next_round:
            self.wake(contact.due_at)

    def _spread_news(self, contact: Contact) -> None:
        """Begin the neighbours' roll calls now, or each would pause its callers in turn."""
        now, lane = self.clock(), self._lanes[self.backend.server_of(contact.shard)]
        if now >= lane.spread_at + GRACE:
            lane.spread_at = now
            for shard in self.backend.neighbours(contact.shard):
                self.table.contact(shard).wants_touch |= shard != contact.shard

    async def _run(self) -> None:
        while not (self.stopped or (self.backend.retired and self._is_idle())):
            self._next_round = math.inf  # so that whatever comes during the round wakes us
            try:
                with self.mutex:
                    next_round = self._round(self.clock())
            except Exception:
                logger.exception("Renewing locks failed.")
                next_round = self.clock() + CHECK_IN_EVERY
            self._next_round = next_round
            await self._alarm.wait(next_round - self.clock())
        self.stopped = True
        self.backend.close()

    def _is_idle(self) -> bool:
        return all(ticket.state == RESTING for ticket in list(self.table.tickets.values()))

    def _round(self, now: float) -> float:
        """Start what is due, and return when the next round is."""
        while self._dropped:
            self._let_go(now, *self._dropped.popleft())
        table, next_round = self.table, now + self._driver.longest_sleep
        work: dict[Lane, Work] = {}
        for contact in list(table.contacts.values()):
            if not (contact.tickets or contact.wants_touch or contact.owes_answer):
                contact.due_at = math.inf
                continue
            lane = self._lanes[self.backend.server_of(contact.shard)]
            can_send = not lane.busy and now >= lane.retry_at
            tickets = []
            if now >= contact.review_at(can_send):
                tickets = table.review(now, contact)
                contact.backlog, contact.reviewed_at = bool(tickets) and not can_send, now
            next_round = min(next_round, contact.review_at(can_send and not tickets))
            if not can_send:
                next_round = next_round if lane.busy else min(next_round, lane.retry_at)
            elif tickets or table.needs_touch(now, contact):
                work.setdefault(lane, []).append((contact, tickets))
            else:
                next_round = min(next_round, contact.touch_at())
        for lane, some in work.items():
            self._driver.spawn(functools.partial(self._serve, lane, some))
            lane.busy = True
        return next_round

    def _let_go(self, now: float, ticket: Ticket, free: bool) -> None:
        if free:
            ticket.release(now)
        elif ticket.state == HOLDING:
            _warn_soon("Lock %r was dropped unreleased, and will expire.", ticket.name)
            ticket.stop_renewing()
        self.table.file(ticket)

    async def _serve(self, lane: Lane, work: Work, port: Port) -> None:
        failure, sent = None, False
        ttls = [t.ttl for _, tickets in work for t in tickets if t.state == HOLDING]
        timeout = timeout_for(min(ttls, default=math.inf))
        unheard = [t for _, tickets in work for t in tickets if t.sure_at_release and not t.lost]
        try:
            for errands in self._errands(work):
                for errand in errands:
                    errand.by_keeper = True
                outcomes = await port.exchange(self.backend, errands, timeout)
                sent = True
                for errand, outcome in zip(errands, outcomes, strict=True):
                    self.apply(errand, outcome)
                    if isinstance(outcome, LockUnavailable):
                        failure = outcome
                if failure and not isinstance(failure, Moving):
                    break
        except Exception as error:
            logger.exception("Renewing locks failed.")
            failure = LockUnavailable(str(error))
        finally:
            with self.mutex:
                self._end_service(lane, work, failure, sent, timeout)
            self.wake()
        for ticket in unheard:  # its caller has gone on, so this is all that can be done
            if ticket.lost and self.clock() < ticket.kept_until:
                logger.error("Lock %r may have been lost before it was released.", ticket.name)

    def _errands(self, work: Work) -> Iterator[Sequence[Errand]]:
        """As many as go in one exchange. Each is made just before it is sent."""
        errands: list[Errand] = []
        for contact, tickets in work:
            needed = False
            for start in range(0, len(tickets), BATCH):
                with self.mutex:
                    now, batch = self.clock(), tickets[start : start + BATCH]
                    # One that was released since it came due is its caller's to report.
                    batch = [t for t in batch if t.state not in ENDING or t.due_at() <= now]
                    more = self.table.errands_for(now, contact, batch)
                errands, needed = errands + more, needed or bool(more)
                if sum(len(errand.intents) for errand in errands) >= 4 * BATCH:
                    yield errands
                    errands = []
            with self.mutex:
                # Renewals that Redis turns away as moving would leave the others in doubt.
                moving = self.clock() < contact.one_by_one_until
                if (moving or not needed) and self.table.needs_touch(self.clock(), contact):
                    errands.append(self.table.touch(self.clock(), contact))
        if errands and not self.stopped:
            yield errands

    def _end_service(
        self, lane: Lane, work: Work, failure: LockUnavailable | None, sent: bool, timeout: float
    ) -> None:
        lane.busy = False
        if failure is None:
            lane.failures = 0 if sent else lane.failures
            return
        if not lane.failures:
            _warn_soon("Locks can't be renewed or released, and will be retried: %s", failure)
        # The first failure may only be a connection that was closed for being idle.
        longest = CHECK_IN_EVERY if isinstance(failure, Moving) else timeout / 2
        lane.retry_at = self.clock() + backoff(lane.failures, longest, self._chance)
        lane.failures += 1
        for contact, _ in work:
            contact.backlog = True


def _warn_soon(text: str, *values: object) -> None:
    """A log handler may be slow, or wait for the keeper, as one that writes to a database does."""
    with contextlib.suppress(RuntimeError):  # no thread to be had
        report_soon(functools.partial(logger.warning, text, *values))


def timeout_for(ttl: float) -> float:
    """Short enough to renew again within the lease, when a reply goes missing."""
    return min(TIMEOUT, max(ttl / 4, 0.05))
