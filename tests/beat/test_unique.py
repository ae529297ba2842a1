"""Ticks of a `@unique` task go through `enqueue_once()`."""

import pytest
from celery import current_task
from celery.beat import BeatLazyFunc
from kombu.exceptions import OperationalError

from django_redislock import current_lease, list_locks
from django_redislock.tasks import enqueue_once, unique

from ..support.broker import Queue


@pytest.fixture
def queue():
    return Queue()


def start(world, queue, entries, key="report:{kind}"):
    """Two beats that know the task, and send to the queue. Returns the task."""

    def report(kind="daily"):
        return current_lease().name

    task = queue.task(name="report")(unique(key)(report))
    for _ in range(2):
        fields = {
            name: {"task": "report", "schedule": 10, **more} for name, more in entries.items()
        }
        world.start(fields).app.tasks["report"] = task
    world.settle()
    return task


def test_one_tick_waits_for_a_stopped_worker_and_keeps_its_options(world, queue):
    task = start(world, queue, {"job": {"args": ["weekly"], "options": {"priority": 3}}})
    world.run(50, step=5)
    assert [message["priority"] for message in queue] == [3]
    assert enqueue_once(task, "weekly") is None
    assert queue.run_next() == "report:weekly"
    world.run(10, step=5)
    assert len(queue) == 1


@pytest.mark.parametrize("kind", ["file"])
def test_lazy_arguments_are_evaluated(world, queue):
    start(world, queue, {"job": {"kwargs": {"kind": BeatLazyFunc(str.lower, "LAZY")}}})
    world.run(10, step=10)
    assert queue.run_next() == "report:lazy"


def test_a_tick_that_the_broker_refuses_is_given_back(world, queue):
    def refuse():
        raise OperationalError("the broker is away")

    start(world, queue, {"job": {}})
    queue.before_publish = refuse
    world.run(10, step=10)
    assert (list(queue), list_locks()) == ([], [])
    queue.before_publish = lambda: None
    world.run(3)
    assert len(queue) == 1


def current_tenant():
    return current_task.request.headers["tenant"]  # so it raises in beat


def test_entries_for_tenants_do_not_stand_in_for_each_other(world, queue, server, use_redis):
    use_redis(server.url, {"NAMESPACE": f"{__name__}.current_tenant"})
    start(world, queue, {name: {"options": {"headers": {"tenant": name}}} for name in "ab"})
    world.run(30, step=5)
    assert sorted(queue.run_next() for _ in range(len(queue))) == [
        "a:report:daily",
        "b:report:daily",
    ]
    assert list_locks() == []


@pytest.mark.parametrize("kind", ["file"])
@pytest.mark.parametrize("in_beat", [lambda: "report:public", lambda: 1 / 0])
def test_a_key_that_needs_the_workers_tenant_is_left_to_the_worker(world, queue, in_beat):
    def key(kind="daily"):
        return f"report:{current_tenant()}" if current_task else in_beat()

    start(world, queue, {name: {"options": {"headers": {"tenant": name}}} for name in "ab"}, key)
    world.run(10, step=10)
    assert sorted(queue.run_next() for _ in range(len(queue))) == ["report:a", "report:b"]
    assert list_locks() == []


@pytest.mark.parametrize("kind", ["file"])
def test_a_tick_that_may_expire_stands_in_for_no_request(world, queue):
    task = start(world, queue, {"job": {"options": {"expires": 5}}})
    world.run(30, step=5)
    enqueue_once(task)
    assert [bool(message["expires"]) for message in queue] == [True, False]
    queue.expire(queue.popleft())
    assert (queue.run_next(), list_locks()) == ("report:daily", [])
