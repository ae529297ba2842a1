"""Which requests the table of tickets makes, and what it does with replies and messages."""

import pytest

from django_redislock.contract.messages import (
    EXCLUSIVE,
    PAUSED,
    Epoch,
    Moving,
    NoReply,
    Terms,
    Unacknowledged,
)
from django_redislock.core.epoch import SURE_FOR
from django_redislock.core.table import BATCH

from .support import FENCE, SHARD


def shapes(requests):
    return [(request.kind, len(request.intents)) for request in requests]


def test_an_id_names_the_process_and_the_runner(rig):
    terms = Terms(EXCLUSIVE, 30, "work")
    ids = [rig.table.new_ticket("a", terms, SHARD, lambda: None, *one).id for one in ([], [255])]
    assert ids == ["p-1-0", "p-2-ff"]


def test_a_lock_that_is_taken_and_freed_leaves_nothing(rig):
    ticket = rig.holder()
    rig.run(1)
    assert not rig.keeper.is_idle()
    rig.reply(rig.request(rig.released(ticket)), "freed")
    assert (rig.table.tickets, rig.schedule.changed, rig.keeper.is_idle()) == ({}, {}, True)
    assert rig.run(60) == []


def test_a_free_lock_moves_no_revision(rig):
    rig.heartbeat()
    revision = rig.table.revision
    rig.reply(rig.request(rig.released(rig.holder())), "freed")
    assert rig.table.revision == revision


def test_a_new_fence_moves_the_revision(rig):
    (ticket := rig.holder()).want_fence(FENCE + 1)
    revision = rig.table.revision
    rig.reply(rig.request(ticket), "stands")
    assert rig.table.revision > revision


def test_a_loss_is_reported_once_and_only_while_the_work_runs(rig):
    working, released = rig.holder(), rig.released(rig.holder())
    revision = rig.table.revision
    for ticket in (working, released):
        rig.hear("lost", ticket, FENCE)
        rig.table.file(ticket)
    assert (rig.owner.losses, rig.table.revision > revision) == (1, True)
    assert list(rig.table.tickets.values()) == [released]
    assert rig.table.requests_for(rig.now, [working]) == []


def test_requests_are_batches_of_one_kind_with_rising_sequences(rig):
    tickets = [rig.holder() for _ in range(BATCH + 2)]
    rig.released(tickets[1])
    requests = rig.table.requests_for(rig.now, tickets)
    assert shapes(requests) == [("renew", BATCH), ("unlock", 1), ("renew", 1)]
    assert requests[0].sequence < requests[1].sequence < requests[2].sequence


def test_tickets_go_one_by_one_for_a_while_after_a_move(rig):
    tickets = [rig.holder(), rig.holder()]
    rig.reply(rig.request(*tickets), Moving())
    assert shapes(rig.table.requests_for(rig.now + 4.9, tickets)) == [("renew", 1)] * 2
    assert shapes(rig.table.requests_for(rig.now + 5, tickets)) == [("renew", 2)]


def test_only_an_unlock_after_doubt_has_something_to_prove(rig):
    sure, doubtful = rig.released(rig.holder()), rig.holder()
    rig.now += SURE_FOR
    assert not rig.request(sure).proves
    assert rig.request(rig.released(doubtful), sure).proves


def test_an_unlock_extends_no_session(rig):
    ticket = rig.released(rig.holder())
    heard_at = ticket.session.heard_at
    rig.now += 1
    rig.reply(rig.request(ticket), "freed")
    assert rig.tracker.session.heard_at == heard_at


def test_a_ticket_is_put_back_only_once_it_is_vouched_for(rig):
    holder, expired, waiter = rig.holder(), rig.holder(ttl=1), rig.waiter()
    leaving = rig.released(rig.holder(ttl=1))
    rig.now += 2
    rig.hear("roll", number=20)
    assert rig.request(holder, expired, waiter, leaving).tickets == [waiter]
    rig.learn(20)
    renewal, unlock = rig.table.requests_for(rig.now, [holder, expired, waiter, leaving])
    assert [(i.id, i.restore) for i in renewal.intents] == [(holder.id, True), (waiter.id, False)]
    assert (expired.lost, rig.owner.losses) == (True, 1)
    assert (leaving.lost, unlock.intents[0].restore) == (True, False)


@pytest.mark.parametrize(
    ("verdict", "state"),
    [
        *[(verdict, "queued") for verdict in ("queued", "recovering", "again")],
        *[(verdict, "retrying") for verdict in ("apart", "unsent")],
        *[(verdict, "ended") for verdict in ("busy", "gone")],
    ],
)
def test_each_verdict_on_an_ask(rig, verdict, state):
    ticket = rig.ask(rig.new(), verdict)
    assert (ticket.state, ticket.unanswered) == (state, 0)
    assert ticket.was_kept_out is (verdict == "queued")


@pytest.mark.parametrize("reply", [{"verdicts": PAUSED}, {"epoch": Epoch(20)}])
def test_an_ask_that_did_nothing_needs_no_unlock(rig, reply):
    ticket = rig.ask(rig.new(), *reply.get("verdicts", ()), epoch=reply.get("epoch"))
    assert rig.released(ticket).state == "ended"


def test_several_names_are_granted_together(rig):
    tickets = [rig.new(), rig.new()]
    rig.reply(rig.table.ask(rig.now, tickets), "granted", fence=FENCE)
    assert [(ticket.state, ticket.fence) for ticket in tickets] == [("holding", FENCE)] * 2


def test_each_verdict_in_a_renewal_goes_to_its_own_ticket(rig):
    tickets = [rig.waiter(), rig.waiter(), rig.holder(), rig.holder(), rig.holder()]
    rig.now += 1
    request = rig.request(*tickets)
    rig.reply(request, "stands", "gone", "stands", "again", "revoked")
    assert [(ticket.state, ticket.asked_at == rig.now) for ticket in tickets] == [
        ("queued", True),
        ("retrying", False),
        ("holding", True),
        ("holding", False),
        ("lost", False),
    ]
    assert tickets[0].sequence == request.sequence


@pytest.mark.parametrize(
    ("kind", "state"), [("offer", "offered"), ("ask", "retrying"), ("adopted", "ended")]
)
def test_a_message_goes_to_its_own_ticket(rig, kind, state):
    ticket, other = rig.waiter(), rig.waiter()
    rig.hear(kind, ticket, FENCE, 7)
    assert (ticket.state, other.state) == (state, "queued")
    assert ticket.offer == ((FENCE, 7) if kind == "offer" else (0, 0))
    assert (ticket.id in rig.table.tickets) is (state != "ended")


@pytest.mark.parametrize("error", [NoReply, Unacknowledged])
def test_callers_are_woken_once_when_a_renewal_gets_through_again(rig, error):
    ticket, rung = rig.ask(rig.new(), error()), []
    ticket.add_alarm(lambda: rung.append(1))
    rig.heartbeat()
    rig.heartbeat()
    assert rung == [1]
