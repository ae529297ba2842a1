"""Real workers: Celery's, and the database worker of django.tasks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from celery import Celery, chord
from celery.backends.redis import RedisBackend
from django.db import transaction
from django.test import override_settings
from django.utils import timezone
from kombu.exceptions import EncodeError

from django_redislock import distributed_lock, force_release, get_lock, list_locks
from django_redislock.contract.messages import TIMEOUT
from django_redislock.leases.labels import is_retrys_mark
from django_redislock.tasks import enqueue_once
from django_redislock.tasks.celery import CeleryTask
from django_redislock.tasks.requests import RunRequest

from ..beat.programs import Site
from ..support.children import OtherRelease, program_environment
from ..support.databases import sqlite
from ..support.locks import SHORT_TTL, is_free
from ..support.postgres import create_tables, default_database
from ..support.releases import release
from ..support.servers import RedisServer, cache_settings
from ..support.waiting import wait_until
from . import celery_jobs, previous_release

pytestmark = pytest.mark.slow

DJANGO_TASKS = {
    "INSTALLED_APPS": ["django_redislock", "django_tasks_db"],
    "TASKS": {"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}},
}


class Unsubscribed(RedisBackend):
    """Celery's own would try without end to unsubscribe, once the server has stopped."""

    def on_task_call(self, *args, **kwargs):
        pass

    add_pending_result = remove_pending_result = on_task_call


def celery_site(broker, folder, cleanup):
    site = Site(broker, folder, cleanup)
    site.settings.update(CELERY_RESULT_BACKEND=broker.url, CELERY_IMPORTS=[celery_jobs.__name__])
    return site


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        server, broker = (cleanup.enter_context(RedisServer()) for _ in range(2))
        site = celery_site(broker, tmp_path_factory.mktemp("site"), cleanup)
        site.server = server
        with override_settings(CACHES=cache_settings(server.url), REDISLOCK={}):
            site.worker = site.start_worker("prefork", 2).await_log("ready.")
        server.grown_up()
        yield site


def start_afresh(site):
    site.worker.crash()
    site.broker.client.flushall()
    site.server.client.flushall()
    site.worker = site.start_worker("prefork", 2).await_log("ready.")


@pytest.fixture
def site(running_site, use_redis, cleanup, request):
    use_redis(running_site.server.url)
    for pattern in ("began *", "ended *", "go *", "ran", "failed", "resuming"):
        running_site.broker.client.delete("none", *running_site.broker.client.keys(pattern))
    url = running_site.broker.url
    cleanup.callback(Celery(broker="memory://", fixups=[]).set_current)
    app = Celery(broker=url, backend=f"{__name__}:Unsubscribed+{url}", fixups=[])
    cleanup.enter_context(app).set_current()
    failures = request.session.testsfailed
    yield running_site
    if request.session.testsfailed > failures:  # what it has left would fail the next tests too
        start_afresh(running_site)


def start_django_worker(site, database, *options):
    environment = program_environment(
        **DJANGO_TASKS,
        DATABASES={"default": database},
        CACHES=cache_settings(site.server.url),
        REDISLOCK={},
        CELERY_BROKER_URL=site.broker.url,
    )
    command = [sys.executable, "-m", "django", "db_worker", "--interval=0.1", "--no-reload"]
    return subprocess.Popen(
        [*command, "--no-startup-delay", "--skip-checks", *options], env=environment
    )


@pytest.fixture(scope="module")
def django_workers(running_site, django_db_blocker):
    """Two of them. Gives their database."""
    with contextlib.ExitStack() as cleanup:
        entry = cleanup.enter_context(sqlite())
        entry["OPTIONS"]["transaction_mode"] = "EXCLUSIVE"
        with override_settings(**DJANGO_TASKS), django_db_blocker.unblock():
            from django_tasks_db.models import DBTaskResult

            create_tables(entry, DBTaskResult)
        for _ in range(2):
            worker = start_django_worker(running_site, entry)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
        yield entry


