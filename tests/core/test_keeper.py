"""The keeper's schedule: what it sends, when, and at what cost."""

import itertools
import logging

import pytest

from django_redislock.contract.messages import GRACE, Epoch, Moving, NoReply, Reply, Shard
from django_redislock.core import callers
from django_redislock.core.epoch import SURE_FOR
from django_redislock.core.ports import run_blocking
from django_redislock.core.schedule import STEPS
from django_redislock.core.ticket import Ticket

from ..support.logs import own_records
from ..support.waiting import wait_until
from .support import FENCE, SHARD, START


def times_of(requests, ticket=None):
    """When that ticket was sent, or else when a heartbeat was."""
    ours = [one for one in requests if (ticket in one.tickets if ticket else not one.tickets)]
    return [round(request.sent_at - START, 3) for request in ours]


@pytest.fixture
def looks(monkeypatch):
    over_at, looks = Ticket.over_at, []
    monkeypatch.setattr(Ticket, "over_at", lambda ticket: looks.append(1) or over_at(ticket))
    return looks


def test_a_holder_is_renewed_thrice_a_lease_with_a_heartbeat_each_second(rig):
    ticket = rig.holder()
    sent = rig.run(35.5)
    assert times_of(sent, ticket) == [10, 20, 30]
    assert times_of(sent) == list(range(1, 36))
    assert all(request.by_keeper for request in sent)
    assert ticket.sure_until == START + 35 + SURE_FOR


def test_check_ins_and_frequent_renewals_do_for_heartbeats(rig):
    waiter, holder = rig.waiter(), rig.holder(ttl=1.5)
    sent = rig.run(1.6)
    assert times_of(sent, waiter) == [0.25, 0.5, 0.75, 1, 1.25, 1.5]
    assert times_of(sent, holder) == [0.5, 1, 1.5]
    assert times_of(sent) == []
    assert set(rig.timeouts) == {2, 1.5 / 4}


def test_a_short_lease_leaves_a_slow_link_time_to_reply(rig):
    rig.round_trip = 0.5
    rig.holder()
    rig.run(2)
    run_blocking(callers.take(rig.keeper, [rig.new(ttl=1.5)], rig.now, rig))
    rig.run(3)
    assert set(rig.timeouts) == {2, 1}


def test_frequent_renewals_do_for_heartbeats_in_a_later_session_too(rig):
    holder = rig.holder(ttl=1.5)
    rig.tracker.end_session()
    rig.run(0.1)
    assert holder.session.open
    assert times_of(rig.run(3)) == []


def test_a_fault_in_a_round_only_delays_the_next(rig, monkeypatch, caplog):
    monkeypatch.setattr(rig.keeper, "_round", lambda now: 1 / 0)
    rig.during_sleep = lambda: setattr(rig.keeper, "stopped", len(rig.sleeps) == 2)
    rig.close = lambda: None
    run_blocking(rig.keeper._run())
    assert rig.sleeps == [0.25, 0.25]
    assert "ZeroDivisionError" in caplog.text


def test_a_review_takes_up_no_more_timers_than_it_can_look_at(rig):
    for _ in range(2 * STEPS):
        rig.holder()
    rig.run(1)
    rig.schedule.review(START + 15)
    assert not rig.schedule.changed


def test_a_heartbeat_goes_out_however_busy_the_process_is(rig):
    rig.holder()
    for _ in range(25):
        rig.reply(rig.request(rig.released(rig.holder())), "freed")
        rig.run(0.1)
    assert times_of(rig.sent) == [1, 2]


def test_locks_that_were_taken_apart_are_renewed_together(rig):
    for _ in range(50):
        rig.holder()
        rig.run(0.2)
    rig.run(10)
    renewals = [request for request in rig.run(10) if request.intents]
    assert (len(renewals), sum(len(request.intents) for request in renewals)) == (2, 50)


def test_a_release_is_its_callers_to_send_at_first(rig):
    ticket = rig.holder()
    rig.run(9.9)
    rig.now += 0.1
    rig.table.review(rig.now, rig.schedule)  # its renewal has come due
    rig.released(ticket)
    assert times_of(rig.run(1), ticket) == [10.25]
    assert ticket.state == "ended"


def test_a_rest_ends_on_time_and_needs_no_renewal(rig):
    ticket = rig.resting(20)
    assert times_of(rig.run(19.99), ticket) == []
    assert ticket.state == "resting"
    rig.run(0.02)
    assert (ticket.state, rig.keeper.is_idle()) == ("ended", True)


def test_a_lease_runs_out_on_time_while_its_server_hangs_and_others_are_served(rig):
    stuck = rig.holder(ttl=3)
    other = rig.holder(ttl=3, shard=Shard(b"other"))
    rig.round()
    rig.now += 1
    rig.keeper._round(rig.now)
    del rig.jobs[0]  # it never comes back
    rig.run(1.98)
    assert not stuck.lost
    rig.run(0.01)
    assert (stuck.lost, other.lost, rig.owner.losses) == (True, False, 1)


