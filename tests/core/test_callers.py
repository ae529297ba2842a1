"""How long a caller waits, how often it asks, and what it is told."""

import contextlib
import math

import pytest

from django_redislock import LockBusy, LockLost, LockUnavailable
from django_redislock.contract.messages import (
    GRACE,
    TIMEOUT,
    Down,
    Moving,
    NoReply,
    Reply,
    Shard,
    Slow,
    TimedOut,
    Unacknowledged,
)
from django_redislock.core import callers
from django_redislock.core.epoch import SURE_FOR
from django_redislock.core.ports import run_blocking

from .support import FENCE, START


def expect(rig, *outcomes, **details):
    """Verdicts or errors, for the next requests."""
    for one in outcomes:
        is_verdict = isinstance(one, str)
        rig.outcomes.append(Reply(rig.subscription, (one,), **details) if is_verdict else one("no"))


def take(rig, wait, tickets=None, **options):
    tickets = tickets or [rig.new()]
    run_blocking(callers.take(rig.keeper, tickets, rig.now + wait, rig, **options))
    return tickets[0]


def finish(rig, *tickets, **options):
    run_blocking(callers.finish(rig.keeper, tickets, rig, **options))


@pytest.mark.parametrize(("wait", "may_queue"), [(0, False), (1, True)])
def test_a_free_lock_takes_one_request(rig, wait, may_queue):
    assert take(rig, wait).state == "holding"
    assert ([request.may_queue for request in rig.sent], rig.sleeps) == ([may_queue], [])


@pytest.mark.parametrize(("ttl", "rings"), [(0.5, 1), (0.7, 0)])
def test_only_a_short_lease_wakes_the_keeper(rig, ttl, rings):
    rig.heartbeat()
    rig.keeper._next_round, rig.rings = START + 0.2, 0
    take(rig, 0, [rig.new(ttl)])
    assert rig.rings == rings


def test_a_waiter_sleeps_until_its_time_is_up_and_then_tries(rig):
    expect(rig, "queued", "queued", "busy")
    with pytest.raises(LockBusy, match="held by another program"):
        take(rig, 25)
    assert (rig.sleeps, rig.sent[-1].may_queue) == ([20, 5], False)


@pytest.mark.parametrize(("ttl", "posts"), [(30, 1), (3, 0)])
def test_an_offer_is_taken_up_with_no_wait_for_a_reply(rig, ttl, posts):
    ticket = rig.new(ttl)
    expect(rig, "queued")
    rig.during_sleep = lambda: rig.hear("offer", ticket, FENCE, ticket.sequence)
    take(rig, 10, [ticket])
    assert (ticket.fence, len(rig.sent), len(rig.posted), rig.now) == (FENCE, 1, posts, START)
    assert (ticket.alarms, rig.tracker.alarms) == ((), {})


def test_a_waiter_that_cannot_post_its_claim_asks_for_its_whole_lease(rig):
    ticket, rig.can_post = rig.new(), False
    expect(rig, "queued")
    rig.during_sleep = lambda: rig.hear("offer", ticket, FENCE, ticket.sequence)
    take(rig, 10, [ticket])
    assert [request.kind for request in rig.sent] == ["ask", "ask"]
    assert ticket.kept_until > START + 29


@pytest.mark.parametrize("news", ["ask", "open"])
def test_news_that_comes_before_the_sleep_is_not_missed(rig, news):
    ticket, apply = rig.new(), rig.keeper.apply
    expect(rig, "queued")
    rig.keeper.apply = lambda *args: (
        apply(*args),
        rig.hear(news, ticket if news == "ask" else None),
    )
    assert (take(rig, 10, [ticket]).state, rig.sleeps) == ("holding", [])


@pytest.mark.parametrize(
    ("error", "wait", "tries"),
    [
        (Down, 10, 2),
        (NoReply, 10, 2),
        (TimedOut, 0, 2),
        (Moving, 0, 80),
        (Unacknowledged, 0, 1),
        (LockUnavailable, math.inf, 1),
        (Slow, 10, 3),
        (TimedOut, 30, 4),
        (Unacknowledged, 10, 2),
    ],
)
def test_how_often_a_newcomer_tries_before_it_reports_a_failure(rig, error, wait, tries):
    expect(rig, *[error] * 100)
    with pytest.raises(LockUnavailable, match="no") as raised:
        take(rig, wait)
    assert (len(rig.sent), raised.value.name) == (tries, "a")
    waited = wait if error in (Slow, TimedOut, Unacknowledged) else 0
    assert rig.now - START == pytest.approx(3.9 if error is Moving else waited)


