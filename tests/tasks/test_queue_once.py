"""`@unique` and `enqueue_once()` with Celery, one step at a time."""

import asyncio
import contextlib
import functools
import subprocess
import sys
import time
from unittest import mock

import celery
import pydantic
import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import OperationalError, transaction
from django.test import TestCase
from kombu.exceptions import EncodeError

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    current_lease,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
    signals,
)
from django_redislock.backends import get_backend
from django_redislock.core.process import keeper_of
from django_redislock.tasks import aenqueue_once, enqueue_once, unique
from django_redislock.tasks.marks import Mark
from django_redislock.tasks.rules import rules_of
from django_redislock.testing import fake_locks, held_elsewhere, lose_lease

from ..support.children import program_environment
from ..support.waiting import wait_until

MARK = "reindex:7#queued:reindex"
tenant = ""


class Order(pydantic.BaseModel):
    id: int


def current_tenant():
    if tenant is None:
        raise LookupError("A worker has no tenant.")
    return tenant


@pytest.fixture(autouse=True)
def _empty_locks(redislock):
    pass


@pytest.fixture
def define(queue):
    def define(key="reindex:{pk}", body=None, name="reindex", task=None, **options):
        @queue.task(name=name, **task or {})
        @unique(key, **options)
        def reindex(pk):
            return body() if body else current_lease().name

        return reindex

    return define


@pytest.mark.usefixtures("any_backend")
class TestOnAnyBackend:
    def test_requests_for_one_name_share_a_run(self, queue, define):
        reindex = define()
        for _ in range(3):
            enqueue_once(reindex, 7)
            enqueue_once(reindex, pk=7)
            asyncio.run(aenqueue_once(reindex, 8))
        assert [queue.run_next(), queue.run_next()] == ["reindex:7", "reindex:8"]
        assert (list(queue), list_locks()) == ([], [])

    def test_requests_during_a_run_queue_one_more(self, queue, define):
        reindex = define(body=lambda: [enqueue_once(reindex, 7) for _ in range(3)])
        enqueue_once(reindex, 7)
        queue.run_next()
        assert len(queue) == 1

    def test_a_busy_run_comes_back_and_keeps_its_mark_and_its_retries(self, queue, define):
        reindex = define(task={"max_retries": 0, "autoretry_for": (Exception,)})
        enqueue_once(reindex, 7)
        with held_elsewhere("reindex:7"):
            for _ in range(3):
                assert isinstance(queue.run_next(), LockBusy)
                enqueue_once(reindex, 7)
                assert [(m["retries"], m["countdown"] > 0) for m in queue] == [(0, True)]
        assert queue.run_next() == "reindex:7"
        assert list_locks() == []

    def test_a_run_that_comes_back_renews_its_mark(self, queue, define):
        enqueue_once(define(expires=60), 7)
        wait_until(lambda: get_lock(MARK).holders[0].expires_in < 59.9)
        [old], started = get_lock(MARK).holders, time.monotonic()
        with held_elsewhere("reindex:7"):
            queue.run_next()
        [new] = get_lock(MARK).holders
        assert new.fence > old.fence
        assert new.expires_in > 60 - (time.monotonic() - started)

    def test_a_failed_publish_leaves_no_mark(self, queue, define):
        queue.before_publish = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            enqueue_once(define(), 7)
        assert list_locks() == []

    def test_a_run_that_starts_before_its_sender_is_done_leaves_no_mark(self, queue, define):
        queue.after_publish = queue.run_next
        enqueue_once(define(), 7)
        assert list_locks() == []

    def test_the_mark_of_a_lost_message_lapses(self, queue, define):
        reindex = define(delay=0.1, expires=0.2)
        started = time.monotonic()
        enqueue_once(reindex, 7)
        queue.clear()
        wait_until(lambda: enqueue_once(reindex, 7) or queue, pause=0.02)
        assert time.monotonic() - started > 0.29

    def test_a_mark_is_listed_and_can_be_released(self, queue, define, capsys):
        reindex = define()
        enqueue_once(reindex, 7)
        call_command("redislock", "list", "reindex:*")
        listing = capsys.readouterr().out
        assert all(words in listing for words in (MARK, "request for reindex", "queued for"))
        assert not get_lock(MARK).stuck
        force_release(MARK)
        enqueue_once(reindex, 7)
        assert len(queue) == 2


