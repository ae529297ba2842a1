"""What callers wait for: a grant, a confirmation and a release.

A caller sends its own requests, so a free lock involves no other thread. When it has to wait, it
sleeps until there is news of its ticket or its shard, and the keeper does the rest meanwhile. It
notes the count of news before it sends a request, so that none is missed before the sleep begins.

One body serves sync and async callers, every mode of lock, and every backend.
"""

from __future__ import annotations

import collections
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from operator import attrgetter

from ..contract.messages import (
    GRACE,
    OFFER_LEASE,
    TIMEOUT,
    Moving,
    Reply,
    Slow,
    Unacknowledged,
    Unreachable,
)
from ..exceptions import LockBusy, LockLost, LockUnavailable
from .keeper import Keeper, timeout_for
from .ports import Port
from .table import BATCH
from .ticket import (
    CHECK_IN_EVERY,
    ENDING,
    HOLDING,
    MISSING,
    OFFERED,
    RELEASED_IN_DOUBT,
    RENEWALS_PER_LEASE,
    TO_PARK,
    UNGRANTED,
    Ticket,
)

logger = logging.getLogger("django_redislock")

_LONGEST_SLEEP = 20.0
# While it is not yet known whether a lock is free, even `wait=0` stays this much longer.
_OVERTIME = GRACE + TIMEOUT
_TRIES = 2  # the first may meet a connection that the server closed for being idle
_PAUSE_WHILE_MOVING = 0.05
# A lock that is to stay taken needs its process to tell the store, and that may be about to exit.
_LONGEST_PARKING = 3.0


async def take(
    keeper: Keeper,
    tickets: Sequence[Ticket],
    give_up_at: float,
    port: Port,
    adopts: Sequence[tuple[str, str]] = (),
    rides_out_outages: bool = True,
) -> None:
    """Get those granted that are still waiting, in order. After an error, release them.

    `adopts` has, for each ticket, the id and the proof of one that it takes over.
    Without `rides_out_outages`, a store that fails twice is an error even if there is time left.
    """
    try:
        keeper.start()
    except LockUnavailable as error:
        raise LockUnavailable(str(error), name=tickets[0].name) from error.__cause__
    if len(tickets) == 1:
        fresh = tickets if tickets[0].state in UNGRANTED else ()
    else:
        fresh = [ticket for ticket in tickets if ticket.state in UNGRANTED]
    if adopts:
        for ticket, source in zip(tickets, adopts, strict=True):
            await _acquire(keeper, (ticket,), give_up_at, port, rides_out_outages, source)
    elif len(fresh) == 1:
        await _acquire(keeper, fresh, give_up_at, port, rides_out_outages)
    else:
        for batch in _batches(fresh):
            if len(batch) > 1:
                await _acquire(keeper, batch, give_up_at, port, rides_out_outages)
            for ticket in batch:
                if ticket.state in UNGRANTED:
                    await _acquire(keeper, (ticket,), give_up_at, port, rides_out_outages)
    if fresh and (len(tickets) > 1 or fresh[0].terms.max_hold):
        with keeper.mutex:
            fence = max(ticket.fence for ticket in tickets)
            for ticket in fresh:
                ticket.start_clock(fresh[-1].granted_at)
            for ticket in tickets:
                ticket.want_fence(fence)
        if lower := [ticket for ticket in tickets if ticket.wanted_fence > ticket.fence]:
            await renew(keeper, lower, port, give_up_at if rides_out_outages else -math.inf)


def _batches(tickets: Sequence[Ticket]) -> list[list[Ticket]]:
    """Neighbours in one shard. Taking them together keeps the order that rules out deadlock."""
    runs = (list(run) for _, run in itertools.groupby(tickets, attrgetter("tracker")))
    return [run[start : start + BATCH] for run in runs for start in range(0, len(run), BATCH)]


def _batches_by_shard(tickets: Sequence[Ticket]) -> list[list[Ticket]]:
    by_shard = collections.defaultdict(list)
    for ticket in tickets:
        by_shard[ticket.tracker].append(ticket)
    return [batch for some in by_shard.values() for batch in _batches(some)]


async def _acquire(
    keeper: Keeper,
    tickets: Sequence[Ticket],
    give_up_at: float,
    port: Port,
    rides_out_outages: bool,
    adopts: tuple[str, str] | None = None,
) -> None:
    """One ticket waits its turn. Several are left as they are unless all are free."""
    ticket, clock, failures = tickets[0], keeper.clock, 0
    while True:
        with keeper.mutex:
            now, news = clock(), ticket.news + ticket.tracker.news
            request = keeper.table.ask(now, tickets)
        request.may_queue, request.adopts = now < give_up_at, adopts
        [reply] = await port.exchange(keeper.backend, (request,))
        keeper.apply(request, reply)
        if ticket.fence:
            return keeper.wake(now + ticket.ttl / RENEWALS_PER_LEASE)  # matters for a short ttl
        left = give_up_at - clock()
        if isinstance(reply, LockUnavailable):
            failures += 1
            pause = _pause_after(reply, failures, ticket, left if rides_out_outages else 0)
        elif "apart" in reply.verdicts:
            return
        else:
            failures = 0
            pause = _pause_before_asking_again(reply, ticket, left)
        if pause:
            await _sleep(keeper, ticket, news, pause, port)
            if _accept_offer(keeper, ticket):
                return