@pytest.mark.parametrize(
    ("outcomes", "wait"),
    [
        ((TimedOut, TimedOut), 10),
        ((Unacknowledged,), 10),
        ((Down, Down), math.inf),
        (("again", Down, Down), 10),
    ],
)
@pytest.mark.parametrize("rides", [True, False])
def test_a_caller_goes_on_as_soon_as_the_keeper_gets_through(rig, outcomes, wait, rides):
    expect(rig, *outcomes)
    rig.during_sleep = rig.heartbeat
    if rides:
        assert take(rig, wait).state == "holding"
    else:
        with pytest.raises(LockUnavailable):
            take(rig, wait, rides_out_outages=False)
    assert rig.now == START


def test_only_failures_in_a_row_count(rig):
    expect(rig, NoReply, "again", NoReply)
    assert take(rig, 0).state == "holding"


@pytest.mark.parametrize(
    ("verdict", "details", "reason"),
    [
        ("recovering", {"awaited": "web-3"}, "waiting to hear from web-3"),
        ("paused", {}, "waiting to hear from a process"),
    ],
)
def test_a_try_outstays_the_grace_while_the_lock_may_be_free(rig, verdict, details, reason):
    expect(rig, *[verdict] * 100, **details)
    with pytest.raises(LockUnavailable, match=reason):
        take(rig, 0)
    assert (set(rig.sleeps), rig.now) == ({0.25}, START + GRACE + TIMEOUT + 0.25)


def test_a_try_that_begins_long_after_the_wait_has_ended_gets_the_same_overtime(rig):
    expect(rig, "again", *["recovering"] * 100)
    with pytest.raises(LockUnavailable):
        take(rig, -20)
    assert rig.now == START + GRACE + TIMEOUT + 0.25


def test_grants_that_all_come_too_late_end_in_an_error(rig):
    rig.round_trip = 1
    with pytest.raises(LockUnavailable, match="longer to answer than the ttl"):
        take(rig, 0, [rig.new(ttl=1)])


@pytest.mark.parametrize(
    ("verdict", "error", "waited"), [("unsent", LockBusy, 1), ("gone", LockLost, 0)]
)
def test_a_hand_over_that_is_not_there(rig, verdict, error, waited):
    expect(rig, *[verdict] * 100)
    with pytest.raises(error, match="can't be resumed"):
        take(rig, 1, adopts=[("id", "proof")])
    assert (rig.sent[0].adopts, rig.now - START) == (
        ("id", "proof"),
        pytest.approx(waited, abs=0.06),
    )


def test_names_that_are_not_all_free_are_taken_in_turn_and_share_the_last_fence(rig):
    tickets, rig.round_trip = [rig.new(max_hold=20), rig.new(max_hold=20)], 0.25
    expect(rig, "apart")
    expect(rig, "granted", fence=FENCE - 1)
    take(rig, 10, tickets)
    assert [(r.kind, r.tickets) for r in rig.sent] == [
        ("ask", tickets),
        ("ask", tickets[:1]),
        ("ask", tickets[1:]),
        ("renew", tickets[:1]),
    ]
    assert {(t.fence, t.granted_at, t.ends_at) for t in tickets} == {
        (FENCE, START + 0.75, START + 20.75)
    }


@pytest.mark.parametrize(
    ("error", "wait", "rides", "succeeds"),
    [
        (Slow, 10, True, True),
        (Unacknowledged, 10, True, True),
        (Slow, 0, True, False),
        (Slow, 10, False, False),
        (Down, 10, True, False),
    ],
)
def test_sharing_a_fence_rides_out_slowness_as_asking_does(rig, error, wait, rides, succeeds):
    tickets, rig.round_trip, rig.during_sleep = [rig.new(), rig.new()], 0.25, rig.heartbeat
    expect(rig, "apart")
    expect(rig, "granted", fence=FENCE - 1)
    expect(rig, "granted", fence=FENCE)
    expect(rig, error, error, error)
    with contextlib.nullcontext() if succeeds else pytest.raises(LockUnavailable):
        take(rig, wait, tickets, rides_out_outages=rides)
    assert (tickets[0].fence == FENCE, len(rig.sleeps)) == (succeeds, 2 * succeeds)