def test_the_stored_format(queue, define, server):
    """Senders and workers of different releases meet in a rolling deploy."""
    enqueue_once(define(), 7)
    enqueue_once(define(["b:{pk}", "a"], name="both"), 7)
    several = "a+b6dd896e20f597dd67db5817ab36b120#queued:both"
    assert sorted(server.client.keys("lock:?*")) == [f"lock:{n}".encode() for n in (several, MARK)]
    run = queue[0]["id"]
    note = {"mark": MARK, "prefix": "", "names": ["reindex:7"], "message": f"{run} 0", "run": run}
    assert queue[0]["_redislock"] == note
    [holder] = get_lock(MARK).holders
    assert (holder.label, holder.in_transit) == (f"request for reindex[{run}]", True)
    assert server.client.hget("lock:", f"ticket {holder.id}").endswith(b'"queued"]')
    assert 590 < holder.expires_in <= 600


def test_tasks_that_share_a_lock_do_not_stand_in_for_each_other(queue, define):
    tasks = [define(), define(name="purge")]
    for task in tasks * 2:
        enqueue_once(task, 7)
    assert [message["name"] for message in queue] == ["reindex", "purge"]


def test_a_run_has_the_name_that_its_sender_worked_out(queue, define):
    names = iter(["before", "after"])
    enqueue_once(define(lambda pk: next(names)), 7)
    assert queue.run_next() == "before"
    assert list_locks() == []


def test_a_worker_makes_the_names_that_are_too_many_for_a_header(queue, define):
    reindex = define(lambda pk: [f"row:{pk}:{n}" for n in range(500)], body=lambda: "ran")
    enqueue_once(reindex, 7)
    assert queue[0]["_redislock"].keys() == {"mark", "prefix", "message", "run"}
    assert queue.run_next() == "ran"
    assert list_locks() == []


@pytest.mark.parametrize("ending", ["raises", "returns", "hook", "expires"])
def test_any_end_before_the_body_removes_the_mark(queue, ending):
    def refuse(*args, **kwargs):
        if ending != "returns":
            raise OperationalError

    hooks = {"before_start": refuse} if ending == "hook" else {}
    outer = functools.wraps(unique("reindex")(lambda: None))(lambda: refuse())
    reindex = queue.task(name="reindex", **hooks)(outer)
    enqueue_once(reindex)
    (queue.expire if ending == "expires" else queue.run)(queue.pop())
    assert list_locks() == []
    assert enqueue_once(reindex)


def test_a_body_that_a_decorator_runs_in_another_thread_hides_no_request(queue, threads):
    body = unique("reindex")(lambda: enqueue_once(reindex))
    outer = functools.wraps(body)(lambda: threads.submit(body).result())
    reindex = queue.task(name="reindex")(outer)
    enqueue_once(reindex)
    queue.run_next()
    assert len(queue) == 1


def test_it_returns_the_queues_result_only_for_a_message_that_it_sent(queue, define):
    reindex = define()
    results = [enqueue_once(reindex, 7), asyncio.run(aenqueue_once(reindex, 8))]
    assert [result.id for result in results] == [message["id"] for message in queue]
    assert enqueue_once(reindex, 7) is None


def test_a_lock_with_the_name_of_a_mark_is_left_alone(queue, define):
    with distributed_lock(MARK) as lease:
        enqueue_once(define(), 7)
        assert queue.run_next() == "reindex:7"
        assert get_lock(MARK).holders[0].id == lease.id


def test_a_plain_delay_is_locked_too_and_is_never_dropped(queue, define):
    reindex = define()
    reindex.delay(7)
    reindex.delay(7)
    with held_elsewhere("reindex:7"):
        assert isinstance(queue.run_next(), LockBusy)
    assert [queue.run_next(), queue.run_next()] == ["reindex:7"] * 2


def test_a_run_that_cannot_be_sent_again_stays_with_its_worker(queue, define):
    enqueue_once(define(), 7)
    lease = distributed_lock("reindex:7").acquire()

    def fail():
        lease.release()
        raise ConnectionError

    queue.before_publish = fail
    assert queue.run_next() == "reindex:7"


def test_min_hold_spaces_the_runs(queue, define):
    reindex = define(min_hold=20)
    for _ in range(2):
        enqueue_once(reindex, 7)
        queue.run_next()
    assert 10 < queue[0]["countdown"] <= 20


def test_errors_of_the_body_are_its_own(queue, define):
    def loses_another():
        with distributed_lock("third"):
            lose_lease()

    enqueue_once(define(body=distributed_lock("other", wait=0).acquire), 7)
    enqueue_once(define(body=loses_another, name="loses"), 7)
    with held_elsewhere("other"):
        assert [type(queue.run_next()) for _ in range(2)] == [LockBusy, LockLost]
    assert not queue