def _pause_after(error: LockUnavailable, failures: int, ticket: Ticket, left: float) -> float:
    """How long to sleep before the next try. Raises if there is to be none."""
    if isinstance(error, Moving) and failures < 2 * TIMEOUT / _PAUSE_WHILE_MOVING:
        return _PAUSE_WHILE_MOVING if failures > 1 else 0
    if isinstance(error, Unreachable) and failures < _TRIES:
        return 0
    # A store that is down is reported at once, unless the caller has a place in line to lose or
    # waits for ever. One that is slow is waited for. The keeper wakes us when it gets through.
    may_pass = Unreachable if left == math.inf else Slow
    if left > 0 and (ticket.sequence or isinstance(error, may_pass | Unacknowledged)):
        return min(left, _LONGEST_SLEEP)
    raise LockUnavailable(str(error), name=ticket.name) from error.__cause__


def _pause_before_asking_again(reply: Reply, ticket: Ticket, left: float) -> float:
    """Raises if the reply is a refusal."""
    name, verdict = ticket.name, reply.verdicts[0] if reply.verdicts else "again"
    if verdict == "queued":
        return min(max(left, 0), _LONGEST_SLEEP)
    if verdict == "busy":
        holder = reply.holder
        if holder and holder.in_transit:
            held_by = f"is on its way to a task, from {holder}"
        elif holder and holder.resting:
            held_by = f"stays taken for {holder.expires_in:.0f} s more, after a run of {holder}"
        else:
            held_by = f"is held by {holder or 'another program'}"
        raise LockBusy(f"Lock {name!r} {held_by}.", name=name, holder=holder)
    if verdict == "gone":
        raise LockLost(
            f"Lock {name!r} can't be resumed: its token has expired, has been used, or is not one "
            "that hand_over() gave.",
            name=name,
        )
    if verdict == "unsent" and left <= 0:
        raise LockBusy(
            f"Lock {name!r} can't be resumed yet: its sender's transaction is open.", name=name
        )
    if left < -_OVERTIME:
        awaited = reply.awaited or "a process that may hold it"
        reason = f"the server has lost its data, and is waiting to hear from {awaited}"
        if verdict == "granted":
            reason = "the server takes longer to answer than the ttl allows"
        raise LockUnavailable(f"Lock {name!r} can't be granted yet: {reason}.", name=name)
    if verdict == "unsent":
        return CHECK_IN_EVERY / 5
    return min(CHECK_IN_EVERY, ticket.ttl / 3) if verdict in ("recovering", "paused") else 0


def _accept_offer(keeper: Keeper, ticket: Ticket) -> bool:
    """Start work on a message alone. If this is False, the caller asks instead.

    An offer's lease is short, and the work may stall the process at once. So an offer is accepted
    only if the claim to the whole lease can be sent first.
    """
    if ticket.state != OFFERED:
        return False
    if ticket.ttl > OFFER_LEASE:
        keeper.backend.post(ticket.tracker.shard, lambda: keeper.accept_offer(ticket))
    else:
        keeper.accept_offer(ticket)
    if ticket.fence:
        keeper.wake(ticket.due_at())
    return bool(ticket.fence)


async def confirm(keeper: Keeper, ticket: Ticket, port: Port) -> None:
    """Wait until a holder that is in doubt is sure or lost."""
    while True:
        with keeper.mutex:
            now, news = keeper.clock(), _news_of(ticket)
            if is_lost(keeper, ticket) or ticket.state != HOLDING or now < ticket.sure_until:
                return
        keeper.wake()
        await _sleep(keeper, ticket, news, min(ticket.deadline - now, CHECK_IN_EVERY), port)


def is_lost(keeper: Keeper, ticket: Ticket) -> bool:
    """By the clock, so it is right even while the keeper hangs."""
    if ticket.state == HOLDING and keeper.clock() >= ticket.deadline:
        with keeper.mutex:
            ticket.time_passed(keeper.clock())
            keeper.table.file(ticket)
    return ticket.lost


