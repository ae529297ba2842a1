"""Sessions, roll calls, and each rule for vouching."""

import math

import pytest

from django_redislock.contract.messages import (
    LONGEST_DELAY,
    Down,
    Epoch,
    Message,
    Moving,
    NoReply,
    Subscription,
    Unacknowledged,
)
from django_redislock.core.epoch import SURE_FOR

from .support import FENCE, SHARD, START

JUST_IN_TIME = SURE_FOR - 0.01


def is_sure(rig, ticket):
    return rig.now < ticket.sure_until


def resubscribe(rig):
    rig.subscription.open = False
    rig.hear("gap")
    rig.subscription = Subscription()
    rig.hear("gap")


def find_down(rig, *times, address="here"):
    for at in times:
        rig.now, error = START + at, Down()
        error.address = address
        rig.reply(rig.table.heartbeat(rig.now, rig.schedule), error)


def vouches_after_a_change_of_server(rig, ticket, at, **epoch):
    resubscribe(rig)
    rig.now = START + at
    rig.learn(20, **{"server": "two", **epoch})
    return ticket.can_be_put_back(rig.now)


# Sessions.


def test_one_heartbeat_keeps_all_holders_sure(rig):
    tickets = [rig.holder() for _ in range(3)]
    rig.now += 2
    rig.heartbeat()
    assert {ticket.sure_until for ticket in tickets} == {START + 2 + SURE_FOR}


def test_other_replies_and_earlier_heartbeats_say_nothing_of_a_holder(rig):
    asked = rig.table.ask(rig.now, [ticket := rig.new()])
    rig.now += 1
    earlier = rig.table.heartbeat(rig.now, rig.schedule)
    rig.reply(asked, "granted", fence=FENCE)
    rig.reply(earlier)
    rig.now += 1
    rig.holder()
    assert ticket.sure_until == START + SURE_FOR


def test_a_late_reply_sets_nothing_back(rig):
    ticket = rig.holder()
    late = rig.table.heartbeat(rig.now, rig.schedule)
    rig.now += 1
    rig.heartbeat()
    rig.reply(late)
    assert ticket.sure_until == ticket.session.heard_at + SURE_FOR == START + 1 + SURE_FOR


def test_witnesses_are_all_new_holders_and_the_latest_old_ones(rig):
    old = [(rig.holder().id, FENCE) for _ in range(150)]
    assert rig.heartbeat().witnesses == old
    new = [(rig.holder().id, FENCE) for _ in range(150)]
    rig.holder(ttl=3)  # it is renewed each second anyway
    assert sorted(rig.heartbeat().witnesses) == sorted(old[-100:] + new)
    rig.released(rig.table.tickets[new.pop()[0]])
    assert sorted(rig.heartbeat().witnesses) == sorted(new[-100:])


@pytest.mark.parametrize("checked_before", [False, True])
def test_a_missing_witness_puts_all_holders_in_doubt(rig, checked_before):
    missing, other = rig.holder(), rig.holder()
    if checked_before:
        rig.heartbeat()
    rig.heartbeat(missing=[missing.id])
    assert not is_sure(rig, missing)
    assert not is_sure(rig, other)
    assert not rig.heartbeat().witnesses
    rig.reply(rig.request(missing, other), "gone", "stands")
    assert (missing.lost, is_sure(rig, other)) == (True, True)
    assert rig.heartbeat().witnesses == [(other.id, other.fence)]


def test_a_witness_that_was_released_meanwhile_is_not_missed(rig):
    released, other = rig.holder(), rig.holder()
    request = rig.table.heartbeat(rig.now, rig.schedule)
    rig.released(released)
    rig.reply(request, missing=[released.id])
    assert is_sure(rig, other)
    assert rig.heartbeat().witnesses == [(other.id, other.fence)]


def stay_silent(rig):
    rig.now += SURE_FOR
    rig.heartbeat()


def reply_on_another_subscription(rig):
    rig.subscription = Subscription()
    rig.heartbeat()


def fail(error):
    return lambda rig: rig.reply(rig.table.heartbeat(rig.now, rig.schedule), error())


