"""Which requests merge, and `enqueue_once()` with a signature."""

import datetime
import decimal
import uuid

import pytest
from django.db import transaction

from django_redislock import list_locks
from django_redislock.tasks import enqueue_once, unique
from django_redislock.testing import held_elsewhere

pytestmark = pytest.mark.usefixtures("redislock")


class Shy:
    """Its text says nothing of what it holds."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Shy"


def define(queue, key="sync:{pk}", **options):
    @queue.task(name="sync", bind=True, **options)
    @unique(key)
    def sync(self, pk, full=False, *more, **named):
        return pk, full

    return sync


@pytest.mark.parametrize(
    ("one", "other", "merge"),
    [
        ({}, {"full": True}, False),
        ({}, {"full": False}, True),
        ({}, {"colour": None}, False),
        ({"full": 1}, {"full": "1"}, False),
        ({"full": {"a": 1, "b": [2]}}, {"full": {"b": (2,), "a": 1}}, True),
        ({"full": {7: 1}}, {"full": {"7": 1}}, False),
        ({"full": {1, 2}}, {"full": [1, 2]}, False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ({"full": uuid.UUID(int=7)}, {"full": uuid.UUID(int=7)}, True),
        ({"full": decimal.Decimal("1.5")}, {"full": decimal.Decimal("1.5")}, True),
        ({"full": datetime.date(2030, 1, 1)}, {"full": datetime.date(2030, 1, 2)}, False),
        ({"full": Shy(1)}, {"full": Shy(2)}, False),
    ],
)
def test_requests_merge_only_if_the_unnamed_arguments_are_equal(queue, one, other, merge):
    sync = define(queue, serializer="pickle")
    for kwargs in (one, other) * 2:
        enqueue_once(sync, 7, **kwargs)
    assert len(queue) == (1 if merge else 2)


def test_a_full_sync_runs_too_and_under_the_same_lock(queue):
    sync = define(queue)
    enqueue_once(sync, 7)
    enqueue_once(sync, 7, True)
    enqueue_once(sync, full=True, pk=7)
    enqueue_once(sync, 7, True, "more")
    with held_elsewhere("sync:7"):
        assert [queue.run_next().name for _ in range(3)] == ["sync:7"] * 3
    assert [queue.run_next() for _ in range(len(queue))] == [(7, False), (7, True), (7, True)]
    assert list_locks() == []


def test_the_name_of_a_mark_with_other_arguments_is_a_stored_format(queue):
    enqueue_once(define(queue).s(7, full=True).set(queue="slow"))
    [mark] = list_locks()
    assert mark.name == "sync:7#queued:sync(c0c57ada3770c15a1c246416d0a75bab)"


@pytest.mark.parametrize("key", [lambda self, pk, **others: f"sync:{pk}", "sync:{pk}:{full}"])
def test_a_callable_key_and_a_named_parameter_merge_by_the_name_alone(queue, key):
    sync = define(queue, key)
    enqueue_once(sync, 7, full=1)
    enqueue_once(sync, 7, full="1")
    assert len(queue) == 1


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("sync:{pk[account]}", {"account": 7, "page": 1}, {"account": 7, "page": 2}),
        ("sync:{pk.year}", datetime.date(2030, 1, 1), datetime.date(2030, 1, 2)),
        ("sync:{pk:%Y-%m}", datetime.date(2030, 1, 1), datetime.date(2030, 1, 2)),
        ("sync:{pk!s:.1}", 71, 72),
    ],
)
def test_requests_that_differ_outside_the_named_part_of_an_argument_do_not_merge(
    queue, key, one, other
):
    sync = define(queue, key)
    for value in (one, other) * 2:
        enqueue_once(sync, value)
    assert [message["args"] for message in queue] == [[one], [other]]


def test_no_request_merges_into_a_plain_message_that_can_expire(queue):
    sync = define(queue)
    sync.apply_async((7,), expires=600)
    with held_elsewhere("sync:7"):
        queue.run_next()
    enqueue_once(sync, 7)
    queue.expire(queue.popleft())
    assert [queue.run_next() for _ in range(len(queue))] == [(7, False)]
    assert list_locks() == []


@pytest.mark.parametrize(
    ("routed", "chosen", "merges"),
    [
        ({}, {"queue": "slow"}, False),
        ({}, {"priority": 9}, False),
        ({"queue": "slow", "priority": 9}, {}, True),
        ({"queue": "slow"}, {"queue": "celery"}, False),
    ],
)
def test_no_request_waits_for_a_plain_message_on_another_queue(queue, routed, chosen, merges):
    queue.app.conf.task_routes = {"sync": routed}
    sync = define(queue)
    sync.apply_async((7,), **chosen)
    with held_elsewhere("sync:7"):
        queue.run_next()
    assert (enqueue_once(sync, 7) is None) == merges


def test_a_plain_delay_that_comes_back_stands_only_for_its_own_arguments(queue):
    sync = define(queue)
    sync.delay(7, True)
    with held_elsewhere("sync:7"):
        queue.run_next()
    assert enqueue_once(sync, 7, full=True) is None
    assert enqueue_once(sync, 7)


def test_a_signature_is_sent_with_its_options_and_merges_with_its_like(queue):
    sync = define(queue)
    slow = sync.s(7).set(queue="slow", priority=3)
    results = [enqueue_once(slow), enqueue_once(slow.clone()), enqueue_once(sync.s(), 7)]
    assert [bool(result) for result in results] == [True, False, True]
    assert enqueue_once(sync, 7) is None
    routes = [(message["route"]["routing_key"], message["priority"]) for message in queue]
    assert routes == [("slow", 3), ("celery", 0)]
    assert slow.options == {"queue": "slow", "priority": 3}
    assert [queue.run_next(), queue.run_next(), list_locks()] == [(7, False), (7, False), []]


def test_a_signatures_callback_is_not_lost_to_a_request_without_it(queue):
    sync = define(queue)
    enqueue_once(sync, 7)
    enqueue_once(sync.s(7).set(link=sync.si(8)))
    assert [queue.run_next() for _ in range(3)] == [(7, False), (7, False), (8, False)]


def test_a_signature_for_later_does_not_stand_in_for_now(queue):
    sync = define(queue)
    for _ in range(2):
        enqueue_once(sync.s(7).set(countdown=3600))
        enqueue_once(sync, 7)
    assert [bool(message["eta"]) for message in queue] == [True, False]


@pytest.mark.django_db(transaction=True)
def test_in_a_transaction_a_signature_is_read_at_the_call_with_its_own_serializer(queue):
    signature = define(queue).s(7, {1: (2,)}).set(serializer="pickle", priority=3)
    with transaction.atomic():
        enqueue_once(signature)
        signature.set(priority=9)
    assert (queue[0]["priority"], queue.run_next()) == (3, (7, {1: (2,)}))
