"""`@distributed_lock` under Celery's task decorators."""

import contextlib
import os
import signal

import pytest
from celery import Celery, shared_task
from django.test import override_settings

from django_redislock import InvalidLock, LockBusy, current_lease, distributed_lock, list_locks

from ..support.servers import RedisServer, cache_settings
from ..support.waiting import wait_until
from .programs import Site

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["prefork", "threads", "gevent"])
def running_site(request, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(RedisServer())
        site = Site(cleanup.enter_context(RedisServer()), tmp_path_factory.mktemp("site"), cleanup)
        site.pool, site.server = request.param, server
        site.settings.update(CELERY_RESULT_BACKEND=site.broker.url)
        with override_settings(CACHES=cache_settings(server.url), REDISLOCK={}):
            site.worker = site.start_worker(site.pool).await_log("ready.")
        yield site


@pytest.fixture
def site(running_site, use_redis):
    use_redis(running_site.server.url)
    return running_site


@pytest.fixture
def name(request):
    return request.node.originalname


def send(site, task, name, **options):
    return site.client.send_task(task, [name], **options)


def find(name):
    return next((lock for lock in list_locks() if lock.name == name), None)


def test_runs_do_not_overlap(site, name):
    results = [send(site, "queues", name) for _ in range(3)]
    wait_until(lambda: (lock := find(name)) and lock.waiters == 2)
    [holder] = find(name).holders
    assert holder.label in [f"task queues[{result.id}]" for result in results]
    wait_until(lambda: find(name).holders[0].held_for > holder.ttl)  # so it is being renewed
    assert len(site.events(f"began {name}")) == 1
    for _ in results:
        site.let_go(name)
    assert [site.outcome(result) for result in results] == [None] * 3
    began, ended = site.events(f"began {name}"), site.events(f"ended {name}")
    assert all(end["at"] < start["at"] for end, start in zip(ended, began[1:], strict=False))


def test_a_skipped_run_logs_the_lock_and_its_holder(site, name):
    first = send(site, "skips", name)
    site.await_events(f"began {name}")
    assert site.outcome(send(site, "skips", name)) is None
    site.worker.await_log(f"Lock {name!r} is held by task skips[{first.id}] on ")
    site.let_go(name)
    assert site.outcome(first) == "worked"


def test_autoretry_comes_back_until_the_lock_is_free(site, name):
    with distributed_lock(name):
        result = send(site, "comes_back", name)
        site.worker.await_log(f"comes_back[{result.id}] retry")
        assert site.events(f"began {name}") == []
    site.let_go(name)
    assert site.outcome(result) is None
    assert len(site.events(f"ended {name}")) == 1


def test_a_retry_does_not_collide_with_its_own_lock(site, name):
    send(site, "retries", name)
    wait_until(lambda: (lock := find(name)) and lock.waiters)
    site.let_go(name)
    [retry], [first] = site.await_events(f"retried {name}"), site.events(f"ended {name}")
    assert retry["at"] > first["at"]


def test_a_queued_task_holds_nothing_even_when_revoked(site, name):
    revoked = send(site, "skips", name, countdown=3600)
    site.worker.await_log(f"skips[{revoked.id}] received")
    assert find(name) is None
    site.client.control.revoke(revoked.id)
    site.let_go(name)
    assert site.outcome(send(site, "skips", name)) == "worked"


@pytest.mark.parametrize("running_site", ["prefork"], indirect=True)
def test_a_soft_time_limit_unwinds_the_work_and_then_frees_the_lock(site, name):
    assert site.outcome(send(site, "overruns", name, soft_time_limit=1)) == "SoftTimeLimitExceeded"
    assert [event["lost"] for event in site.events(f"unwound {name}")] == [False]
    assert find(name) is None


@pytest.mark.parametrize("running_site", ["prefork"], indirect=True)
def test_a_soft_time_limit_takes_a_waiting_task_out_of_the_queue(site, name):
    with distributed_lock(name):
        assert (
            site.outcome(send(site, "queues", name, soft_time_limit=1)) == "SoftTimeLimitExceeded"
        )
        assert find(name).waiters == 0
    assert find(name) is None


@pytest.mark.parametrize("running_site", ["prefork", "gevent"], indirect=True)
def test_the_next_run_goes_ahead_after_a_hard_time_limit(site, name):
    first = send(site, "overruns", name, time_limit=1)
    site.await_events(f"began {name}")
    second = send(site, "queues", name)
    site.await_events(f"began {name}", 2)
    site.let_go(name)
    assert site.outcome(second) is None
    assert site.outcome(first) == "TimeLimitExceeded"


@pytest.mark.parametrize("running_site", ["prefork"], indirect=True)
def test_the_next_run_goes_ahead_when_a_killed_worker_s_lease_ends(site, name):
    send(site, "queues", name)
    [first] = site.await_events(f"began {name}")
    second = send(site, "queues", name)
    os.kill(first["pid"], signal.SIGKILL)
    wait_until(lambda: not (lock := find(name)) or lock.holders[0].expires_in <= 2)
    assert site.await_events(f"began {name}", 2)[1]["fence"] > first["fence"]
    site.let_go(name)
    assert site.outcome(second) is None


@pytest.fixture
def app(redislock):
    app = Celery("shop", broker="memory://", fixups=[])
    app.conf.task_always_eager = True
    with app:
        yield app


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("bind", [False, True])
def test_the_name_and_the_argument_check_are_unchanged(app, redislock, shared, bind):
    def unbound(number, copies=1):
        return current_lease().name

    def bound(self, number, copies=1):
        return current_lease().name

    function = bound if bind else unbound
    function.__name__ += f"_{shared}"  # Celery hands each task on to every later app
    decorator = shared_task if shared else app.task
    task = decorator(bind=bind)(distributed_lock("invoice:{number}:{copies}")(function))
    assert task.name == f"{__name__}.{function.__name__}"
    assert task.delay(7).get() == task.delay(number=7).get() == task(7, 1) == "invoice:7:1"
    app.conf.task_always_eager = False
    with pytest.raises(TypeError, match="number"):
        task.delay()
    with pytest.raises(TypeError, match="colour"):
        task.delay(7, colour="red")
    with redislock.held_elsewhere("invoice:7:1"):
        assert task.delay(7).id


def test_eager_tasks_skip_raise_and_retry(app, redislock):
    @app.task
    @distributed_lock("report", on_busy="skip")
    def skips():
        return "worked"

    @app.task(autoretry_for=(LockBusy,), max_retries=2)
    @distributed_lock("report", wait=0)
    def gives_up():
        return "worked"

    @app.task(bind=True)
    @distributed_lock("report", on_busy="skip")
    def retries(self):
        if not self.request.retries:
            raise self.retry()
        return "worked"

    assert [task.delay().get() for task in (skips, gives_up, retries)] == ["worked"] * 3
    with redislock.held_elsewhere("report"):
        assert skips.delay().get() is None
        assert isinstance(gives_up.delay().result, LockBusy)
    assert list_locks() == []


def test_a_long_task_name_leaves_room_for_the_id(app):
    @app.task(name="x" * 300)
    @distributed_lock("report")
    def task():
        return find("report").holders[0].label

    result = task.delay()
    assert result.get().endswith(f"x[{result.id}]")


@pytest.mark.parametrize("shared", [False, True])
def test_above_the_task_decorator_it_is_refused(app, shared):
    def misplaced():
        pass

    task = (shared_task if shared else app.task)(name=f"misplaced_{shared}")(misplaced)
    with pytest.raises(InvalidLock, match="below Celery's task decorator"):
        distributed_lock("report")(task)