def another_server(is_open):
    def happen(rig):
        other = Subscription()
        other.open = is_open
        rig.keeper.hear(Message("gap", other))

    return happen


@pytest.mark.parametrize(
    ("event", "ends"),
    [
        (stay_silent, True),
        (reply_on_another_subscription, True),
        (resubscribe, True),
        (fail(NoReply), True),
        (lambda rig: rig.hear("roll", number=20), True),
        (lambda rig: rig.hear("roll", number=0), True),
        (lambda rig: rig.learn(20), True),
        (lambda rig: rig.hear("roll", number=10), False),
        (lambda rig: rig.hear("open"), False),
        (fail(Moving), False),
        (fail(Unacknowledged), False),
        (another_server(is_open=True), False),
        (another_server(is_open=False), False),
    ],
)
def test_what_ends_a_session(rig, event, ends):
    ticket, revision = rig.holder(), rig.table.revision
    event(rig)
    assert is_sure(rig, ticket) is not ends
    assert rig.table.revision > revision or not ends


def test_the_end_of_another_servers_subscription_changes_nothing(rig):
    rig.holder()
    changes = rig.tracker.changes
    another_server(is_open=False)(rig)
    assert rig.tracker.changes == changes


def test_a_first_subscription_ends_the_session_and_asks_for_the_epoch(rig):
    rig.subscription = None
    ticket = rig.holder()
    rig.subscription = Subscription()
    rig.hear("gap")
    assert (is_sure(rig, ticket), rig.tracker.wants_heartbeat) == (False, True)
    rig.heartbeat()
    assert not rig.tracker.wants_heartbeat


@pytest.mark.parametrize("news", ["roll call", "closed subscription"])
def test_a_grant_that_news_has_overtaken_does_not_count(rig, news):
    request = rig.table.ask(rig.now, [ticket := rig.new()])
    if news == "roll call":
        rig.hear("roll", number=20)
    else:
        rig.subscription.open = False
    rig.reply(request, "granted", fence=FENCE)
    assert (ticket.state, ticket.is_unconfirmed()) == ("queued", True)


# Roll calls.


@pytest.mark.parametrize("number", [0, 20])
def test_a_repeated_announcement_discards_no_reply(rig, number):
    rig.hear("roll", number=number)
    request = rig.table.heartbeat(rig.now, rig.schedule)
    rig.hear("roll", number=number)
    rig.reply(request, epoch=Epoch(20))
    assert (rig.tracker.epoch.id, rig.tracker.wants_heartbeat) == (20, False)


def test_a_reply_from_before_an_announcement_teaches_no_epoch(rig):
    request = rig.table.heartbeat(rig.now, rig.schedule)
    rig.hear("roll", number=30)
    rig.reply(request, epoch=Epoch(20))
    assert (rig.tracker.epoch.id, rig.tracker.wants_heartbeat) == (0, True)


def test_a_roll_call_is_answered_once_on_each_subscription(rig):
    rig.flush()
    assert [rig.heartbeat().answers for _ in range(2)] == [True, False]
    news = rig.tracker.news
    rig.hear("roll", number=20)
    assert (rig.schedule.is_idle(), rig.tracker.news) == (True, news)
    resubscribe(rig)
    rig.hear("roll", number=20)
    assert rig.heartbeat().answers


def test_a_repeat_for_another_epoch_than_ours_makes_us_look_again(rig):
    rig.hear("roll", number=20)
    rig.learn(10)
    rig.hear("roll", number=20)
    assert (rig.tracker.epoch.id, rig.tracker.wants_heartbeat) == (10, True)


@pytest.mark.parametrize(
    ("known", "id_", "calling", "owes"),
    [(10, 20, False, True), (10, 10, False, False), (0, 20, False, False), (0, 20, True, True)],
)
def test_who_owes_an_answer(rig, known, id_, calling, owes):
    rig.tracker.last_id = known
    rig.learn(id_, calling=calling)
    assert rig.tracker.owes_answer is owes


def test_the_highest_fence_is_reported_within_its_epoch(rig):
    rig.holder()
    rig.ask(rig.new(), "granted", fence=FENCE - 1)
    rig.learn(10)
    assert rig.heartbeat().seen_fence == rig.request(rig.waiter()).seen_fence == FENCE
    rig.learn(20)
    assert rig.heartbeat().seen_fence == 0


