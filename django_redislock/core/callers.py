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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from ..contract.info import HolderInfo
from ..contract.messages import (
    GRACE,
    OFFER_LEASE,
    TIMEOUT,
    Moving,
    Reply,
    Slow,
    Unacknowledged,
    Unreachable,
    Verdict,
)
from ..contract.tries import TRIES
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..utils.batches import batches
from .keeper import Keeper, timeout_for
from .ports import Port
from .table import BATCH
from .ticket import (
    CHECK_IN_EVERY,
    HOLDING,
    MISSING,
    OFFERED,
    RELEASE_UNSENT,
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
_PAUSE_WHILE_MOVING = 0.05
_TRIES_WHILE_MOVING = 2 * TIMEOUT / _PAUSE_WHILE_MOVING
# A lock that is to stay taken needs its process to tell the store, and that may be about to exit.
_LONGEST_PARKING = 3.0


@dataclass(slots=True)
class _Caller:
    """One caller's wait for its names."""

    keeper: Keeper
    port: Port
    give_up_at: float
    rides_out_outages: bool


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
    caller = _Caller(keeper, port, give_up_at, rides_out_outages)
    fresh = [ticket for ticket in tickets if ticket.state in UNGRANTED]
    if adopts:
        for ticket, source in zip(tickets, adopts, strict=True):
            await _acquire(caller, (ticket,), adopts=source)
    elif len(fresh) == 1:
        await _acquire(caller, fresh)
    else:
        await _acquire_several(caller, fresh)
    if fresh and (len(tickets) > 1 or fresh[0].terms.max_hold):
        keeper.start_lease(tickets, fresh)
        with_a_lower_fence = [ticket for ticket in tickets if ticket.wanted_fence > ticket.fence]
        if with_a_lower_fence:
            until = give_up_at if rides_out_outages else -math.inf
            await renew(keeper, with_a_lower_fence, port, give_up_at=until)


async def _acquire_several(caller: _Caller, tickets: Sequence[Ticket]) -> None:
    """Neighbours in one shard are tried together, which keeps the order that rules out deadlock."""
    for _, neighbours in itertools.groupby(tickets, attrgetter("tracker")):
        for batch in batches(list(neighbours), caller.keeper.backend.most_names_in_an_ask):
            if len(batch) > 1:
                await _acquire(caller, batch)
            for ticket in batch:
                if ticket.state in UNGRANTED:
                    await _acquire(caller, (ticket,))


async def _acquire(
    caller: _Caller, tickets: Sequence[Ticket], adopts: tuple[str, str] | None = None
) -> None:
    """One ticket waits its turn. Several are left as they are unless all are free."""
    keeper = caller.keeper
    ticket = tickets[0]
    # This may begin long after the wait has ended: in a second chance, or late in a long list.
    overtime_ends = max(caller.give_up_at, keeper.clock()) + _OVERTIME
    failures = 0
    while True:
        news = _news_of(ticket)
        request = keeper.ask(tickets)
        request.may_queue = request.sent_at < caller.give_up_at
        request.adopts = adopts
        [outcome] = await caller.port.exchange(keeper.backend, (request,))
        keeper.apply(request, outcome)
        if ticket.was_granted:
            keeper.wake(request.sent_at + ticket.ttl / RENEWALS_PER_LEASE)  # for a short ttl
            return
        left = caller.give_up_at - keeper.clock()
        if isinstance(outcome, LockUnavailable):
            failures += 1
            patience = left if caller.rides_out_outages else 0
            pause = _pause_after_failure(outcome, failures, ticket, patience)
        elif "apart" in outcome.verdicts:
            return
        else:
            failures = 0
            _raise_if_refused(outcome, ticket.name, left)
            if keeper.clock() > overtime_ends:
                _raise_if_undecided(outcome, ticket.name)
            pause = _pause_after_reply(outcome, ticket, left)
        if pause:
            await _sleep(keeper, ticket, news, pause, caller.port)
            if _accept_offer(keeper, ticket):
                return


def _pause_after_failure(
    error: LockUnavailable, failures: int, ticket: Ticket, left: float
) -> float:
    """How long to sleep before the next try. Raises if there is to be none."""
    if isinstance(error, Moving) and failures < _TRIES_WHILE_MOVING:
        return _PAUSE_WHILE_MOVING if failures > 1 else 0
    if isinstance(error, Unreachable) and failures < TRIES:
        return 0
    # A store that is down is reported at once, unless the caller has a place in line to lose or
    # waits for ever. One that is slow is waited for. The keeper wakes us when it gets through.
    worth_waiting_for = Unreachable if left == math.inf else Slow
    has_a_place = ticket.sequence > 0
    if left > 0 and (has_a_place or isinstance(error, worth_waiting_for | Unacknowledged)):
        return min(left, _LONGEST_SLEEP)
    raise LockUnavailable(str(error), name=ticket.name) from error.__cause__


def _pause_after_reply(reply: Reply, ticket: Ticket, left: float) -> float:
    verdict = _verdict_of(reply)
    if verdict == "queued":
        return min(max(left, 0), _LONGEST_SLEEP)
    if verdict == "unsent":
        return CHECK_IN_EVERY / 5
    if verdict in ("recovering", "paused"):
        return min(CHECK_IN_EVERY, ticket.ttl / 3)
    return 0


def _raise_if_refused(reply: Reply, name: str, left: float) -> None:
    verdict = _verdict_of(reply)
    if verdict == "busy":
        raise LockBusy(f"Lock {name!r} {_held_by(reply.holder)}.", name=name, holder=reply.holder)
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


def _raise_if_undecided(reply: Reply, name: str) -> None:
    verdict = _verdict_of(reply)
    if verdict == "queued":
        return
    awaited = reply.awaited or "a process that may hold it"
    reason = f"the server has lost its data, and is waiting to hear from {awaited}"
    if verdict == "granted":
        reason = "the server takes longer to answer than the ttl allows"
    raise LockUnavailable(f"Lock {name!r} can't be granted yet: {reason}.", name=name)


def _verdict_of(reply: Reply) -> Verdict:
    """The news of another epoch comes without one."""
    return reply.verdicts[0] if reply.verdicts else "again"


def _held_by(holder: HolderInfo | None) -> str:
    if holder and holder.in_transit:
        return f"is on its way to a task, from {holder}"
    if holder and holder.resting:
        return f"stays taken for {holder.expires_in:.0f} s more, after a run of {holder}"
    return f"is held by {holder or 'another program'}"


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
    if ticket.was_granted:
        keeper.wake(ticket.due_at())
    return ticket.was_granted


async def confirm(keeper: Keeper, ticket: Ticket, port: Port) -> None:
    """Wait until a holder that is in doubt is sure or lost."""
    while True:
        with keeper.mutex:
            now = keeper.clock()
            news = _news_of(ticket)
            if is_lost(keeper, ticket) or ticket.state != HOLDING or now < ticket.sure_until:
                return
        keeper.wake()
        await _sleep(keeper, ticket, news, min(ticket.deadline - now, CHECK_IN_EVERY), port)


def is_lost(keeper: Keeper, ticket: Ticket) -> bool:
    """By the clock, so it is right even while the keeper hangs."""
    if ticket.state == HOLDING and keeper.clock() >= ticket.deadline:
        keeper.expire(ticket)
    return ticket.lost


async def renew(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, give_up_at: float = -math.inf
) -> None:
    """Ask the store now. Raises `LockUnavailable` if it is down, or slow until `give_up_at`."""
    timeout = timeout_for(tickets)
    started = keeper.clock()
    failures = 0
    while pending := [t for t in tickets if t.state == HOLDING and t.asked_at < started]:
        first = pending[0]
        news = _news_of(first)
        sent, failure = await _report(keeper, pending, timeout, port)
        if failure:
            failures += 1
        if failure and failures >= TRIES:
            left = give_up_at - keeper.clock()
            if left <= 0 or not isinstance(failure, Slow | Unacknowledged):
                raise LockUnavailable(str(failure), name=first.name) from failure.__cause__
            await _sleep(keeper, first, news, min(left, _LONGEST_SLEEP), port)
        elif not sent and not is_lost(keeper, first):  # it can't be vouched for yet
            await _sleep(keeper, first, news, CHECK_IN_EVERY, port)


async def finish(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, patient: bool = True
) -> None:
    """Tell the store of released tickets, so that `lost` is final. It never fails.

    Those in doubt are lost unless it answers within their leases, or two tries if not `patient`.
    The keeper goes on with whatever is left undone, also if this is interrupted.
    """
    failure = None
    failures = 0
    while failures < TRIES and (pending := [t for t in tickets if t.state in RELEASE_UNSENT]):
        first = pending[0]
        news = _news_of(first)
        sent, failure = await _report(keeper, pending, TIMEOUT, port)
        if failure:
            failures += 1
        if not sent:  # it can't be vouched for yet
            await _await_verdict(keeper, first, news, first.deadline, port)
    if failures >= TRIES and (undone := await _await_the_keeper(keeper, tickets, port, patient)):
        logger.warning("Lock %r was not released, and will be retried: %s", undone.name, failure)
    for ticket in tickets:
        if ticket.state == MISSING:
            await _await_other_try(keeper, ticket, port)


async def _await_the_keeper(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, patient: bool
) -> Ticket | None:
    """Our own tries have failed. Wait where its tries matter, and return one that is left."""
    while pending := [t for t in tickets if t.state in RELEASE_UNSENT]:
        if in_doubt := next((t for t in pending if t.state in RELEASED_IN_DOUBT), None):
            until = in_doubt.deadline if patient else 0
            await _await_verdict(keeper, in_doubt, _news_of(in_doubt), until, port)
        elif parking := [t for t in pending if _is_worth_waiting_to_park(t, keeper.clock())]:
            await _sleep(keeper, parking[0], _news_of(parking[0]), CHECK_IN_EVERY, port)
        else:
            return pending[0]
    return None


async def cut_short(keeper: Keeper, tickets: Sequence[Ticket], seconds: float, port: Port) -> None:
    """Count holders as lost, and have the store end their leases within so long. It never fails.

    It is for work that can't be stopped, and so must not be released, as the process exits.
    """
    holders = [ticket for ticket in tickets if ticket.state == HOLDING]
    keeper.lose(holders)
    for batch in _batches_by_shard(holders):
        request = keeper.table.expiry(keeper.clock(), batch, seconds)
        for _ in range(TRIES):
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
    sent = False
    failure = None
    for batch in _batches_by_shard(tickets) if len(tickets) > 1 else (tickets,):
        requests = keeper.requests_for(batch)
        if not requests:
            continue
        sent = True
        outcomes = await port.exchange(keeper.backend, requests, timeout)
        for index, outcome in enumerate(outcomes):
            keeper.apply(requests[index], outcome)
            if isinstance(outcome, LockUnavailable):
                failure = outcome
        if failure:
            break
    return sent, failure


def _batches_by_shard(tickets: Sequence[Ticket]) -> Iterator[Sequence[Ticket]]:
    by_shard = collections.defaultdict(list)
    for ticket in tickets:
        by_shard[ticket.tracker].append(ticket)
    for neighbours in by_shard.values():
        yield from batches(neighbours, BATCH)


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