@pytest.fixture(params=["celery", "django"])
def jobs(request, site, settings, cleanup, django_db_blocker):
    """The same tasks on each queue, with two workers, and a database for transactions."""
    cleanup.enter_context(django_db_blocker.unblock())
    if request.param == "celery":
        cleanup.enter_context(default_database(cleanup.enter_context(sqlite())))
        return celery_jobs
    from . import django_jobs

    cleanup.enter_context(default_database(request.getfixturevalue("django_workers")))
    for name, value in DJANGO_TASKS.items():
        setattr(settings, name, value)
    return django_jobs


def send(task, *args):
    return task.enqueue(*args) if hasattr(task, "enqueue") else task.delay(*args)


def await_rest(site, task):
    wait_until(lambda: is_drained(site, task) and not list_locks(), 60, pause=0.05)


def mark_of(name):
    return next((lock.holders[0] for lock in list_locks(f"{name}#queued:*")), None)


def test_a_burst_makes_one_run_and_another_in_mid_run_makes_one_more(site, jobs):
    gathers = jobs.gathers
    with distributed_lock("a"):  # or on a slow machine, the run would start in mid-burst
        first_request = time.monotonic()
        for _ in range(100):
            enqueue_once(gathers, "a")
    [first] = site.await_events("began a")
    assert first["at"] > first_request + 1
    for _ in range(100):
        enqueue_once(gathers, "a")
    # The other worker finds the lock busy, and renews the mark as it steps aside.
    wait_until(lambda: (mark := mark_of("a")) and mark.pid != os.getpid(), pause=0.05)
    enqueue_once(gathers, "a")
    assert len(site.events("began a")) == 1
    for _ in range(3):  # once more than there should be runs
        site.let_go("a")
    site.await_events("ended a", 2)
    wait_until(lambda: not list_locks() and is_drained(site, gathers), pause=0.05)
    began, ended = site.events("began a"), site.events("ended a")
    assert len(began) == 2
    assert began[1]["at"] > ended[0]["at"]


def is_drained(site, task=None):
    if hasattr(task, "enqueue"):
        from django_tasks_db.models import DBTaskResult

        return not DBTaskResult.objects.filter(status__in=["READY", "RUNNING"]).exists()
    return not site.broker.client.exists("celery", "unacked")


def test_tasks_beyond_a_limit_come_back_until_each_has_run(site, jobs):
    with distributed_lock("export:acme", limit=2):
        for _ in range(3):
            send(jobs.exports, "acme")
        site.await_events("began acme")
        # So the other worker has turned both of the others away, and is free.
        enqueue_once(jobs.records, {"id": "other"})
        site.await_events("ran")
        assert len(site.events("began acme")) == 1
    for _ in range(3):
        site.let_go("acme")
    await_rest(site, jobs.exports)
    assert len(site.await_events("ended acme", 3)) == 3


def test_a_burst_gives_one_run_after_its_last_request(site, jobs):
    with distributed_lock("a"):  # or on a slow machine, the run could start in mid-burst
        results = []
        for _ in range(6):
            time.sleep(0.2 if results else 0)
            last_request = time.monotonic()
            results.append(enqueue_once(jobs.settles, {"id": "a"}))
            if len(results) == 1:
                first_request = last_request
    [run] = site.await_events("ran")
    assert run["at"] > min(last_request + 1, first_request + 2.9)
    assert [bool(result and result.id) for result in results] == [True] + [False] * 5
    await_rest(site, jobs.settles)
    assert len(site.events("ran")) == 1


def test_requests_without_end_give_a_run_at_max_delay(site, jobs):
    while not site.events("ran"):
        enqueue_once(jobs.settles, {"id": "a"})
        time.sleep(0.2)
    assert site.events("ran")[0]["lock"] == "a"
    await_rest(site, jobs.settles)


def test_a_run_that_loses_its_lock_in_an_outage_runs_again(site, jobs):
    enqueue_once(jobs.records, {"id": "a", "stays": True})
    site.await_events("began a")
    site.server.kill()
    try:
        time.sleep(SHORT_TTL + 0.1)
        site.let_go("a")
        site.await_events("ended a")
    finally:
        site.server.start()
    site.let_go("a")
    site.await_events("ended a", 2)
    await_rest(site, jobs.records)