# The lease rule.


@pytest.mark.parametrize(("margin", "vouched"), [(0.01, True), (0, False)])
def test_the_lease_must_last_until_the_new_epoch(rig, margin, vouched):
    ticket = rig.holder()
    rig.now = ticket.kept_until - margin
    rig.flush()
    assert ticket.can_be_put_back(rig.now) is vouched


def test_a_rest_outlasts_its_lease(rig):
    ticket = rig.resting()
    rig.now += 100
    rig.flush()
    assert ticket.can_be_put_back(rig.now) is True


# The subscription rule.


def test_nothing_is_decided_before_both_the_announcement_and_the_epoch(rig):
    ticket = rig.holder()
    rig.hear("roll", number=20)
    assert ticket.can_be_put_back(rig.now) is None
    rig.learn(30)
    assert ticket.can_be_put_back(rig.now) is None
    rig.hear("roll", number=30)
    assert ticket.can_be_put_back(rig.now) is True


def test_an_announcement_on_another_subscription_decides_nothing(rig):
    ticket = rig.holder()
    rig.learn(20)
    rig.keeper.hear(Message("roll", Subscription(), SHARD, number=20))
    assert ticket.can_be_put_back(rig.now) is None


@pytest.mark.parametrize(("ended", "vouched"), [(None, True), (10, True), (20, False), (40, True)])
def test_no_roll_call_may_have_ended_in_between(rig, ended, vouched):
    ticket = rig.holder()
    rig.now += 20
    for id_ in (10, 20, 30, 40):
        rig.hear("roll", number=id_)
        rig.keeper.hear(Message("open", Subscription(), SHARD))  # another server's
        if id_ == ended:
            rig.hear("open")
    rig.learn(40)
    assert ticket.can_be_put_back(rig.now) is vouched


def test_on_the_same_server_a_broken_subscription_vouches_for_nothing(rig):
    assert vouches_after_a_change_of_server(rig, rig.holder(), 0.1, server="one") is False


@pytest.mark.parametrize("how", ["closed", "elsewhere"])
def test_the_subscription_must_be_open_and_on_the_new_epochs_server(rig, how):
    ticket = rig.holder()
    rig.now += 20
    rig.hear("roll", number=20)
    if how == "elsewhere":
        rig.subscription = Subscription()
    rig.learn(20, server="two")
    rig.subscription.open = how != "closed"
    assert ticket.can_be_put_back(rig.now) is False


@pytest.mark.parametrize("heard_its_roll_call", [False, True])
def test_nothing_is_put_back_into_an_earlier_epoch(rig, heard_its_roll_call):
    if heard_its_roll_call:
        rig.hear("roll", number=10)
    ticket = rig.holder()
    rig.learn(5)
    assert ticket.can_be_put_back(rig.now) is False


# The silence rule.


@pytest.mark.parametrize("epoch", [{}, {"server": ""}, {"server": "one", "announced": False}])
@pytest.mark.parametrize(("silence", "vouched"), [(JUST_IN_TIME, True), (SURE_FOR, False)])
def test_a_silence_must_be_too_short_for_a_roll_call(rig, epoch, silence, vouched):
    if epoch.get("server") == "":
        rig.learn(11, server="")
    assert vouches_after_a_change_of_server(rig, rig.holder(), silence, **epoch) is vouched


@pytest.mark.parametrize(
    ("times", "address", "new_address", "vouched"),
    [
        ((2, 4, 6, 8), "here", "here", True),
        ((2, 4, 6), "here", "here", False),
        ((SURE_FOR, 4, 6, 8), "here", "here", False),
        ((2, 2 + SURE_FOR, 6, 8), "here", "here", False),
        ((2, 4, 6, 8), "elsewhere", "here", False),
        ((2, 4, 6, 8), "here", "elsewhere", False),
        ((2, 4, 6, 8), "elsewhere", "elsewhere", False),
    ],
)
def test_time_in_which_the_server_was_found_down_is_no_silence(
    rig, times, address, new_address, vouched
):
    ticket = rig.holder()
    find_down(rig, *times, address=address)
    assert vouches_after_a_change_of_server(rig, ticket, 9, address=new_address) is vouched