class TestALostLock:
    @pytest.mark.parametrize("send", [enqueue_once, lambda task, *args: task.delay(*args)])
    def test_the_run_is_queued_again_with_the_arguments_that_it_was_given(self, queue, send):
        @queue.task(max_retries=0)
        @unique("drain")
        def drain(items):
            done = items.pop()
            if not losses:
                losses.append(lose_lease())
            return done

        losses = []
        send(drain, [1, 2])
        assert isinstance(queue.run_next(), LockLost)
        assert enqueue_once(drain, [1, 2]) is None
        assert (queue.run_next(), list(queue), list_locks()) == (2, [], [])

    @pytest.mark.django_db(transaction=True)
    def test_also_where_a_transaction_encloses_the_lock(self, queue):
        task = queue.task(name="atomic")(transaction.atomic(unique("a")(lambda: lose_lease())))
        enqueue_once(task)
        assert isinstance(queue.run_next(), LockLost)
        assert len(queue) == 1

    def test_a_run_that_always_loses_it_fails_in_the_end(self, queue, define):
        enqueue_once(define(body=lose_lease), 7)
        assert [type(queue.run_next()) for _ in range(6)] == [LockLost] * 6
        assert (list(queue), list_locks()) == ([], [])

    def test_a_run_that_outlasts_max_hold_fails_at_once(self, queue, define):
        enqueue_once(define(body=lambda: wait_until(lambda: current_lease().lost), max_hold=0.1), 7)
        assert isinstance(queue.run_next(), LockLost)
        assert not queue


class TestRetries:
    @pytest.mark.parametrize("task", [{}, {"autoretry_for": (OSError,)}], ids=["own", "auto"])
    def test_requests_wait_for_a_retry(self, queue, define, task):
        def body():
            raise OSError if task else reindex.retry(countdown=15)

        reindex = define(body=body, task={**task, "max_retries": 1})
        for _ in range(10):
            if enqueue_once(reindex, 7):
                queue.run(queue.pop())
        assert [message["retries"] for message in queue] == [1]
        queue.run_next()
        assert (list(queue), list_locks()) == ([], [])

    def test_requests_during_failing_runs_leave_no_trail_of_retries(self, queue, define):
        def body():
            enqueue_once(reindex, 7)
            reindex.retry(countdown=15)

        reindex = define(body=body)
        enqueue_once(reindex, 7)
        for _ in range(10):
            if first_tries := [message for message in queue if not message["retries"]]:
                queue.remove(first_tries[0])
                queue.run(first_tries[0])
        assert [message["retries"] for message in queue] == [1, 1]

    def test_a_retry_that_is_due_at_once_adds_nothing_to_its_marks_life(self, queue, define):
        reindex = define(body=lambda: reindex.retry(countdown=0), expires=60)
        enqueue_once(reindex, 7)
        queue.run_next()
        assert get_lock(MARK).holders[0].expires_in < 60.1

    def test_a_request_does_not_wait_for_a_distant_retry(self, queue, define):
        reindex = define(body=lambda: reindex.retry(countdown=3600))
        enqueue_once(reindex, 7)
        queue.run_next()
        assert enqueue_once(reindex, 7)

    def test_a_retry_that_cannot_be_sent_leaves_no_mark(self, queue, define):
        reindex = define(body=lambda: reindex.retry(countdown=15))
        enqueue_once(reindex, 7)
        queue.before_publish = lambda: 1 / 0
        queue.run_next()
        assert (list(queue), list_locks()) == ([], [])


