"""A ticket's table of states, and its times."""

import math

import pytest

from django_redislock.contract.messages import (
    LONGEST_DELAY,
    Epoch,
    NoReply,
    Unacknowledged,
    Unreachable,
)
from django_redislock.core import ticket as states
from django_redislock.core.epoch import SURE_FOR
from django_redislock.exceptions import LockUnavailable

from .support import FENCE, START


def in_doubt(rig):
    ticket = rig.holder()
    rig.now += SURE_FOR
    return ticket


def after(ticket, event):
    event(ticket)
    return ticket


def offered(rig, **options):
    ticket = rig.waiter(**options)
    rig.hear("offer", ticket, FENCE, ticket.sequence)
    return ticket


def missing(rig):
    ticket = rig.released(rig.holder())
    ticket.intent(rig.now, False)
    rig.reply(rig.request(ticket), "gone")
    return ticket


lose, finish = states.Ticket.lose, states.Ticket.finish
WAYS = {
    "waiting": lambda rig: rig.new(),
    "retrying": lambda rig: rig.ask(rig.new(), "apart"),
    "queued": lambda rig: rig.waiter(),
    "offered": offered,
    "holding": lambda rig: rig.holder(),
    "lost": lambda rig: after(rig.holder(), lose),
    "parking": lambda rig: rig.released(rig.holder(), 60),
    "parking in doubt": lambda rig: rig.released(in_doubt(rig), 60),
    "resting": lambda rig: rig.resting(),
    "leaving": lambda rig: rig.released(rig.holder()),
    "leaving in doubt": lambda rig: rig.released(in_doubt(rig)),
    "missing": missing,
    "leaving, lost": lambda rig: rig.released(after(rig.holder(), lose)),
    "withdrawing": lambda rig: rig.released(rig.waiter()),
    "ended": lambda rig: after(rig.released(rig.holder()), finish),
    "ended, lost": lambda rig: after(rig.released(after(rig.holder(), lose)), finish),
}
UNGRANTED = ("waiting", "retrying", "queued", "offered")
RELEASED = ("parking", "parking in doubt", "leaving", "leaving in doubt")
UNDECIDED = (*RELEASED, "missing")
# What each event does, and to which states. It leaves the others as they are.
EVENTS = {
    "ask": (lambda ticket, rig: ticket.ask(), {"offered": "retrying"}),
    "queued": (
        lambda ticket, rig: ticket.stands_in_line(rig.tracker.session, 99, rig.now),
        {"waiting": "queued", "retrying": "queued"},
    ),
    "called": (lambda ticket, rig: ticket.should_ask(), {"queued": "retrying"}),
    "offered": (lambda ticket, rig: ticket.offered(1, 1), dict.fromkeys(UNGRANTED, "offered")),
    "granted": (
        lambda ticket, rig: (
            rig.heartbeat(),
            ticket.granted(rig.now, 7, rig.tracker.session, rig.now),
        ),
        dict.fromkeys(UNGRANTED, "holding"),
    ),
    "turned away": (
        lambda ticket, rig: ticket.turned_away(rig.now),
        dict.fromkeys(UNGRANTED, "ended"),
    ),
    "released": (
        lambda ticket, rig: ticket.release(rig.now),
        dict.fromkeys(UNGRANTED, "withdrawing")
        | {"waiting": "ended", "holding": "leaving", "lost": "leaving, lost", "missing": "ended"},
    ),
    "revoked": (
        lambda ticket, rig: ticket.revoked(FENCE),
        dict.fromkeys(UNDECIDED, "leaving, lost")
        | {"queued": "retrying", "holding": "lost", "resting": "ended"},
    ),
    "finished": (
        lambda ticket, rig: ticket.finish(),
        dict.fromkeys((*UNGRANTED, *UNDECIDED, "resting", "withdrawing"), "ended")
        | {"leaving, lost": "ended, lost"},
    ),
    "out of time": (
        lambda ticket, rig: ticket.time_passed(rig.now + 9999),
        dict.fromkeys((*UNDECIDED, "leaving, lost"), "ended, lost")
        | dict.fromkeys(("leaving", "withdrawing", "resting"), "ended")
        | {"holding": "lost"},
    ),
}


def test_each_state_has_a_way_to_it():
    assert set(WAYS) == set(states.TRANSITIONS)


@pytest.mark.parametrize("event", EVENTS)
def test_each_event_in_each_state(rig, event):
    happen, changes = EVENTS[event]
    for state, way in WAYS.items():
        ticket = way(rig)
        assert (ticket.state, ticket.lost) == (state, "lost" in state)
        happen(ticket, rig)
        expected = changes.get(state, state)
        assert (state, ticket.state, ticket.lost) == (state, expected, "lost" in expected)


