"""No request is dropped for a mark that no queued run stands behind. On real servers."""

import threading

import pytest

from django_redislock import (
    LockLost,
    LockUnavailable,
    current_lease,
    distributed_lock,
    get_lock,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.tasks import enqueue_once, unique

from ..support.broker import Queue
from ..support.children import OtherRelease
from ..support.releases import release
from ..support.waiting import wait_until
from . import previous_release

MARK = "reindex#queued:reindex"


def define(queue):
    @queue.task(name="reindex")
    @unique("reindex")
    def reindex():
        return "ran"

    return reindex


@pytest.fixture
def reindex(queue, server):
    return define(queue)


def slow_sender(parent, hook):
    """It stops just before or after its publish, until it is told to go on or to fail."""

    def stop():
        parent.send("publishing")
        if parent.recv() == "fail":
            raise ConnectionError

    queue = Queue()
    setattr(queue, hook, stop)
    try:
        enqueue_once(define(queue))
    except ConnectionError:
        return "failed"
    return "sent"


@pytest.mark.parametrize(("ending", "messages"), [("go on", 0), ("fail", 1), ("die", 1)])
def test_a_request_waits_to_see_whether_another_is_published(
    queue, reindex, spawn, threads, monkeypatch, ending, messages
):
    if ending != "die":
        monkeypatch.setattr("django_redislock.tasks.marks._PUBLISH_TAKES", 60)
    sender = spawn(slow_sender, "before_publish")
    sender.recv()
    asked, exchange = threading.Event(), get_backend().exchange

    async def note_a_busy_mark(*args):
        outcomes = await exchange(*args)
        if getattr(outcomes[0], "holder", None):
            asked.set()
        return outcomes

    monkeypatch.setattr(get_backend(), "exchange", note_a_busy_mark)
    request = threads.submit(enqueue_once, reindex)
    assert asked.wait(20)
    sender.kill() if ending == "die" else sender.ask(ending)
    request.result(20)
    assert len(queue) == messages
    assert get_lock(MARK).holders[0].in_transit


@pytest.mark.slow
def test_a_mark_that_a_snapshot_brings_back_does_not_count(queue, reindex, server):
    enqueue_once(reindex)
    server.client.save()
    assert queue.run_next() == "ran"
    server.restart()
    assert get_lock(MARK).holders[0].in_transit
    for _ in range(3):
        enqueue_once(reindex)
    assert len(queue) == 1


def test_a_mark_that_its_sender_puts_back_does_not_count(queue, reindex, server, spawn):
    sender = spawn(slow_sender, "after_publish")
    sender.recv()
    server.client.flushall()
    wait_until(lambda: get_lock(MARK))  # a run may have looked for it just before this
    assert sender.ask() == "sent"
    assert get_lock(MARK).holders[0].in_transit
    enqueue_once(reindex)
    assert len(queue) == 1


def test_a_flush_costs_one_more_run(queue, reindex, server):
    enqueue_once(reindex)
    server.client.flushall()
    for _ in range(3):
        enqueue_once(reindex)
    assert [queue.run_next(), queue.run_next()] == ["ran"] * 2
    assert (list(queue), list_locks()) == ([], [])


def test_a_run_removes_a_mark_whose_key_was_evicted(queue, reindex, server):
    server.client.config_set("maxmemory", "100mb")
    server.client.config_set("maxmemory-policy", "volatile-lru")
    enqueue_once(reindex)
    server.client.delete(f"lock:{MARK}")
    assert queue.run_next() == "ran"
    enqueue_once(reindex)
    assert len(queue) == 1


def test_an_outage_loses_no_request_and_no_run(queue, reindex, server):
    distributed_lock("warm").acquire().release()
    server.kill()
    enqueue_once(reindex)
    assert isinstance(queue.run_next(), LockUnavailable)
    server.start()
    assert queue.run_next() == "ran"


@pytest.mark.slow
@pytest.mark.parametrize("has_outage", [True, False])
def test_an_outage_that_lasts_until_max_hold_is_no_overrun(queue, server, has_outage):
    @queue.task(name="reindex")
    @unique("reindex", max_hold=5)
    def reindex():
        lease = current_lease()
        if has_outage:
            server.kill()
        wait_until(lambda: lease.lost, pause=0.05)  # as a write would wait
        if has_outage:
            server.start()

    enqueue_once(reindex)
    assert isinstance(queue.run_next(), LockLost)
    assert len(queue) == (1 if has_outage else 0)


def test_a_body_does_not_start_while_its_mark_may_stand(queue, reindex, monkeypatch):
    def refuse(name, holder_id):
        raise LockUnavailable("Redis has gone.")

    enqueue_once(reindex)
    with monkeypatch.context() as patch:
        patch.setattr(get_backend(), "force_release", refuse)
        assert isinstance(queue.run_next(), LockUnavailable)
    assert [lock.name for lock in list_locks()] == [MARK]
    assert queue.run_next() == "ran"


def test_a_mark_is_removed_after_an_outage_that_its_message_ended_in(queue, reindex, proxy):
    enqueue_once(reindex)
    proxy.cut()
    queue.expire(queue.pop())
    proxy.mend()
    assert wait_until(lambda: enqueue_once(reindex) and get_lock(MARK), pause=0.1)


@pytest.mark.slow
def test_a_worker_of_the_previous_release_runs_our_message(queue, reindex, cleanup):
    enqueue_once(reindex)
    message = {key: queue[0][key] for key in ("wire", "route")}
    worker = OtherRelease(release("0.2"), previous_release.run, message)
    cleanup.callback(worker.kill)
    assert worker.recv() == "ran"
    assert list_locks() == []
