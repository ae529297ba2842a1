"""What is particular to django.tasks, one step at a time."""

import dataclasses
from datetime import timedelta
from importlib import import_module

import pytest
from django.db import transaction
from django.utils import timezone

from django_redislock import InvalidLock, LockBusy, LockLost, distributed_lock, list_locks
from django_redislock.tasks import enqueue_once
from django_redislock.tasks.django import RunPostponed
from django_redislock.testing import held_elsewhere

from ..app.models import Account
from .django_jobs import (
    PACKAGE,
    aexport,
    areindex,
    export,
    gathers,
    loses_both,
    reindex,
    resumes,
    tasks,
)

signals = import_module(f"{PACKAGE}.signals")
either_task = pytest.mark.parametrize("task", [reindex, areindex], ids=["sync", "async"])


@pytest.fixture(autouse=True)
def _backends(settings, redislock, monkeypatch):
    monkeypatch.setattr("django_redislock.tasks.backlog.FIRST_PATIENCE", 0)
    settings.TASKS = {
        "default": {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"},
        "dummy": {"BACKEND": f"{PACKAGE}.backends.dummy.DummyBackend", "QUEUES": []},
        "simple": {"BACKEND": "tests.tasks.django_jobs.CannotDefer"},
    }


def queued(alias):
    return tasks.task_backends[alias].results


def run_next(alias, announce=True):
    result = queued(alias).pop(0)
    context = [None] * result.task.takes_context
    if announce:
        signals.task_started.send(None, task_result=result)
    try:
        return result.task.call(*context, *result.args, **result.kwargs)
    finally:
        signals.task_finished.send(None, task_result=result)


def postpone_next(alias):
    """Its result doesn't claim a success, and names the one that follows."""
    with pytest.raises(RunPostponed) as raised:
        run_next(alias)
    assert f"follows as result {queued(alias)[-1].id}." in str(raised.value)


def report_failure(result, path):
    error = import_module(f"{PACKAGE}.base").TaskError(exception_class_path=path, traceback="")
    failed = dataclasses.replace(result, status="FAILED", errors=[error])
    signals.task_finished.send(None, task_result=failed)


@either_task
def test_a_busy_run_comes_back_by_its_own_backend_queue_and_priority(task):
    task = task.using(backend="dummy", queue_name="search", priority=5)
    note = enqueue_once(task, 7).kwargs["_redislock"]
    with held_elsewhere("reindex:7"):
        before = timezone.now()
        postpone_next("dummy")
        enqueue_once(task, pk=7)
    [again] = queued("dummy")
    assert (again.task.queue_name, again.task.priority, again.args) == ("search", 5, [7])
    assert again.task.run_after > before
    assert again.kwargs == {"_redislock": {**note, "returns": 1}}
    assert run_next("dummy") == "reindex:7"
    assert list_locks() == []


@pytest.mark.parametrize("task", [export, aexport], ids=["sync", "async"])
def test_on_busy_retry_sends_a_task_again(task):
    task.using(backend="dummy").enqueue("acme")
    with held_elsewhere("export:acme"):
        postpone_next("dummy")
    assert queued("dummy")[0].task.run_after
    assert run_next("dummy") == "export:acme"


@pytest.mark.parametrize(
    ("hours", "sent"),
    [
        ([24, 0, 0, 24], [24, 0]),
        ([0, 24, 24, 0], [0, 24]),
        ([24, 1, 1], [24, 1]),
        ([1, 24], [1, 24]),
    ],
)
def test_a_run_stands_in_only_for_requests_for_its_own_time(hours, sent):
    now = timezone.now()
    for later in hours:
        run_after = now + timedelta(hours=later) if later else None
        enqueue_once(reindex.using(backend="dummy", run_after=run_after), 7)
    times = [result.task.run_after or now for result in queued("dummy")]
    assert [round((time - now) / timedelta(hours=1), 3) for time in times] == sent


@pytest.mark.django_db(transaction=True)
def test_a_run_inside_a_transaction_is_sent_again_after_its_rollback():
    enqueue_once(reindex.using(backend="dummy"), 7)
    result = queued("dummy").pop()
    signals.task_started.send(None, task_result=result)
    with held_elsewhere("reindex:7"), pytest.raises(RunPostponed), transaction.atomic():
        result.task.call(None, *result.args, **result.kwargs)
    assert not queued("dummy")
    report_failure(result, "django_redislock.tasks.django.RunPostponed")
    assert enqueue_once(reindex.using(backend="dummy"), 7) is None
    assert run_next("dummy") == "reindex:7"


def test_requests_for_another_queue_or_priority_do_not_merge():
    for options in [{}, {"queue_name": "urgent"}, {"priority": 5}] * 2:
        enqueue_once(reindex.using(backend="dummy", **options), 7)
    assert len(queued("dummy")) == 3


@pytest.mark.django_db
def test_a_run_that_loses_an_outer_lock_too_is_sent_again_once_it_may_write(cleanup):
    def store(**signal):  # as a queue in the database does
        Account.objects.create()

    enqueue_once(loses_both.using(backend="dummy"))
    result = queued("dummy").pop()
    signals.task_enqueued.connect(store)
    cleanup.callback(signals.task_enqueued.disconnect, store)
    signals.task_started.send(None, task_result=result)
    with pytest.raises(LockLost):
        result.task.call(*result.args, **result.kwargs)
    report_failure(result, "django_redislock.exceptions.LockLost")
    assert Account.objects.count() == 1
    assert queued("dummy")[-1].kwargs["_redislock"]["losses"] == 1


def test_a_backend_that_cannot_defer_gets_a_busy_run_back_and_refuses_a_delay():
    enqueue_once(reindex.using(backend="simple"), 7)
    with held_elsewhere("reindex:7"):
        postpone_next("simple")
    assert run_next("simple") == "reindex:7"
    with pytest.raises(InvalidLock, match="supports_defer"):
        enqueue_once(gathers.using(backend="simple"), "a")


def test_under_a_worker_that_sends_no_signal_a_busy_run_fails_and_leaves_no_mark():
    enqueue_once(reindex.using(backend="dummy"), 7)
    with held_elsewhere("reindex:7"), pytest.raises(LockBusy):
        run_next("dummy", announce=False)
    assert list_locks() == []


@either_task
def test_the_immediate_backend_runs_it_in_the_caller(task, cleanup):
    results = []

    def receiver(task_result, **signal):
        results.append(task_result)

    signals.task_finished.connect(receiver)
    cleanup.callback(signals.task_finished.disconnect, receiver)
    assert enqueue_once(task, 7).return_value == "reindex:7"
    with held_elsewhere("reindex:7"):
        enqueue_once(task, 7)
    free, busy = results
    assert (free.return_value, busy.errors[0].exception_class) == ("reindex:7", LockBusy)
    assert list_locks() == []


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("when", [lambda send: send(), transaction.on_commit], ids=["now", "hook"])
def test_the_immediate_backend_resumes_a_token_in_its_senders_transaction(when):
    results = []
    with transaction.atomic():
        token = distributed_lock("a").acquire().hand_over(within=20)
        when(lambda: results.append(resumes.enqueue(token)))
    assert (results[0].return_value, list_locks()) == ("a", [])