def test_only_a_holder_is_sure_and_a_witness(rig):
    for state, way in WAYS.items():
        ticket = way(rig)
        is_sure, is_witness = ticket.sure_until > rig.now, ticket.id in ticket.session.witnesses()
        assert (state, is_sure, is_witness) == (state, state == "holding", state == "holding")


def test_a_lease_counts_from_its_request_and_ends_a_little_early(rig):
    request = rig.table.ask(rig.now, [ticket := rig.new()])
    rig.now += 1
    rig.reply(request, "granted", fence=FENCE)
    assert (ticket.fence, ticket.granted_at) == (FENCE, START + 1)
    assert ticket.deadline == ticket.kept_until == pytest.approx(START + 29.848, abs=1e-6)
    assert ticket.sure_until == START + SURE_FOR
    request = rig.request(ticket)
    rig.now += 1
    rig.reply(request, "stands")
    assert ticket.deadline == ticket.kept_until == pytest.approx(START + 30.848, abs=1e-6)
    assert ticket.sure_until == START + 1 + SURE_FOR


def test_a_short_lease_ends_before_its_holder_could_be_in_doubt(rig):
    ticket = rig.holder(ttl=1)
    assert ticket.sure_until == ticket.deadline < START + 1
    ticket.time_passed(ticket.deadline - 1e-6)
    assert not ticket.lost
    ticket.time_passed(ticket.deadline)
    assert ticket.lost


@pytest.mark.parametrize(
    ("ttl", "delay", "revoked", "granted"),
    [
        (2, 1, 0, True),
        (2, 1.01, 0, False),
        (30, SURE_FOR - 0.01, 0, True),
        (30, SURE_FOR, 0, False),
        (30, 0, FENCE - 1, True),
        (30, 0, FENCE, False),
    ],
)
def test_a_grant_that_is_old_or_revoked_is_asked_for_again(rig, ttl, delay, revoked, granted):
    request = rig.table.ask(rig.now, [ticket := rig.new(ttl)])
    rig.hear("lost", ticket, revoked)
    rig.hear("lost", ticket, 0)
    rig.now += delay
    rig.reply(request, "granted", fence=FENCE)
    assert (ticket.state, ticket.fence) == (("holding", FENCE) if granted else ("queued", 0))


def test_the_revocation_of_an_earlier_grant_does_no_harm(rig):
    rig.hear("lost", ticket := rig.holder(), FENCE - 1)
    assert not ticket.lost


def test_a_renewal_that_comes_back_after_the_deadline_is_too_late(rig):
    request = rig.request(ticket := rig.holder(ttl=1))
    rig.now = ticket.deadline
    rig.reply(request, "stands")
    assert ticket.lost


def test_an_older_renewal_does_not_undo_a_newer_one(rig):
    older = rig.request(ticket := rig.holder())
    rig.now += 1
    rig.reply(rig.request(ticket), "stands")
    rig.reply(older, "stands")
    assert ticket.asked_at == START + 1


def test_the_verdict_on_an_intent_that_is_out_of_date_is_ignored(rig):
    check_in = rig.request(ticket := offered(rig))
    assert ticket.accept_offer(rig.now)
    rig.reply(check_in, "gone")
    renewal = rig.request(ticket)
    ticket.want_fence(FENCE + 1)
    rig.reply(renewal, "gone")
    renewal = rig.request(ticket)
    rig.reply(renewal, "stands")
    rig.released(ticket)
    rig.reply(renewal, "gone")
    assert (ticket.state, ticket.fence) == ("leaving", FENCE + 1)


def test_an_offer_is_kept_briefly_and_a_failure_leaves_its_holder_in_doubt(rig):
    ticket = offered(rig)
    rig.now += 0.1
    assert ticket.accept_offer(rig.now)
    assert (ticket.fence, ticket.due_at()) == (FENCE, pytest.approx(rig.now + 0.05))
    assert ticket.kept_until == pytest.approx(START + 2.983, abs=1e-6)
    rig.reply(rig.request(ticket), NoReply())
    rig.now += 4
    ticket.time_passed(rig.now)
    assert (ticket.lost, ticket.sure_until) == (False, -math.inf)
    rig.reply(rig.request(ticket), "stands")
    assert ticket.sure_until > rig.now
    assert ticket.kept_until == ticket.deadline