def test_failures_are_retried_at_once_and_then_ever_more_seldom(rig, caplog):
    ticket = rig.holder()
    rig.outcomes += [NoReply("no reply")] * 18
    times = times_of(rig.run(9), ticket)
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[0] == 1  # just after the heartbeat that failed
    assert 0 < pauses[0] < 0.06 < 0.5 <= max(pauses) <= 1
    assert ticket.sure_until > rig.now
    wait_until(lambda: "will be retried: no reply" in caplog.text)
    rig.outcomes += [NoReply("once more")]
    failed, retry, *_ = rig.run(1)
    assert failed.sent_at == retry.sent_at
    wait_until(lambda: "once more" in caplog.text)
    assert caplog.text.count("no reply") == 1


def test_a_caller_that_sits_out_a_failure_is_soon_told_of_its_end(rig):
    rig.ask(rig.new(), NoReply())
    assert times_of(rig.run(1.15)) == [0.1, 1.1]


def test_a_move_pauses_only_its_shard_and_only_after_the_keepers_own_request(rig):
    rig.server_of = lambda shard: "one server"
    moving, other = rig.holder(ttl=3), rig.holder(ttl=0.03, shard=Shard(b"other"))
    rig.run(0.95)
    rig.reply(rig.request(moving), Moving())
    assert rig.schedule.send_at() <= START + 1
    request = rig.request(moving)
    request.by_keeper = True
    rig.reply(request, Moving())
    assert times_of(rig.run(0.2), moving) == [1.05]
    assert not other.lost


def test_a_fault_in_an_exchange_loses_no_ticket(rig, caplog):
    ticket = rig.holder(ttl=3)
    rig.outcomes.append(Reply(rig.subscription, verdicts=[]))
    assert times_of(rig.run(1.1), ticket) == [1, 1]
    assert "Renewing locks failed" in caplog.text


def test_after_a_flush_it_asks_for_the_epoch_puts_back_and_then_answers(rig):
    rig.holder(), rig.resting()
    rig.hear("roll", number=20)
    rig.outcomes.append(Reply(rig.subscription, epoch=Epoch(20, began=rig.now, calling=True)))
    rig.outcomes.append(Reply(rig.subscription, ["stands", "again"]))
    sent = [(r.epoch.id, [i.restore for i in r.intents], r.answers) for r in rig.run(0.1)]
    assert sent == [(0, [], False), (20, [True, True], False), (20, [True], False), (20, [], True)]


def test_no_answer_is_given_for_a_ticket_that_is_undecided_or_not_yet_reviewed(rig):
    ticket = rig.holder()
    rig.run(0.1)
    rig.learn(20)
    assert not rig.schedule.can_answer()
    assert rig.run(0.1) == []
    rig.hear("roll", number=20)
    rig.table.review(rig.now, rig.schedule)
    assert not rig.schedule.can_answer()
    rig.hear("lost", ticket, FENCE)
    assert [request.answers for request in rig.run(0.1)] == [True]


def test_an_undecided_ticket_is_looked_at_again_when_the_subscription_closes(rig):
    ticket = rig.holder()
    rig.learn(20)
    rig.run(0.1)
    rig.subscription.open = False
    rig.hear("gap")
    rig.subscription = None
    rig.run(0.1)
    assert ticket.lost


def test_many_locks_are_put_back_in_proportion_while_the_others_are_served(rig, looks):
    count = 3 * STEPS
    for _ in range(count):
        rig.holder(ttl=600)
    waiter, short = rig.waiter(), rig.holder(ttl=0.9)
    rig.run(0.1)
    rig.flush()
    looks.clear()
    rig.round_trip, before = 0.1, len(rig.sent)
    while rig.tracker.owes_answer:
        rig.hear("roll", number=20)
        rig.run(0)
    sent = rig.sent[before:]
    assert sum(intent.restore for request in sent for intent in request.intents) == count + 1
    assert len(looks) < 3 * count
    assert (short.lost, len(times_of(sent, waiter)) >= 4, sent[-1].answers) == (False, True, True)


def test_one_review_looks_at_a_bounded_number_and_the_next_follows_soon(rig, looks):
    for _ in range(STEPS + 1):
        rig.holder()
    assert (rig.round(), len(looks)) == (pytest.approx(START + 0.001), STEPS)
    assert (rig.round(), len(looks)) == (pytest.approx(START + 0.2), STEPS + 1)


def test_shards_of_one_server_take_turns(rig):
    rig.server_of = lambda shard: "one server"
    for shard in (SHARD, Shard(b"other")):
        for _ in range(1000):
            rig.holder(shard=shard)
    rig.run(9.9)
    rig.round_trip = 0.01
    shards = [request.shard for request in rig.run(1) if request.intents]
    assert [len(list(run)) for _, run in itertools.groupby(shards)] == [5] * 4


def test_the_timers_of_tickets_that_are_gone_do_not_pile_up(rig):
    stays = rig.resting(60)
    for _ in range(STEPS + 100):
        ticket = rig.resting(7 * 86400, "proof")
        rig.round()
        rig.hear("adopted", ticket)
    assert len(rig.schedule._heap) < STEPS
    rig.run(61)
    assert stays.state == "ended"