async def renew(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, give_up_at: float = -math.inf
) -> None:
    """Ask the store now. Raises `LockUnavailable` if it is down, or slow until `give_up_at`."""
    timeout = timeout_for(tickets)
    started, failures = keeper.clock(), 0
    while pending := [t for t in tickets if t.state == HOLDING and t.asked_at < started]:
        news = _news_of(pending[0])
        sent, failure = await _report(keeper, pending, timeout, port)
        if failure and (failures := failures + 1) >= _TRIES:
            left = give_up_at - keeper.clock()
            if left <= 0 or not isinstance(failure, Slow | Unacknowledged):
                raise LockUnavailable(str(failure), name=pending[0].name) from failure.__cause__
            await _sleep(keeper, pending[0], news, min(left, _LONGEST_SLEEP), port)
        elif not sent and not is_lost(keeper, pending[0]):
            await _sleep(keeper, pending[0], news, CHECK_IN_EVERY, port)


async def finish(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, patient: bool = True
) -> None:
    """Tell the store of released tickets, so that `lost` is final. It never fails.

    Those in doubt are lost unless it answers within their leases, or two tries if not `patient`.
    The keeper goes on with whatever is left undone, also if this is interrupted.
    """
    failure, failures = None, 0
    while pending := [t for t in tickets if t.state in ENDING]:
        if failures < _TRIES:
            ticket, news = pending[0], pending[0].news + pending[0].tracker.news
            sent, failure = await _report(keeper, pending, TIMEOUT, port)
            failures += failure is not None
            if not sent:
                await _await_verdict(keeper, ticket, news, ticket.deadline, port)
        elif ticket_in_doubt := next((t for t in pending if t.state in RELEASED_IN_DOUBT), None):
            until = ticket_in_doubt.deadline if patient else 0
            await _await_verdict(keeper, ticket_in_doubt, _news_of(ticket_in_doubt), until, port)
        elif parking := [t for t in pending if _is_worth_waiting_to_park(t, keeper.clock())]:
            await _sleep(keeper, parking[0], _news_of(parking[0]), CHECK_IN_EVERY, port)
        else:
            name = pending[0].name
            logger.warning("Lock %r was not released, and will be retried: %s", name, failure)
            break
    for ticket in tickets:
        if ticket.state == MISSING:
            await _await_other_try(keeper, ticket, port)


async def cut_short(keeper: Keeper, tickets: Sequence[Ticket], seconds: float, port: Port) -> None:
    """Count holders as lost, and have the store end their leases within so long. It never fails.

    It is for work that can't be stopped, and so must not be released, as the process exits.
    """
    holders = [ticket for ticket in tickets if ticket.state == HOLDING]
    keeper.lose(holders)
    for batch in _batches_by_shard(holders):
        request = keeper.table.expiry(keeper.clock(), batch, seconds)
        for _ in range(_TRIES):
            [outcome] = await port.exchange(keeper.backend, (request,))
            if isinstance(outcome, Reply | Slow):
                break
        if not isinstance(outcome, Reply):
            return


async def _await_other_try(keeper: Keeper, ticket: Ticket, port: Port) -> None:
    """Ours found the ticket gone. The keeper's may have overtaken it, or the lock was lost."""
    until = keeper.clock() + 2 * TIMEOUT  # a try that has reached the store is over by then
    while True:
        news = _news_of(ticket)
        if ticket.state != MISSING:
            return
        await _await_verdict(keeper, ticket, news, until, port)


async def _await_verdict(
    keeper: Keeper, ticket: Ticket, news: int, until: float, port: Port
) -> None:
    """Sleep a little, or count the ticket as lost if the time is up."""
    if (left := until - keeper.clock()) > 0:
        await _sleep(keeper, ticket, news, min(left, CHECK_IN_EVERY), port)
    else:
        keeper.lose([ticket])


def _is_worth_waiting_to_park(ticket: Ticket, now: float) -> bool:
    until = min(ticket.released_at + _LONGEST_PARKING, ticket.rests_until)
    return ticket.state in TO_PARK and now < until


async def _report(
    keeper: Keeper, tickets: list[Ticket], timeout: float, port: Port
) -> tuple[bool, LockUnavailable | None]:
    """Send what the tickets need, up to the first failure. Returns whether anything was sent."""
    runs = _batches_by_shard(tickets) if len(tickets) > 1 else [tickets]
    sent, failure = False, None
    for run in runs:
        with keeper.mutex:
            requests = keeper.table.requests_for(keeper.clock(), run)
        if requests:
            sent = True
            for index, outcome in enumerate(await port.exchange(keeper.backend, requests, timeout)):
                keeper.apply(requests[index], outcome)
                if isinstance(outcome, LockUnavailable):
                    failure = outcome
        if failure:
            break
    return sent, failure


def _news_of(ticket: Ticket) -> int:
    return ticket.news + ticket.tracker.news


async def _sleep(keeper: Keeper, ticket: Ticket, news: int, seconds: float, port: Port) -> None:
    """Until the ticket has later news than that, or the time is up."""
    alarm = port.alarm()
    ring: Callable[[], None] = alarm.ring
    with keeper.mutex:
        if _news_of(ticket) != news:
            return
        ticket.add_alarm(ring)
    try:
        await alarm.wait(seconds)
    finally:
        with keeper.mutex:
            ticket.remove_alarm(ring)
