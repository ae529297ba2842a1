"""What comes back is the same message, and when it does so. One step at a time."""

import kombu
import pytest
from celery.exceptions import Ignore
from celery.signals import before_task_publish

from django_redislock import LockBusy, distributed_lock, list_locks
from django_redislock.contract.info import HolderInfo
from django_redislock.tasks import enqueue_once, unique
from django_redislock.tasks.backlog import patience_for
from django_redislock.testing import held_elsewhere

from ..support.broker import Queue
from ..support.locks import waiters
from ..support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("redislock")


def define(queue, on_busy="retry", body=lambda *args: args, **options):
    return queue.task(name="export")(distributed_lock("a", on_busy=on_busy, **options)(body))


def test_the_message_comes_back_unchanged_but_for_its_time_and_note(queue):
    task = define(queue)
    options = {"serializer": "pickle", "argsrepr": "<hidden>", "queue": "slow", "priority": 3}
    task.apply_async([{7: (1, 2)}], link=task.s(), expires=600, headers={"shop": 1}, **options)
    [sent] = queue
    sent["wire"]["headers"]["x-death"] = [{"queue": "celery_delayed_0"}]
    with held_elsewhere("a"):
        queue.run_next()
    [again] = queue
    changed = {name for name in {*sent, *again} if sent.get(name) != again.get(name)}
    assert changed == {"eta", "countdown", "_redislock", "wire"}
    assert again["wire"]["body"] == sent["wire"]["body"]


def test_a_nested_copy_of_the_headers_hides_no_note_from_either_release(queue, cleanup):
    def nest(headers, **signal):
        headers["headers"] = {"trace": "1"}

    before_task_publish.connect(nest)
    cleanup.callback(before_task_publish.disconnect, nest)
    task = queue.task(name="reindex")(unique("a")(lambda: "ran"))
    enqueue_once(task)
    with held_elsewhere("a"):
        queue.run_next()
    assert queue[0]["headers"] == {"trace": "1", "_redislock": queue[0]["_redislock"]}
    assert (queue.run_next(), list_locks()) == ("ran", [])


@pytest.mark.parametrize(("key", "stays"), [("shop.eu", True), ("shop.us", False)])
def test_a_message_that_reaches_several_queues_waits_in_its_worker(threads, key, stays):
    exchange = kombu.Exchange("events", type="topic")
    queues = [kombu.Queue("all", exchange, "shop.#"), kombu.Queue("eu", exchange, "*.eu")]
    queue = Queue(task_queues=queues, task_default_queue="all")
    define(queue).apply_async([7], exchange="events", routing_key=key)
    with distributed_lock("a"):
        run = threads.submit(queue.run_next)
        wait_until(waiters if stays else run.done)
    assert run.result(60) == (7,) if stays else isinstance(run.result(), LockBusy)
    assert len(queue) == (0 if stays else 1)


def test_one_task_for_each_name_stands_in_line_and_the_others_come_back(threads, monkeypatch):
    monkeypatch.setattr("django_redislock.tasks.backlog.FIRST_PATIENCE", 30)
    queue = Queue(time_limit=None)
    task = define(queue)
    task.delay(1)
    with held_elsewhere("a"):
        first = threads.submit(queue.run_next)
        wait_until(waiters)
        task.delay(2)
        assert isinstance(queue.run_next(), LockBusy)
    assert (first.result(60), queue.run_next(), list_locks()) == ((1,), (2,), [])


@pytest.mark.parametrize(
    ("holder", "returns", "time_limit", "patience"),
    [
        ({"held_for": 1}, 0, 3600, 5),
        ({"held_for": 1}, 0, 20, 2),
        ({"held_for": 20}, 0, 3600, 0),
        ({"held_for": 20}, 50, 3600, 30),
        ({"held_for": 1, "in_transit": True}, 0, 3600, 0),
        ({"resting": True, "expires_in": 1}, 0, 3600, 0),
        ({"resting": True, "expires_in": 1}, 50, 3600, 30),
    ],
)
def test_a_task_stands_in_line_only_where_it_can_hope_for_its_turn(
    holder, returns, time_limit, patience
):
    assert patience_for(HolderInfo("id", **holder), returns, time_limit) == patience


@pytest.mark.parametrize(
    ("on_busy", "limit"), [("skip", None), ("skip", 2), (lambda busy: None, None)]
)
@pytest.mark.parametrize("first_fails", [False, True])
def test_a_copy_of_a_running_task_comes_back_and_another_task_skips(
    queue, threads, cleanup, on_busy, limit, first_fails
):
    def body():
        if not outcomes:
            outcomes.extend(threads.submit(queue.run, one).result(60) for one in (sent, other))
            assert not first_fails
        return "ran"

    if limit:
        cleanup.enter_context(held_elsewhere("a", limit=limit))
    outcomes = []
    task = define(queue, on_busy, body, limit=limit)
    task.delay()
    task.delay()
    sent, other = queue.popleft(), queue.popleft()
    assert isinstance(queue.run(sent), AssertionError if first_fails else str)
    assert [type(outcome) for outcome in outcomes] == [Ignore, type(None)]
    assert [message["id"] for message in queue] == [sent["id"]]
    assert isinstance(queue.run_next(), str if first_fails else Ignore)


@pytest.mark.parametrize("last_exchange", ["tasks", "celery_delayed_0", "celery_delayed_delivery"])
def test_on_quorum_queues_it_comes_back_through_the_delay_queues(monkeypatch, last_exchange):
    monkeypatch.setattr("django_redislock.tasks.envelopes.uses_quorum_queues", lambda app: True)
    exchange = kombu.Exchange("tasks", type="topic")
    queue = Queue(task_queues=[kombu.Queue(name, exchange, name) for name in ("celery", "slow")])
    define(queue).apply_async(queue="slow")
    if last_exchange != "tasks":
        queue[0]["route"] = {"exchange": last_exchange, "routing_key": "0." * 26 + "1.0.slow"}
    with held_elsewhere("a"):
        queue.run_next()
    *bits, key = queue[0]["route"]["routing_key"].split(".")
    assert (queue[0]["route"]["exchange"], len(bits), key) == ("celery_delayed_27", 28, "slow")
    assert int("".join(bits), 2) in (1, 2, 3)