@pytest.mark.usefixtures("any_backend")
class TestMaxDelay:
    def test_a_request_moves_the_run_and_sends_nothing(self, queue, define):
        reindex = define(delay=30, max_delay=100)
        enqueue_once(reindex, 7)
        [first] = get_lock(MARK).holders
        wait_until(lambda: get_lock(MARK).holders[0].renewed_ago > 0.2)
        assert enqueue_once(reindex, 7) is None
        [moved] = get_lock(MARK).holders
        assert (moved.in_transit, moved.id != first.id) == (True, True)
        assert moved.expires_in < first.expires_in - 0.15  # or a lost message would never lapse
        assert [25 < message["countdown"] <= 30 for message in queue] == [True]
        queue.run_next()
        assert [25 < message["countdown"] < 30.1 for message in queue] == [True]
        assert get_lock(MARK).holders[0].id == moved.id

    def test_the_run_starts_after_the_last_request(self, queue, define):
        reindex = define(body=time.monotonic, delay=0.2, max_delay=100)
        for _ in range(3):
            last_request = time.monotonic()
            enqueue_once(reindex, 7)
            time.sleep(0.04)
        assert queue.run_next() >= last_request + 0.2
        assert (list(queue), list_locks()) == ([], [])

    def test_endless_requests_do_not_put_it_off_for_ever(self, queue, define):
        reindex = define(body=time.monotonic, delay=2, max_delay=3)
        first_request = time.monotonic()

        def request_and_try():
            enqueue_once(reindex, 7)
            return isinstance(started := queue.run_next(), float) and started

        assert wait_until(request_and_try, pause=0.02) > first_request + 2.7

    @pytest.mark.slow
    def test_senders_that_race_with_the_worker_strand_no_mark(self, queue, define, threads):
        reindex = define(body=time.monotonic, delay=0.02, max_delay=0.12)
        stop_at, runs = time.monotonic() + 2, []

        def keep_asking():
            last_request = 0
            while (now := time.monotonic()) < stop_at:
                last_request = now
                enqueue_once(reindex, 7)
                time.sleep(0.002)
            return last_request

        senders = [threads.submit(keep_asking) for _ in range(3)]
        while not all(sender.done() for sender in senders) or queue:
            if queue and isinstance(started := queue.run_next(), float):
                runs.append(started)
            time.sleep(0.002)
        assert runs[-1] > max(sender.result() for sender in senders)
        assert list_locks() == []


def test_a_run_removes_a_mark_that_a_request_has_just_replaced(queue, define, monkeypatch):
    reindex, backend = define(), get_backend()
    enqueue_once(reindex, 7)

    def replace_it_first(*args):
        monkeypatch.undo()
        mark = Mark(MARK, "reindex", rules_of(reindex.run))
        mark.take()
        mark.keep_at_end(latest_start=30)
        mark.let_go()
        return backend.force_release(*args)

    monkeypatch.setattr(backend, "force_release", replace_it_first)
    assert queue.run_next() == "reindex:7"
    assert list_locks() == []


def test_a_call_from_the_body_does_not_send_the_message_again(queue, define):
    reindex = define(body=lambda: reindex.run(8), wait=0)
    enqueue_once(reindex, 7)
    with held_elsewhere("reindex:8"):
        assert isinstance(queue.run_next(), LockBusy)
    assert not queue


@pytest.mark.slow
def test_the_mark_of_a_sender_that_hangs_is_replaced(queue, define):
    reindex = define()
    hanging = Mark(MARK, "reindex", rules_of(reindex.run))
    hanging.take()
    for _ in range(2):
        enqueue_once(reindex, 7)
    assert (len(queue), get_lock(MARK).holders[0].in_transit) == (1, True)
    hanging.let_go()


@pytest.mark.parametrize("pk", [6, 8])
def test_a_message_with_anothers_note_comes_back_under_its_own_mark(queue, define, pk):
    reindex = define()
    enqueue_once(reindex, 7)
    reindex.apply_async([pk], headers={"_redislock": queue.pop()["_redislock"]})
    with held_elsewhere(f"reindex:{pk}"):
        queue.run_next()
    assert [lock.name for lock in list_locks()] == [f"reindex:{pk}#queued:reindex"]