@pytest.mark.parametrize(
    "flaw", ["older than a reply", "before a reply", "expired", "doubt", "used"]
)
def test_an_offer_that_may_be_stale_is_declined(rig, flaw):
    ticket = offered(rig)
    if flaw == "older than a reply":
        rig.reply(rig.request(ticket), "stands")
    elif flaw == "before a reply":
        rig.heartbeat()
        rig.table.ask(rig.now, [ticket := rig.new()])
        rig.hear("offer", ticket, FENCE, 99)
    elif flaw == "expired":
        for _ in range(3):
            rig.now += 0.995
            rig.heartbeat()
    elif flaw == "doubt":
        rig.tracker.end_session()
    else:
        ticket.ask()
    assert not ticket.accept_offer(rig.now)
    assert not ticket.fence


def test_a_release_at_the_deadline_is_a_loss_and_does_not_rest(rig):
    ticket = rig.holder()
    assert ticket.release(ticket.deadline, rest_until=START + 600)
    assert ticket.state == "leaving, lost"
    assert not ticket.release(ticket.deadline)


def test_work_that_ends_soon_after_a_break_is_not_in_doubt(rig):
    """A store that has forgotten grants nothing yet."""
    ticket = rig.holder()
    rig.tracker.end_session()
    rig.now += SURE_FOR - 0.01
    assert rig.released(ticket).state == "leaving"


def test_a_rest_that_is_over_is_not_begun(rig):
    ticket = rig.holder()
    ticket.release(rig.now, rest_until=rig.now)
    assert ticket.state == "leaving"


def test_what_the_store_is_told_of_a_holder_and_of_its_hand_over(rig):
    ticket = rig.holder()
    ticket.mark_finishing()
    rig.now += 2
    intent = ticket.intent(rig.now, False)
    assert (intent.state, intent.lease, intent.fence, intent.age) == ("holding", 30, FENCE, 2)
    assert intent.terms.finishing
    rig.released(ticket, 60, "proof").mark_finishing()
    intent = ticket.intent(rig.now + 1, False)
    assert (intent.state, intent.lease, intent.proof) == ("resting", 59, "proof")
    assert (intent.terms.finishing, intent.terms.worked_for) == (False, 2)
    assert rig.resting().terms.worked_for is None


def test_no_renewal_goes_past_max_hold_or_keeps_a_dropped_lease(rig):
    limited, dropped = rig.holder(max_hold=20), rig.holder()
    limited.start_clock(START + 1)
    dropped.start_clock(START + 1)
    dropped.stop_renewing()
    assert (limited.ttl, limited.intent(START + 15, False).lease) == (20, 6)
    assert dropped.intent(START + 15, False).lease == dropped.deadline - START - 15


@pytest.mark.parametrize(
    ("error", "state", "tombstone"),
    [
        (Unreachable, "ended", None),
        (NoReply, "withdrawing", True),
        (LockUnavailable, "withdrawing", False),
    ],
)
def test_a_failed_ask_is_withdrawn_if_it_may_take_effect(rig, error, state, tombstone):
    ticket = rig.released(rig.ask(rig.new(), error()))
    assert ticket.state == state
    if tombstone is not None:
        assert ticket.intent(rig.now, False).tombstone is tombstone
        assert ticket.over_at() == START + (LONGEST_DELAY if tombstone else 30)


def test_an_ask_that_may_still_arrive_is_stopped_after_a_refusal_or_a_rest(rig):
    refused = rig.ask(rig.ask(rig.new(), NoReply()), "busy")
    rested = rig.released(rig.ask(rig.ask(rig.new(), NoReply()), "granted", fence=FENCE), 5)
    rig.reply(rig.request(rested), "stands")
    rested.time_passed(START + 5)
    for ticket in (refused, rested):
        assert (ticket.state, ticket.over_at()) == ("withdrawing", START + LONGEST_DELAY)
        request = rig.request(ticket)
        assert request.intents[0].tombstone
        rig.reply(request, "gone")
        assert ticket.state == "ended"


def test_an_answered_unlock_does_not_account_for_an_ask_that_is_still_out(rig):
    ticket = rig.released(rig.ask(rig.ask(rig.new(), NoReply()), "granted", fence=FENCE))
    rig.flush()
    rig.reply(rig.request(ticket), Unreachable())
    assert rig.request(ticket).intents[0].tombstone


def test_a_restore_that_may_still_arrive_is_stopped_too(rig):
    answered, unanswered = rig.holder(), rig.holder()
    rig.flush()
    rig.reply(rig.request(answered), "stands")
    rig.reply(rig.request(unanswered), NoReply())
    request = rig.request(rig.released(answered), rig.released(unanswered))
    assert [intent.tombstone for intent in request.intents] == [False, True]


