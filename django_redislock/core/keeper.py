"""Looking after a process's tickets: what happens with no caller waiting for it.

The keeper renews leases, checks waiters in, sends heartbeats, puts tickets back after the store
has forgotten them, and retries releases. It works in rounds, which do no I/O: a round reviews the
schedules, and starts one exchange with each server that has requests due and none under way. So a
server that hangs delays no other, and leases still run out on time.

The keeper owns the process's `TicketTable`, and the mutex that guards it and every ticket. Outside
`core/`, a ticket is changed only through the keeper's methods.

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
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Protocol

from ..backends.base import BaseBackend
from ..contract.messages import (
    GRACE,
    TIMEOUT,
    Epoch,
    Message,
    Moving,
    Outcome,
    Reply,
    Request,
    Shard,
)
from ..exceptions import LockUnavailable
from ..utils.backoff import backoff
from ..utils.threads import Mutex, NoThread, report_soon
from .ports import Driver, Port
from .schedule import Schedule, Urgency
from .table import BATCH, TicketTable
from .ticket import CHECK_IN_EVERY, HOLDING, RELEASED_SURE, RESTING, Ticket

logger = logging.getLogger("django_redislock")

_TICKETS_PER_EXCHANGE = 5 * BATCH
_SHORTEST_TIMEOUT = 0.05
_PAUSE_BETWEEN_REVIEWS = 0.001  # lets other threads have the mutex


class SharedHold(Protocol):
    """What the keeper needs of a `Hold`, whose module imports this one."""

    def drop_lease(
        self, now: float, lease_id: int, min_hold: float, hand_over: tuple[float, str] | None
    ) -> Ticket | None: ...


class _Server:
    """How the keeper's exchanges with one server stand."""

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
        self.clock = clock
        self.table = TicketTable(process, driver.draw_id)
        # Guards the table, and is never held during I/O. Reentrant, for finalizers.
        self.mutex = Mutex(threading.RLock())
        self.stopped = False
        self._driver = driver
        self._chance = chance
        self._alarm = driver.alarm()
        self._next_round = math.inf
        self._servers: dict[Hashable, _Server] = collections.defaultdict(_Server)
        self._dropped: collections.deque[tuple[Ticket, bool]] = collections.deque()
        self.start = driver.once(self._run)

    @property
    def process(self) -> str:
        return self.table.process

    def draw_new_process_id(self) -> None:
        """It keeps its first part, by which the store knows a ticket from before as ours."""
        with self.mutex:
            if not self.table.tickets:
                first_id = self.table.process.partition(".")[0]
                self.table.process = f"{first_id}.{self._driver.draw_id()}"

    def hear(self, message: Message) -> None:
        with self.mutex:
            self.table.hear(message)
        if message.kind not in ("offer", "ask"):  # those are for a ticket's caller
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

    def is_idle(self) -> bool:
        """It takes no mutex, since the backend asks while it holds one of its own."""
        return all(schedule.is_idle() for schedule in list(self.table.schedules.values()))

    def runner_of(self, ticket_id: str) -> Callable[[], object] | None:
        if not (ticket := self.table.tickets.get(ticket_id)):
            return None
        owner = ticket.owner()
        return (owner and owner.runner) or (lambda: None)

    # Changes to tickets. Each takes the mutex, and files a ticket whose state it may have changed.

    def lose(self, tickets: Iterable[Ticket]) -> None:
        with self.mutex:
            for ticket in tickets:
                ticket.lose()
                self.table.file(ticket)

    def forget(self, ticket: Ticket) -> None:
        """After its release, leave it to expire. This process will never put it back."""
        with self.mutex:
            ticket.finish()
            self.table.file(ticket)

    def mark_finishing(self, tickets: Iterable[Ticket], finishing: bool = True) -> None:
        """Whether their work has committed. The store learns of that with the next renewal."""
        with self.mutex:
            for ticket in tickets:
                ticket.mark_finishing(finishing)

    def release(
        self,
        holds: Iterable[SharedHold],
        lease_id: int,
        min_hold: float = 0,
        hand_over: tuple[float, str] | None = None,
    ) -> list[Ticket]:
        """Take a lease off its holds, and release together those that no other lease needs.

        It is safe to repeat. Pass the result to `callers.finish`, which tells the store.
        """
        released = []
        with self.mutex:
            now = self.clock()
            for hold in holds:
                if ticket := hold.drop_lease(now, lease_id, min_hold, hand_over):
                    released.append(ticket)
        return released

    def ask(self, tickets: Sequence[Ticket]) -> Request:
        with self.mutex:
            return self.table.ask(self.clock(), tickets)

    def requests_for(self, tickets: Iterable[Ticket]) -> list[Request]:
        """Their renewals and unlocks."""
        with self.mutex:
            return self.table.requests_for(self.clock(), tickets)

    def expire(self, ticket: Ticket) -> None:
        """End it if its time is up."""
        with self.mutex:
            ticket.time_passed(self.clock())
            self.table.file(ticket)

    def start_lease(self, tickets: Sequence[Ticket], fresh: Sequence[Ticket]) -> None:
        """All its names are there. The fresh ones count from the last, and all share one fence."""
        with self.mutex:
            fence = max(ticket.fence for ticket in tickets)
            for ticket in fresh:
                ticket.start_clock(fresh[-1].granted_at)
            for ticket in tickets:
                ticket.want_fence(fence)

    def accept_offer(self, ticket: Ticket) -> list[Request]:
        """Make it a holder if its offer is good. Returns the claim to its whole lease, if due."""
        with self.mutex:
            now = self.clock()
            if not ticket.accept_offer(now):
                return []
            self.table.file(ticket)
            has_whole_lease = ticket.kept_until >= ticket.deadline
            return [] if has_whole_lease else self.table.requests_for(now, (ticket,))

    def apply(self, request: Request, outcome: Outcome) -> None:
        table = self.table
        with self.mutex:
            revision = table.revision
            if type(outcome) is Reply and outcome.epoch:
                self._report_epoch(request.shard, outcome.epoch)
            table.apply(self.clock(), request, outcome)
        # The reply to a caller may be the last thing that a roll call's answer was waiting for.
        if table.revision != revision or table.schedules[request.shard].tracker.owes_answer:
            self.wake()
        if not table.tickets:
            self.backend.note_no_tickets()

    def _report_epoch(self, shard: Shard, epoch: Epoch) -> None:
        follows_one_that_we_knew = self.table.schedules[shard].tracker.last_id not in (0, epoch.id)
        if epoch.previous or follows_one_that_we_knew:
            self.backend.history.record_forgetting(epoch)
        if epoch.new:
            self._spread_news(shard)

    def _spread_news(self, shard: Shard) -> None:
        """Begin the neighbours' roll calls now, or each would pause its callers in turn."""
        now = self.clock()
        server = self._servers[self.backend.server_of(shard)]
        if now >= server.spread_at + GRACE:
            server.spread_at = now
            for other in self.backend.neighbours(shard):
                self.table.schedule_of(other).tracker.wants_heartbeat |= other != shard
            self.wake()

    async def _run(self) -> None:
        while not (self.stopped or self._is_no_longer_needed()):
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

    def _is_no_longer_needed(self) -> bool:
        if not self.backend.retired:
            return False
        return all(ticket.state == RESTING for ticket in list(self.table.tickets.values()))

    def _round(self, now: float) -> float:
        """Start what is due, and return when the next round is."""
        while self._dropped:
            self._let_go(now, *self._dropped.popleft())
        next_round = now + self._driver.longest_sleep
        work: dict[_Server, list[Schedule]] = {}
        for shard, schedule in list(self.table.schedules.items()):
            if schedule.is_idle():
                continue
            self.table.review(now, schedule)
            if (review_at := schedule.review_at()) <= now:
                review_at = self.clock() + _PAUSE_BETWEEN_REVIEWS
            server = self._servers[self.backend.server_of(shard)]
            send_at = math.inf if server.busy else max(schedule.send_at(), server.retry_at)
            if send_at <= now:
                work.setdefault(server, []).append(schedule)
                send_at = math.inf
            next_round = min(next_round, review_at, send_at)
        for server, schedules in work.items():
            self._driver.spawn(functools.partial(self._serve, server, schedules))
            server.busy = True
        return next_round

    def _let_go(self, now: float, ticket: Ticket, free: bool) -> None:
        if free:
            ticket.release(now)
        elif ticket.state == HOLDING:
            _warn_soon("Lock %r was dropped unreleased, and will expire.", ticket.name)
            ticket.stop_renewing()
        self.table.file(ticket)

    async def _serve(self, server: _Server, schedules: list[Schedule], port: Port) -> None:
        """One exchange. Its requests are made just before they are sent."""
        failure: LockUnavailable | None = None
        requests: list[Request] = []
        released: list[Ticket] = []
        timeout = TIMEOUT
        try:
            with self.mutex:
                requests, released = self._gather(self.clock(), schedules)
            tickets = [ticket for request in requests for ticket in request.tickets]
            timeout = timeout_for(ticket for ticket in tickets if ticket.state == HOLDING)
            if requests and not self.stopped:
                outcomes = await port.exchange(self.backend, requests, timeout)
                for request, outcome in zip(requests, outcomes, strict=True):
                    self.apply(request, outcome)
                    if not isinstance(outcome, Reply | Moving):  # a move pauses only its shard
                        failure = outcome
        except Exception as error:
            logger.exception("Renewing locks failed.")
            failure = LockUnavailable(str(error))
            with self.mutex:
                for schedule in schedules:
                    schedule.review_all()
        finally:
            with self.mutex:
                server.busy = False
                if failure:
                    self._back_off(server, failure, timeout)
                elif requests:
                    server.failures = 0
            self.wake()
        for ticket in released:  # its caller has gone on, so this is all that can be done
            if ticket.lost and self.clock() < ticket.kept_until:
                logger.error("Lock %r may have been lost before it was released.", ticket.name)

    def _gather(self, now: float, schedules: list[Schedule]) -> tuple[list[Request], list[Ticket]]:
        """The requests that are due, and those of their tickets whose work ended while sure."""
        schedules = sorted(schedules, key=attrgetter("served_at"))
        due: dict[Schedule, list[Ticket]] = {schedule: [] for schedule in schedules}
        for schedule in schedules:
            self.table.review(now, schedule)
        room = _TICKETS_PER_EXCHANGE
        for urgency in Urgency:  # so that one shard's waiters give way to another's holders too
            if urgency is Urgency.CHECK_IN:  # a few always go, however many locks are put back
                room = max(room, BATCH)
            for schedule in schedules:
                tickets = schedule.take_due(now, urgency, most=room)
                due[schedule] += tickets
                room -= len(tickets)
        requests: list[Request] = []
        released: list[Ticket] = []
        for schedule, tickets in due.items():
            released += [ticket for ticket in tickets if ticket.state in RELEASED_SURE]
            requests += self.table.requests_for(now, tickets)
            if now >= schedule.heartbeat_at():
                requests.append(self.table.heartbeat(now, schedule))
        for request in requests:
            request.by_keeper = True
        return requests, released

    def _back_off(self, server: _Server, failure: LockUnavailable, timeout: float) -> None:
        if not server.failures:
            _warn_soon("Locks can't be renewed or released, and will be retried: %s", failure)
        # The first failure may only be a connection that was closed as unused.
        server.retry_at = self.clock() + backoff(server.failures, timeout / 2, self._chance)
        server.failures += 1


def _warn_soon(text: str, *values: object) -> None:
    """A log handler may be slow, or wait for the keeper, as one that writes to a database does."""
    with contextlib.suppress(NoThread):
        report_soon(functools.partial(logger.warning, text, *values))


def timeout_for(holders: Iterable[Ticket]) -> float:
    """Short enough to renew again within each lease, when a reply goes missing.

    But long enough for a slow link, or one short lease would fail all that share its exchanges.
    """
    timeout = TIMEOUT
    for holder in holders:
        needed = max(holder.ttl / 4, 2 * holder.tracker.round_trip, _SHORTEST_TIMEOUT)
        timeout = min(timeout, needed)
    return timeout
