"""`on_busy="retry"` with Celery, one step at a time."""

import pytest

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    LockUnavailable,
    distributed_lock,
    list_locks,
)
from django_redislock.tasks import enqueue_once, unique
from django_redislock.testing import held_elsewhere, lose_lease

from ..support.locks import waiters
from ..support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("redislock")


def test_a_busy_run_comes_back_in_any_mode_and_spends_no_retry(queue, lock):
    task = queue.task(name="export", max_retries=0, autoretry_for=(Exception,))(
        lock(on_busy="retry")(lambda number: number)
    )
    sent = task.delay(7)
    with held_elsewhere("a"):
        for _ in range(3):
            assert isinstance(queue.run_next(), LockBusy)
            assert [(message["id"], message["retries"]) for message in queue] == [(sent.id, 0)]
    assert (queue.run_next(), list_locks()) == (7, [])


def test_the_pause_grows_so_that_a_long_line_costs_few_messages(queue):
    queue.task(name="export")(distributed_lock("a", on_busy="retry")(lambda: None)).delay()
    pauses = []
    with held_elsewhere("a"):
        for _ in range(50):
            queue.run_next()
            pauses.append(queue[0]["countdown"])
    assert pauses[0] < 3
    assert all(10 < pause <= 30 for pause in pauses[30:])


def test_it_comes_back_through_an_outage(queue, server):
    task = queue.task(name="export")(distributed_lock("a", on_busy="retry")(lambda: "ran"))
    server.kill()
    task.delay()
    assert isinstance(queue.run_next(), LockUnavailable)
    server.start()
    assert wait_until(lambda: queue.run_next() == "ran")


def test_work_that_has_begun_is_not_repeated(queue):
    queue.task(name="export")(distributed_lock("a", on_busy="retry")(lambda: lose_lease())).delay()
    assert isinstance(queue.run_next(), LockLost)
    assert not queue


def test_a_plain_call_waits(queue, threads):
    task = queue.task(name="export")(distributed_lock("a", on_busy="retry")(lambda: "ran"))
    with distributed_lock("a"):
        call = threads.submit(task)
        wait_until(waiters)
    assert (call.result(20), list(queue)) == ("ran", [])


def test_a_function_that_another_task_calls_does_not_send_that_task_again(queue):
    helper = distributed_lock("a", on_busy="retry", wait=0)(lambda: None)
    queue.task(name="caller")(lambda: helper()).delay()
    with held_elsewhere("a"):
        assert isinstance(queue.run_next(), LockBusy)
    assert not queue


@pytest.mark.parametrize("busy", ["a", "b"])
@pytest.mark.parametrize("order", [1, -1])
def test_it_can_be_stacked_with_unique(queue, busy, order):
    outer, inner = [unique("a"), distributed_lock("b", limit=2, on_busy="retry")][::order]
    task = queue.task(name="export")(outer(inner(lambda: "ran")))
    enqueue_once(task)
    with held_elsewhere(busy):
        assert isinstance(queue.run_next(), LockBusy)
    assert enqueue_once(task) is None
    assert (queue.run_next(), list(queue), list_locks()) == ("ran", [], [])


def test_a_block_has_nothing_to_send_again():
    with pytest.raises(InvalidLock, match="only on a decorator"):
        distributed_lock("a", on_busy="retry").acquire()