def test_names_are_asked_for_in_order_and_released_by_shard(rig):
    other = Shard(b"other")
    tickets = [rig.new(), rig.new(), rig.new(shard=other), rig.new()]
    take(rig, 0, tickets)
    take(rig, 0, tickets[:1])  # it has been granted
    finish(rig, *map(rig.released, tickets))
    sizes = [(request.kind, len(request.intents)) for request in rig.sent]
    assert sizes == [("ask", 2), ("ask", 1), ("ask", 1), ("unlock", 3), ("unlock", 1)]


@pytest.mark.parametrize("answered", [True, False])
def test_a_holder_in_doubt_waits_for_the_keeper_or_its_deadline(rig, answered):
    ticket = rig.holder()
    run_blocking(callers.confirm(rig.keeper, ticket, rig))
    assert rig.sleeps == []
    rig.now += SURE_FOR
    rig.during_sleep = lambda: answered and rig.run(0)
    run_blocking(callers.confirm(rig.keeper, ticket, rig))
    assert (ticket.lost, rig.owner.losses) == (not answered, int(not answered))
    assert rig.now == pytest.approx(START + SURE_FOR if answered else ticket.deadline)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_renewal_on_request_tries_twice(rig, failures):
    ticket = rig.holder(ttl=4)
    rig.now += 1
    expect(rig, *[NoReply] * failures)
    if failures == 1:
        run_blocking(callers.renew(rig.keeper, [ticket], rig))
        assert ticket.asked_at == rig.now
    else:
        with pytest.raises(LockUnavailable):
            run_blocking(callers.renew(rig.keeper, [ticket], rig))
    assert (rig.timeouts, rig.sleeps) == ([1, 1], [])


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("announced", [False, True])
def test_a_ticket_that_is_not_yet_vouched_for_waits_for_the_announcement(rig, released, announced):
    ticket = rig.holder()
    rig.now += 1
    rig.learn(20)
    rig.during_sleep = lambda: announced and rig.hear("roll", number=20)
    if released:
        finish(rig, rig.released(ticket))
    else:
        run_blocking(callers.renew(rig.keeper, [ticket], rig))
    assert ticket.lost is not announced
    assert rig.now == (START + 1 if announced else pytest.approx(ticket.deadline, abs=0.25))


@pytest.mark.parametrize(
    ("in_doubt", "rest", "patient", "waited", "state"),
    [
        (False, 0, True, 0, "leaving"),
        (False, 60, True, 3, "parking"),
        (False, 60, False, 3, "parking"),
        (False, 1, True, 1, "parking"),
        (True, 0, True, 29.848 - SURE_FOR, "leaving, lost"),
        (True, 60, False, 0, "leaving, lost"),
    ],
)
def test_how_long_a_release_waits_in_an_outage(rig, caplog, in_doubt, rest, patient, waited, state):
    ticket = rig.holder()
    rig.now += SURE_FOR * in_doubt
    expect(rig, Down, Down)
    finish(rig, rig.released(ticket, rest), patient=patient)
    assert (ticket.state, rig.now - ticket.released_at) == (state, pytest.approx(waited))
    assert (len(rig.sent), "will be retried" in caplog.text) == (2, True)


@pytest.mark.parametrize(
    ("in_doubt", "rest", "state"), [(True, 0, "ended"), (False, 60, "resting")]
)
def test_a_release_that_waits_ends_when_the_keeper_gets_through(rig, caplog, in_doubt, rest, state):
    ticket = rig.holder()
    rig.now += SURE_FOR * in_doubt
    expect(rig, Down, Down)
    rig.during_sleep = lambda: rig.run(0.25)
    finish(rig, rig.released(ticket, rest))
    assert (ticket.state, len(rig.sleeps)) == (state, 1)
    assert "was not released" not in caplog.text


@pytest.mark.parametrize(
    ("keepers", "lost"), [(NoReply(), False), ("freed", False), ("gone", True), (None, True)]
)
def test_a_release_that_finds_its_ticket_gone_waits_a_while_for_the_keepers(rig, keepers, lost):
    ticket = rig.released(rig.holder(ttl=1))
    keepers_try = rig.request(ticket)
    rig.outcomes.append(Reply(rig.subscription, ["gone"]))

    def comes_back_after_the_lease():
        if keepers and rig.now >= START + 2:
            rig.reply(keepers_try, keepers)

    rig.during_sleep = comes_back_after_the_lease
    run_blocking(callers.finish(rig.keeper, [ticket], rig))
    assert (ticket.lost, rig.now - START) == (lost, 2 if keepers else 4)
