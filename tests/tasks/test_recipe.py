"""The manual's hand-over, when things go wrong."""

import pytest

from django_redislock import LockBusy, LockUnavailable, list_locks
from django_redislock.testing import held_elsewhere

from ..support.manual import DOCS, examples

pytestmark = pytest.mark.usefixtures("redislock")


@pytest.fixture
def page(queue, monkeypatch):
    """The import does what is in `steps`."""
    monkeypatch.setattr("celery.shared_task", queue.task)
    [example] = examples(DOCS / "tasks.md", "Hand a lock to a task")
    page = {"__name__": "recipe", "steps": []}
    exec(example.replace("...", "return steps.pop(0)()"), page)
    return page


def test_a_failed_publish_frees_the_lock(queue, page):
    queue.before_publish = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        page["start_import"](7)
    assert list_locks() == []


def test_a_retry_finishes(queue, page):
    def fail():
        raise LockUnavailable

    page["steps"] += [fail, list_locks]
    page["start_import"](7)
    assert isinstance(queue.run_next(), LockUnavailable)
    assert [lock.name for lock in queue.run_next()] == ["import:7"]
    assert list_locks() == []


def test_a_second_delivery_waits_for_the_lock_and_finishes(queue, page, settings):
    settings.REDISLOCK = {"default": {**settings.REDISLOCK["default"], "WAIT": 0}}
    page["steps"] += [lambda: "first", lambda: "second"]
    page["start_import"](7)
    assert queue.run(queue[0]) == "first"
    with held_elsewhere("import:7"):
        assert isinstance(queue.run_next(), LockBusy)
    assert (queue.run_next(), list_locks()) == ("second", [])