def test_a_ticket_whose_end_was_never_filed_is_removed(rig):
    """As when a signal's exception comes between the two."""
    rig.released(rig.holder()).finish()
    rig.round()
    assert rig.keeper.is_idle()


def test_a_dropped_lease_is_freed_or_left_to_expire(rig, caplog):
    freed, left = rig.holder(), rig.holder()
    rig.keeper.drop(freed, free=True)
    rig.keeper.drop(left, free=False)
    rig.run(29)
    assert (freed.state, left.state) == ("ended", "holding")
    rig.run(1)
    assert left.lost
    wait_until(lambda: "dropped unreleased" in caplog.text)


@pytest.mark.parametrize(("ttl", "logged"), [(30, True), (0.2, False)])
def test_a_loss_that_only_a_retried_release_finds_is_logged(rig, caplog, ttl, logged):
    rig.released(rig.holder(ttl=ttl))
    rig.released(rig.holder())
    rig.outcomes.append(Reply(rig.subscription, ["gone", "gone"]))
    rig.run(1)
    errors = [record for record in own_records(caplog) if record.levelno == logging.ERROR]
    assert len(errors) == 1 + logged


def test_a_new_epoch_is_taken_to_the_neighbours_once(rig):
    neighbour = Shard(b"other")
    rig.neighbours = lambda shard: [SHARD, neighbour]
    for id_, pause, new, told in [
        (20, 0, False, 0),
        (30, 0, True, 1),
        (40, 1, True, 0),
        (50, GRACE, True, 1),
    ]:
        rig.now += pause
        rig.learn(id_, new=new)
        assert [request.shard for request in rig.run(0.1)].count(neighbour) == told


def test_the_history_hears_that_the_store_forgot(rig):
    heard = []
    rig.history.record_forgetting = lambda epoch: heard.append(epoch.id)
    for known, id_, previous in [(10, 10, 0), (10, 20, 0), (0, 30, 0), (0, 40, 30)]:
        rig.tracker.last_id = known
        rig.learn(id_, previous=previous)
    assert heard == [20, 40]


def test_it_is_woken_only_for_what_cannot_wait(rig):
    waiter = rig.waiter()
    events = [
        (lambda: rig.holder(), 0),
        (lambda: rig.hear("offer", waiter), 0),
        (lambda: rig.keeper.wake(START + 0.2), 0),
        (lambda: rig.keeper.wake(START + 0.1), 1),
        (lambda: rig.hear("roll", number=10), 1),
        (lambda: rig.keeper.drop(waiter, True), 1),
        (lambda: rig.ask(rig.new(), NoReply()), 1),
    ]
    for event, rings in events:
        rig.keeper._next_round, rig.rings = START + 0.2, 0
        event()
        assert rig.rings == rings


def test_a_keeper_that_sleeps_is_not_woken_for_what_comes_after_its_next_round(rig):
    def while_it_sleeps():
        rig.rings = 0
        rig.keeper.wake(rig.now + 0.3)
        rig.keeper.stopped = True

    rig.during_sleep, rig.close = while_it_sleeps, lambda: None
    run_blocking(rig.keeper._run())
    assert rig.rings == 0


def test_a_retired_keeper_stops_once_its_locks_only_rest(rig):
    closed, rig.retired = [], True
    rig.close = lambda: closed.append(rig.now)
    rig.resting()
    ticket = rig.holder()
    rig.during_sleep = lambda: len(rig.sleeps) == 3 and rig.hear("lost", ticket, FENCE)
    run_blocking(rig.keeper._run())
    assert (len(rig.sleeps), rig.keeper.stopped, len(closed)) == (3, True, 1)


def test_the_runner_of_a_ticket(rig):
    ticket = rig.holder()
    assert (rig.keeper.runner_of("another"), rig.keeper.runner_of(ticket.id)()) == (None, None)
    rig.owner.runner = lambda: "a thread"
    assert rig.keeper.runner_of(ticket.id)() == "a thread"


@pytest.mark.parametrize("flushed", [False, True])
def test_holders_go_before_a_crowd_of_waiters_that_is_never_served_in_time(rig, flushed):
    holders = [rig.holder(ttl=3) for _ in range(20)]
    for _ in range(6000):
        rig.waiter()
    rig.round_trip = 0.3  # so that each exchange finds more check-ins due than it has room for
    if flushed:
        rig.flush()
    while rig.now < START + 4:
        rig.round()
        rig.now += 0.01
    assert not any(holder.lost for holder in holders)


def test_the_keeper_is_woken_once_a_caller_has_freed_the_last_ticket_of_an_old_epoch(rig):
    ticket = rig.holder()
    rig.flush()
    unlock = rig.request(rig.released(ticket))
    rig.keeper._next_round, rings = rig.round(), rig.rings
    rig.reply(unlock, "freed")
    assert rig.rings > rings
    assert rig.run(0)[-1].answers