def test_downtime_at_another_address_begins_a_new_stretch(rig):
    ticket = rig.holder()
    find_down(rig, 2, 4, address="elsewhere")
    find_down(rig, 6, 8)
    assert vouches_after_a_change_of_server(rig, ticket, 9) is False


def test_downtime_from_before_the_grant_adds_no_silence(rig):
    find_down(rig, 0)
    rig.now += 10
    assert vouches_after_a_change_of_server(rig, rig.holder(), 11) is True


@pytest.mark.parametrize(
    ("previous", "started", "vouched"),
    [
        (10, JUST_IN_TIME, True),
        (1, -100, True),
        (10, SURE_FOR, False),
        (11, -100, False),
        (0, -100, False),
    ],
)
def test_a_replica_that_ran_all_along_accounts_for_a_silence(rig, previous, started, vouched):
    epoch = {"previous": previous, "server_started": START + started}
    assert vouches_after_a_change_of_server(rig, rig.holder(), 9, **epoch) is vouched


REPLICA = {"previous": 10, "server_started": 0, "address": "elsewhere", "may_have_lagged": True}


@pytest.mark.parametrize(
    ("deadline", "silence", "vouched"),
    [(9, 8.74, True), (9, 8.75, False), (99, 29.74, True), (99, 29.75, False)],
)
def test_a_replica_must_take_over_while_a_roll_call_would_still_wait(
    rig, deadline, silence, vouched
):
    rig.subscription.deadline = START + deadline
    assert vouches_after_a_change_of_server(rig, rig.holder(ttl=600), silence, **REPLICA) is vouched


@pytest.mark.parametrize(
    ("times", "address", "vouched"),
    [
        ((29, 31, 33), "here", True),
        ((29, 31), "here", False),
        ((30, 31, 33), "here", False),
        ((29, 31, 33), "elsewhere", False),
    ],
)
def test_a_replica_may_take_over_later_if_the_old_primary_was_found_down(
    rig, times, address, vouched
):
    ticket = rig.holder(ttl=600)
    find_down(rig, *times, address=address)
    assert vouches_after_a_change_of_server(rig, ticket, 35, **REPLICA) is vouched


@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize(("ended", "vouched"), [(False, True), (True, False)])
def test_no_replica_is_trusted_after_a_roll_call_was_heard_to_end(rig, ended, announced, vouched):
    ticket = rig.holder()
    rig.hear("roll", number=15)
    if ended:
        rig.hear("open")
    resubscribe(rig)
    if announced:
        rig.hear("roll", number=20)
    assert vouches_after_a_change_of_server(rig, ticket, 9, **REPLICA) is vouched


def test_records_that_cannot_have_lagged_account_for_a_whole_lease(rig):
    """As after a move of a Cluster's slot, or with a number in REPLICAS."""
    epoch = REPLICA | {"may_have_lagged": False}
    assert vouches_after_a_change_of_server(rig, rig.holder(ttl=600), 500, **epoch) is True


def test_a_holder_without_a_subscription_trusts_the_replica(rig):
    rig.subscription = None
    ticket, rig.now = rig.holder(ttl=600), START + 500
    rig.learn(20, server="two", **REPLICA)
    assert ticket.can_be_put_back(rig.now) is True


def test_a_quick_failover_needs_no_start_time(rig):
    epoch = {"previous": 10, "server_started": math.inf}
    assert vouches_after_a_change_of_server(rig, rig.holder(), 1, **epoch) is True


@pytest.mark.parametrize(
    ("proof", "silence", "vouched"),
    [("proof", LONGEST_DELAY, True), ("proof", LONGEST_DELAY + 1, False), ("", 500, True)],
)
def test_a_hand_over_is_not_put_back_once_its_tombstone_may_be_gone(rig, proof, silence, vouched):
    ticket, epoch = rig.resting(proof=proof), {"previous": 10, "server_started": 0}
    assert vouches_after_a_change_of_server(rig, ticket, silence, **epoch) is vouched