def test_a_bound_task_under_other_decorators_retries(queue):
    def decorator(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @queue.task(bind=True, autoretry_for=(OSError,))
    @decorator
    @unique("{self.name}:{pk}")
    def sync(self, pk):
        if not self.request.retries:
            raise OSError
        return current_lease().name

    enqueue_once(sync, 7)
    assert isinstance(queue.run_next(), OSError)
    assert queue.run_next() == f"{sync.name}:7"
    assert list_locks() == []


def test_a_retry_with_other_arguments_does_not_stand_in_for_the_first(queue, define):
    reindex = define(body=lambda: reindex.retry([8]))
    enqueue_once(reindex, 7)
    queue.run_next()
    with held_elsewhere("reindex:8"):
        assert isinstance(queue.run_next(), LockBusy)
    enqueue_once(reindex, 7)
    assert [list(message["args"]) for message in queue] == [[8], [7]]


def test_a_task_that_replaces_a_retry_has_its_own_name(queue, define):
    def body():
        if not reindex.request.retries:
            reindex.retry(countdown=1)
        reindex.replace(purge.s(7))

    reindex, purge = define(body=body), define("purge:{pk}", name="purge")
    enqueue_once(reindex, 7)
    assert [queue.run_next() for _ in range(3)][-1] == "purge:7"
    assert list_locks() == []


@pytest.mark.parametrize("way", ["headers", "request"])
def test_a_message_that_copies_a_runs_headers_has_its_own_name(queue, define, way):
    def body():
        if reindex.request.args[0] == 7 and way == "headers":
            reindex.apply_async([8], headers=reindex.request.headers)
        elif reindex.request.args[0] == 7:
            reindex.signature_from_request(args=[8]).apply_async()
        return current_lease().name

    reindex = define(body=body)
    enqueue_once(reindex, 7)
    assert [queue.run_next(), queue.run_next()] == ["reindex:7", "reindex:8"]


def test_a_run_is_in_the_namespace_of_its_request(queue, define, monkeypatch):
    reindex = define()
    with fake_locks(NAMESPACE=f"{__name__}.current_tenant"):
        for name in ("acme", "zenith", "", "acme"):
            monkeypatch.setattr(f"{__name__}.tenant", name)
            enqueue_once(reindex, 7)
        monkeypatch.setattr(f"{__name__}.tenant", None)
        names = [queue.run_next() for _ in range(len(queue))]
        assert names == ["acme:reindex:7", "zenith:reindex:7", "reindex:7"]
        assert list_locks() == []


def test_marks_send_no_signals(queue, define, cleanup):
    heard = []

    def receiver(signal, name, key=None, **details):
        heard.append((signal, name, key))

    for name in ("acquired", "released", "busy", "lost", "force_released"):
        getattr(signals, f"lock_{name}").connect(receiver)
        cleanup.callback(getattr(signals, f"lock_{name}").disconnect, receiver)
    reindex = define()
    enqueue_once(reindex, 7)
    enqueue_once(reindex, 7)
    queue.run_next()
    lock = ("reindex:7", "reindex:{pk}")
    assert heard == [(signals.lock_acquired, *lock), (signals.lock_released, *lock)]


def test_a_sender_keeps_nothing(queue, define):
    reindex = define()
    for pk in [*range(10)] * 2:
        enqueue_once(reindex, pk)
    assert (len(queue), keeper_of(get_backend()).table.tickets) == (10, {})


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
class TestTransactions:
    def test_nothing_happens_before_the_last_commit(self, queue, define):
        with transaction.atomic(using="other"):
            with transaction.atomic():
                enqueue_once(define(), 7)
            assert (list(queue), list_locks()) == ([], [])
        assert len(queue) == 1

    def test_a_rollback_drops_the_request(self, queue, define):
        reindex = define()
        with transaction.atomic():
            with transaction.atomic():
                enqueue_once(reindex, 7)
                transaction.set_rollback(True)
            enqueue_once(reindex, 8)
        with transaction.atomic():
            enqueue_once(reindex, 9)
            transaction.set_rollback(True)
        assert [message["args"] for message in queue] == [[8]]

    def test_with_autocommit_off_it_is_refused_until_the_commit(self, queue, define, cleanup):
        reindex = define()
        transaction.set_autocommit(False)
        cleanup.callback(transaction.set_autocommit, True)
        with transaction.get_connection().cursor() as cursor:
            cursor.execute("SELECT 1")
        with pytest.raises(InvalidLock, match="autocommit is off"):
            enqueue_once(reindex, 7)
        assert (list(queue), list_locks()) == ([], [])
        transaction.commit()
        enqueue_once(reindex, 7)
        assert len(queue) == 1

    def test_the_arguments_are_those_at_the_call(self, queue, define):
        reindex, row = define("reindex:{pk[id]}"), {}
        with transaction.atomic():
            for row["id"] in (1, 2, 3):
                assert enqueue_once(reindex, row) is None
        assert [message["args"][0]["id"] for message in queue] == [1, 2, 3]

    def test_an_argument_that_cannot_be_sent_is_refused_at_the_call(self, queue, define):
        reindex = define("reindex")
        with transaction.atomic():
            with pytest.raises(EncodeError):
                enqueue_once(reindex, object())
            enqueue_once(reindex, 7)
        assert [message["args"] for message in queue] == [[7]]

    def test_a_model_is_sent_as_celery_would_send_it(self, queue):
        def place(order: Order):
            return order.id

        task = queue.task(pydantic=True)(unique("order:{order.id}")(place))
        dumps_models = celery.VERSION >= (5, 7)
        with contextlib.nullcontext() if dumps_models else pytest.raises(EncodeError):
            with transaction.atomic():
                enqueue_once(task, Order(id=7))
            assert queue.run_next() == 7

    def test_a_failed_publish_is_raised_and_drops_no_other(self, queue, define):
        reindex = define()
        queue.before_publish = mock.Mock(side_effect=[ConnectionError, None, OSError, None])
        with pytest.raises(ConnectionError), transaction.atomic():
            for pk in range(4):
                enqueue_once(reindex, pk)
            with transaction.atomic():
                enqueue_once(reindex, 4)
                transaction.set_rollback(True)
        assert [message["args"] for message in queue] == [[1], [3]]

    def test_a_tenant_that_cannot_be_restored_stops_the_commit(self, queue, define, monkeypatch):
        with fake_locks(NAMESPACE=f"{__name__}.current_tenant"):
            with pytest.raises(InvalidLock, match="under the tenant 'acme:'"), transaction.atomic():
                User.objects.create(username="written")
                with monkeypatch.context() as patch:
                    patch.setattr(f"{__name__}.tenant", "acme")
                    enqueue_once(define(), 7)
        assert (list(queue), User.objects.count()) == ([], 0)

    def test_an_eager_run_takes_a_lock_that_its_senders_transaction_keeps(self, queue, define):
        queue.app.conf.update(task_always_eager=True, task_eager_propagates=True)
        runs = []
        with transaction.atomic(), distributed_lock("reindex:7"):
            enqueue_once(define(body=lambda: runs.append(1), wait=0), 7)
        assert runs == [1]

    def test_a_wrong_call_is_refused_before_the_commit(self, define):
        with transaction.atomic(), pytest.raises(TypeError, match="colour"):
            enqueue_once(define(), 7, colour="red")


@pytest.mark.django_db(databases=["default", "other"])
def test_in_a_testcase_only_the_codes_own_transaction_defers_it(queue, define):
    reindex = define()
    enqueue_once(reindex, 7)
    assert len(queue) == 1
    with TestCase.captureOnCommitCallbacks(execute=True), transaction.atomic():
        enqueue_once(reindex, 8)
        assert len(queue) == 1
    assert len(queue) == 2


def test_an_eager_task_runs_in_its_caller_who_is_told_of_a_busy_lock(queue, define):
    queue.app.conf.update(task_always_eager=True, task_eager_propagates=True)
    runs = []
    reindex = define(body=lambda: runs.append(list_locks()), delay=3600, wait=0)
    enqueue_once(reindex, 7)
    enqueue_once(reindex, 7)
    assert [[lock.name for lock in locks] for locks in runs] == [["reindex:7"]] * 2
    for call in (functools.partial(enqueue_once, reindex), reindex):
        with held_elsewhere("reindex:7"), pytest.raises(LockBusy):
            call(7)
    assert list_locks() == []


def test_mistakes_are_explained(queue, define):
    def plain(pk):
        yield

    task = queue.task(name="plain")(plain)
    for words, mistake in {
        "needs a key": unique,
        "with the parentheses": lambda: unique(plain)(7),
        "below the task decorator": lambda: unique("a")(task),
        "is a generator": lambda: unique("a")(plain),
        "has no @unique": lambda: enqueue_once(task, 7),
        "not a function": lambda: enqueue_once(plain, 7),
        "not a chain": lambda: enqueue_once(task.s(7) | task.s()),
        "is not known here": lambda: enqueue_once(queue.app.signature("elsewhere")),
        "not a parameter": lambda: define("{id}"),
        "delay must be": lambda: unique("a", delay=-1),
        "needs a delay": lambda: unique("a", max_delay=5),
        "no longer than it": lambda: unique("a", delay=6, max_delay=5),
        "has one @unique": lambda: unique("a")(unique("b")(lambda: 1)),
        "expires must be": lambda: unique("a", expires=0),
    }.items():
        with pytest.raises(InvalidLock, match=words):
            mistake()
    with pytest.raises(TypeError, match="'limit'"):
        unique("a", limit=2)


def test_no_queue_is_imported_unless_it_is_used():
    program = (
        "import sys; from django_redislock.tasks import unique; unique('a')(lambda: 1)();"
        "assert not {'celery', 'django.tasks', 'django_tasks'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], env=program_environment(), check=True)