def test_after_a_failure_before_the_body_the_next_request_runs(site, jobs):
    site.broker.client.set("fail once", "")
    enqueue_once(jobs.records, {"id": "a"})
    site.await_events("failed")
    await_rest(site, jobs.records)
    assert enqueue_once(jobs.records, {"id": "a"})
    site.await_events("ran")


@pytest.mark.parametrize("jobs", ["django"], indirect=True)
def test_a_worker_that_dies_of_its_databases_outage_leaves_no_mark(site, jobs, django_workers):
    from django_tasks_db.models import DBTaskResult

    result = enqueue_once(jobs.is_cut_off.using(queue_name="aside"), "a")
    worker = start_django_worker(site, django_workers, "--queue-name=aside", "--batch")
    assert worker.wait(60) == 1
    assert DBTaskResult.objects.filter(id=result.id, status="RUNNING").delete()[0] == 1
    assert not mark_of("a")


def test_requests_in_a_transaction_are_read_at_their_calls(site, jobs):
    row = {}
    with transaction.atomic():
        with pytest.raises((EncodeError, TypeError)):
            enqueue_once(jobs.records, {"id": "bad", "file": object()})
        for row["id"] in (1, 2, 3):
            enqueue_once(jobs.records, row)
    runs = site.await_events("ran", 3)
    assert sorted((run["id"], run["lock"]) for run in runs) == [(1, "1"), (2, "2"), (3, "3")]


@pytest.mark.parametrize("jobs", ["django"], indirect=True)
def test_a_run_for_tomorrow_does_not_stand_in_for_today(site, jobs):
    from django_tasks_db.models import DBTaskResult

    tomorrow = jobs.records.using(run_after=timezone.now() + timedelta(days=1))
    waiting = enqueue_once(tomorrow, {"id": "a"})
    enqueue_once(jobs.records, {"id": "a"})
    site.await_events("ran")
    assert DBTaskResult.objects.filter(id=waiting.id, status="READY").delete()[0] == 1
    [mark] = list_locks(f"a#queued:{tomorrow.module_path}*@later")
    assert force_release(mark.name)


@pytest.mark.versions
@pytest.mark.parametrize("jobs", ["django"], indirect=True)
@pytest.mark.parametrize("fails", [False, True])
def test_the_result_in_the_database_follows_the_real_run(site, jobs, fails):
    from django_tasks_db.models import DBTaskResult

    states = set()

    def has_come_back():
        row = DBTaskResult.objects.get(id=result.id)
        states.add(row.status)
        return row.args_kwargs["kwargs"].get("_redislock", {}).get("returns")

    with distributed_lock("a"):
        result = enqueue_once(jobs.divides, "a", 0) if fails else jobs.divides_too.enqueue("a", 2)
        wait_until(has_come_back, pause=0.02)
    assert states <= {"READY", "RUNNING"}
    wait_until(lambda: result.refresh() or result.is_finished, pause=0.05)
    assert result.attempts == 1
    if fails:
        assert result.errors[0].exception_class is ZeroDivisionError
    else:
        assert result.return_value == 3


def test_requests_wait_for_a_retry(site):
    enqueue_once(celery_jobs.retries, "a")
    wait_until(lambda: (mark := mark_of("a")) and is_retrys_mark(mark) and mark.in_transit)
    assert not any(enqueue_once(celery_jobs.retries, "a") for _ in range(9))
    await_rest(site, celery_jobs.retries)
    assert [run["retries"] for run in site.await_events("ran", 2)] == [0, 1]


def test_an_argument_that_becomes_a_model_keeps_its_name(site):
    assert site.outcome(enqueue_once(celery_jobs.places, {"id": 7})) == ["order:7", 7]


@pytest.mark.versions
@pytest.mark.parametrize("ending", ["expired", "killed"])
def test_a_message_that_ends_in_the_workers_main_process_leaves_no_mark(site, ending):
    with distributed_lock("a"):
        if ending == "expired":
            RunRequest(CeleryTask(celery_jobs.waits, expires=-1), ["a"], {}).make()
        else:
            enqueue_once(celery_jobs.waits, "a")
            [waiter] = wait_until(lambda: get_lock("a").queue)
            os.kill(waiter.pid, signal.SIGKILL)
        wait_until(lambda: not mark_of("a"), 60, pause=0.05)
    assert site.outcome(enqueue_once(celery_jobs.waits, "a")) == "a"