@pytest.mark.parametrize("rest", [0, 60])
@pytest.mark.parametrize(
    ("earlier", "verdict", "circumstance", "lost"),
    [
        (None, "freed", "", False),
        (None, "gone", "", True),
        (NoReply, "gone", "", False),
        (NoReply, "revoked", "", True),
        (Unreachable, "gone", "", True),
        (NoReply, "gone", "flush", True),
        (NoReply, "gone", "in doubt", False),
        (NoReply, "gone", "nameless server", False),
        (NoReply, "gone", "in doubt, nameless server", True),
        (NoReply, "gone", "expired offer", True),
    ],
)
def test_a_missing_ticket_is_a_loss_unless_an_earlier_try_explains_it(
    rig, rest, earlier, verdict, circumstance, lost
):
    if "nameless" in circumstance:
        rig.learn(11, server="")
    if circumstance == "expired offer":
        (ticket := offered(rig)).accept_offer(rig.now)
        rig.now = ticket.kept_until
    else:
        ticket = in_doubt(rig) if "doubt" in circumstance else rig.holder()
    rig.released(ticket, rest)
    if earlier:
        rig.reply(rig.request(ticket), earlier())
    if circumstance == "flush":
        rig.flush()
    rig.reply(rig.request(ticket), verdict)
    after_a_loss = "leaving, lost" if rest else "ended, lost"
    assert ticket.state == (after_a_loss if lost else "ended")


@pytest.mark.parametrize("rest", [0, 60])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("other", "lost"),
    [
        ("done", False),
        ("gone", True),
        ("revoked", True),
        ("another epoch", True),
        (NoReply(), False),
        (Unacknowledged(), False),
        (Unreachable(), True),
    ],
)
def test_of_two_tries_at_once_neither_is_put_down_to_the_other(rig, rest, first, other, lost):
    ticket = rig.released(rig.holder(), rest)
    tries = [rig.request(ticket), rig.request(ticket)]
    rig.reply(tries.pop(first), "gone")
    assert (ticket.state, rig.table.tickets) == ("missing", {})
    if other == "another epoch":
        rig.reply(*tries, epoch=Epoch(20))
    else:
        rig.reply(*tries, {"done": "stands" if rest else "freed"}.get(other, other))
    assert ticket.lost is lost
    assert ticket.state in (("leaving, lost", "ended, lost") if lost else ("ended",))


def test_an_interrupted_try_explains_a_missing_ticket_when_the_release_is_repeated(rig):
    ticket = rig.released(rig.holder())
    rig.request(ticket)
    rig.reply(rig.request(rig.released(ticket)), "gone")
    assert ticket.state == "ended"


@pytest.mark.parametrize(
    ("state", "subscribed", "interval"),
    [
        ("queued", True, 0.25),
        ("holding", True, 10),
        ("holding", False, 0.5),
        ("resting", False, 0.5),
    ],
)
def test_a_request_is_due_in_the_second_half_of_the_interval(rig, state, subscribed, interval):
    rig.subscription = rig.subscription if subscribed else None
    due_at = set()
    for _ in range(50):
        ticket = WAYS[state](rig)
        assert interval / 2 - 1e-9 <= ticket.due_at() - rig.now <= interval + 1e-9
        due_at.add(round(ticket.due_at(), 6))
        rig.now += interval / 50
    assert len(due_at) <= 3


def test_the_keeper_leaves_a_ticket_to_its_caller_when_that_is_to_act(rig):
    for state in ("waiting", "retrying", "offered", "resting", "lost", "ended"):
        assert WAYS[state](rig).due_at() == math.inf
    for state in (*RELEASED, "withdrawing", "leaving, lost"):
        assert WAYS[state](rig).due_at() == rig.now + 0.25


@pytest.mark.parametrize("event", ["called", "offered", "revoked", "finished"])
def test_news_wakes_a_caller_until_it_removes_its_alarm(rig, event):
    ticket, rung = rig.waiter(), []
    news, stays, leaves = ticket.news, lambda: rung.append("stays"), lambda: rung.append("leaves")
    ticket.add_alarm(stays)
    ticket.add_alarm(leaves)
    ticket.remove_alarm(leaves)
    EVENTS[event][0](ticket, rig)
    assert (rung, ticket.news > news) == (["stays"], True)
    rig.hear("open")
    assert rung == ["stays", "stays"]
