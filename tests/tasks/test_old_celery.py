"""A project whose Celery is too old for messages to come back, and tasks that have no lock."""

import sys

import celery
import pytest

import django_redislock.tasks
from django_redislock import LockMisconfigured, current_lease, distributed_lock, list_locks
from django_redislock.tasks import deliveries, enqueue_once, unique
from django_redislock.testing import held_elsewhere

pytestmark = pytest.mark.usefixtures("redislock")

TOO_OLD = r"Celery 5\.5 or later, and this is 5\.4\.0"
NEED_A_QUEUE = [distributed_lock("a", on_busy="retry"), unique("a")]


@pytest.fixture
def old_celery(monkeypatch):
    """Our modules for Celery can't be imported there, so no signal of its reaches us."""
    monkeypatch.setattr(celery, "VERSION", celery.VERSION._replace(major=5, minor=4, micro=0))
    monkeypatch.setattr(celery, "__version__", "5.4.0")
    monkeypatch.setitem(sys.modules, "django_redislock.tasks.celery", None)
    monkeypatch.delattr(django_redislock.tasks, "celery", raising=False)
    monkeypatch.setattr(celery.signals.task_prerun, "receivers", [])


def name_held():
    return current_lease().name


@pytest.mark.parametrize("on_busy", ["skip", lambda busy: None])
def test_a_task_that_skips_is_a_plain_locked_call(queue, old_celery, on_busy):
    task = queue.task()(distributed_lock("a", on_busy=on_busy)(name_held))
    task.delay()
    task.delay()
    with held_elsewhere("a"):
        assert queue.run_next() is None
    assert queue.run_next() == "a"


@pytest.mark.parametrize("lock", NEED_A_QUEUE)
def test_only_a_run_as_a_celery_task_is_refused(queue, old_celery, lock):
    locked = lock(name_held)
    task = queue.task()(locked)
    task.delay()
    with pytest.raises(LockMisconfigured, match=TOO_OLD):
        raise queue.run_next()
    queue.task(name="caller")(lambda: locked()).delay()
    assert [queue.run_next(), task(), locked()] == ["a"] * 3


def test_a_request_is_refused(queue, old_celery):
    task = queue.task()(unique("a")(name_held))
    for request in (task, task.s()):
        with pytest.raises(LockMisconfigured, match=TOO_OLD):
            enqueue_once(request)
    assert (list(queue), list_locks()) == ([], [])


def test_a_task_without_our_decorators_costs_no_delivery(queue):
    distributed_lock("a", on_busy="skip")(name_held)
    queue.task(name="plain")(lambda: deliveries.running() is None).delay()
    assert queue.run_next() is True