def test_a_killed_task_that_is_delivered_again_is_not_skipped_for_its_own_lock(site):
    result = celery_jobs.skips.delay("a")
    [killed] = site.await_events("began a")
    os.kill(killed["pid"], signal.SIGKILL)
    site.await_events("began a", 2)
    site.let_go("a")
    assert site.outcome(result) == "a"


def test_ticks_do_not_pile_up_behind_a_slow_run(site):
    entry = {
        "task": celery_jobs.records.name,
        "args": [{"id": "a", "stays": True}],
        "schedule": 0.1,
    }
    beat = site.start(
        "beat",
        CELERY_BEAT_SCHEDULER="django_redislock.beat.PersistentScheduler",
        CELERY_BEAT_SCHEDULE={"slow": entry},
    )
    site.await_events("began a")
    wait_until(lambda: beat.log.read_text().count("Sending due task") > 12, 60, pause=0.1)
    beat.terminate()
    beat.wait(60)
    for _ in range(12):
        site.let_go("a")
    await_rest(site, celery_jobs.records)
    assert len(site.events("ended a")) == 2


@pytest.mark.parametrize("fault", ["stall", "eviction"])
def test_a_token_outlives_a_fault_of_redis(site, spawn, fault):
    sender = spawn(previous_release.hand_over)
    token = sender.recv()
    sender.kill()
    result = celery_jobs.resumes.delay(token)
    site.await_events("resuming")
    if fault == "eviction":
        site.server.client.delete("lock:")
    else:
        site.server.freeze()
        try:
            site.let_go("resume")
            time.sleep(3 * TIMEOUT)  # so that its request, and the repeat, go unanswered
        finally:
            site.server.thaw()
    for _ in range(20):
        site.let_go("resume")
    assert site.outcome(result) == "a"


def test_a_message_a_mark_and_a_token_of_release_0_2_work(site, cleanup):
    with distributed_lock("b"):
        old = OtherRelease(release("0.2"), previous_release.send, site.broker.url)
        cleanup.callback(old.kill)
        token = old.recv()
        assert enqueue_once(celery_jobs.gathers, "b") is None
    site.let_go("b")
    site.await_events("ended b")
    site.let_go("resume")
    assert site.outcome(celery_jobs.resumes.delay(token)) == "a"
    await_rest(site, celery_jobs.gathers)
    assert len(site.events("began b")) == 1


@pytest.mark.versions
def test_a_run_that_comes_back_keeps_its_place_in_a_chain_and_a_chord(site):
    with distributed_lock("a"):
        flow = chord([celery_jobs.gathers.si("a")], celery_jobs.collect.s())
        results = [flow.delay(), (celery_jobs.gathers.si("a") | celery_jobs.collect.s()).delay()]
        retries = site.worker.log.read_text().count("Retry in")
        wait_until(lambda: site.worker.log.read_text().count("Retry in") > retries + 1, pause=0.05)
    for _ in results:
        site.let_go("a")
    assert [site.outcome(result) for result in results] == [["a"], "a"]


@pytest.mark.django_db(transaction=True)
def test_a_chord_holds_a_views_lock_from_start_to_end(site, threads):
    with transaction.atomic(), distributed_lock("a") as lease:
        token = lease.hand_over(within=60)
        parts = [celery_jobs.part.si(f"part {number}") for number in range(2)]
        result = chord(parts, celery_jobs.finish.s(token, "a")).delay()

    def rival():
        with distributed_lock("a", wait=60):
            return time.monotonic()

    rival_began = threads.submit(rival)
    wait_until(lambda: get_lock("a").waiters)
    for number in range(2):
        site.await_events(f"began part {number}")
        assert get_lock("a").holders[0].in_transit
        site.let_go(f"part {number}")
    site.await_events("began a")
    assert get_lock("a").holders[0].label == f"task unique.finish[{result.id}]"
    site.let_go("a")
    assert site.outcome(result) is None
    assert rival_began.result(60) > site.events("ended a")[0]["at"]
    assert is_free()
