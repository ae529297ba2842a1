"""What the manual's examples do, as they are printed."""

import asyncio
import io
import logging.config
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
from asgiref.sync import sync_to_async
from asgiref.testing import ApplicationCommunicator
from django.contrib.auth.models import User
from django.core.cache import cache
from django.core.management import call_command
from django.db import connection
from django.test import RequestFactory
from django.utils.module_loading import import_string

from django_redislock import LockBusy, LockLost, distributed_lock, force_release, get_lock
from django_redislock.beat import OncePerTickMixin
from django_redislock.testing import held_elsewhere, lose_lease

from ..support.broker import Queue
from ..support.children import program_environment
from ..support.manual import DOCS, examples
from ..support.waiting import wait_until


def recipe(page, section=None, block=0, **names):
    """Run it, with what it leaves to the reader as `names`."""
    module = types.ModuleType("tests.app.recipe")
    vars(module).update(distributed_lock=distributed_lock, **names)
    exec(examples(DOCS / f"{page}.md", section)[block], vars(module))
    return module


def until_queued(name, count):
    wait_until(lambda: (lock := get_lock(name)) and lock.waiters == count)


def test_a_webhook_is_handled_once(server, transactional_db, threads, cleanup):
    go_on = threading.Event()
    ship_order = mock.Mock(side_effect=lambda event_id: go_on.wait(60))
    page = recipe("choosing", "A webhook that may arrive twice", ship_order=ship_order)
    # The model must not outlive the test in its app.
    cleanup.callback(page.HandledEvent._meta.apps.clear_cache)
    cleanup.callback(page.HandledEvent._meta.app_config.models.pop, "handledevent")
    with connection.schema_editor() as editor:
        editor.create_model(page.HandledEvent)

    try:
        deliveries = [threads.submit(page.handle_event, "a") for _ in range(3)]
        until_queued("webhook:a", 2)
        go_on.set()
        for delivery in deliveries:
            delivery.result()
        page.handle_event("a")
        assert ship_order.call_count == 1

        ship_order.side_effect = [OSError, None]
        with pytest.raises(OSError):  # noqa: PT011
            page.handle_event("b")
        page.handle_event("b")
        assert [call.args[0] for call in ship_order.call_args_list] == ["a", "b", "b"]
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(page.HandledEvent)


def test_one_caller_fills_the_cache_and_a_hit_takes_no_lock(server, threads):
    go_on = threading.Event()
    build_report = mock.Mock(side_effect=lambda: go_on.wait(60) and "report")
    page = recipe("choosing", "A cache fill that one caller computes", build_report=build_report)

    callers = [threads.submit(page.get_report) for _ in range(5)]
    until_queued("fill:report", 4)
    go_on.set()
    assert [caller.result() for caller in callers] == ["report"] * 5
    with distributed_lock("fill:report"):
        assert threads.submit(page.get_report).result(30) == cache.get("report")
    assert build_report.call_count == 1


def test_the_cache_fill_goes_on_without_redis(server, use_redis):
    use_redis(server.url, IGNORE_EXCEPTIONS=True)
    page = recipe("choosing", "A cache fill that one caller computes", build_report=lambda: "new")
    server.kill()
    assert page.get_report() == "new"


def test_readers_and_semaphores_share_and_a_list_needs_every_name(redislock, settings):
    settings.REDISLOCK = {"default": {**settings.REDISLOCK["default"], "WAIT": 0}}
    page = recipe("choosing", "Readers, semaphores and several names")
    with held_elsewhere("price-list", shared=True), held_elsewhere("pdf-renderer", limit=4):
        page.quote()
        page.render("a")
    with held_elsewhere("account:3"):
        page.transfer(1, 2, 50)
        with pytest.raises(LockBusy):
            page.transfer(1, 3, 50)


def test_the_views_answer():
    page = recipe("views")
    export = recipe("views", "Turning a second request away", HttpResponse=page.HttpResponse).export
    refund = recipe("views", "Class-based views and Django REST framework").Refund.as_view()
    request = RequestFactory().get("/")
    request.user = User(pk=1)

    assert page.update_cart(request).content == b"Saved"
    assert refund(RequestFactory().post("/"), pk=7).data == {"refunded": 7}
    with held_elsewhere("export:7"):
        assert [export(request, pk).status_code for pk in (7, 8)] == [202, 200]


def test_a_consumer_is_alone_and_guarded_and_stops_when_it_loses_its_lock(server, transactional_db):
    @sync_to_async
    def save_draft(text):
        if text == "too late":
            lose_lease()
        User.objects.create(username=text)

    application = recipe("views", "Channels", save_draft=save_draft).Editor.as_asgi()

    async def connect():
        scope = {"type": "websocket", "url_route": {"kwargs": {"pk": 7}}}
        client = ApplicationCommunicator(application, scope)
        await client.send_input({"type": "websocket.connect"})
        return client, (await client.receive_output(30))["type"]

    async def leave(client):
        await client.send_input({"type": "websocket.disconnect", "code": 1000})
        await client.wait(30)

    async def story():
        (first, accepted), (second, refused) = await connect(), await connect()
        assert (accepted, refused) == ("websocket.accept", "websocket.close")
        await first.send_input({"type": "websocket.receive", "text": "in time"})
        await leave(second)
        await leave(first)

        writer, _ = await connect()
        await writer.send_input({"type": "websocket.receive", "text": "too late"})
        with pytest.raises(LockLost):
            await writer.wait(30)

        idle, _ = await connect()
        await asyncio.to_thread(force_release, "document:7")
        with pytest.raises(LockLost):
            await idle.wait(30)

    asyncio.run(story())
    assert [user.username for user in User.objects.all()] == ["in time"]


def test_a_cron_job_runs_once_though_the_cache_is_cleared(server, transactional_db):
    out = io.StringIO()
    call_command(recipe("commands").Command(), stdout=out)
    cache.clear()
    call_command(recipe("commands").Command(), stdout=out)
    assert out.getvalue() == "Report sent\n"


def manage(*words, cwd, **settings):
    """Start it in a new process."""
    return subprocess.Popen(
        [sys.executable, "-m", "django", *words],
        cwd=cwd,
        env=program_environment(**settings),
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


def test_a_program_runs_once(server, tmp_path):
    [typed] = examples(DOCS / "commands.md", language="console")
    (tmp_path / "backup.sh").write_text("#!/bin/sh\necho saved\n")
    (tmp_path / "backup.sh").chmod(0o700)
    outputs = [output_of(manage(*shlex.split(typed)[2:], cwd=tmp_path)) for _ in range(2)]
    assert outputs == ["saved\n", ""]


@pytest.mark.parametrize("page", ["deploying", "monitoring"])
def test_a_healthy_site_passes_the_pages_check(server, page):
    [typed] = examples(DOCS / f"{page}.md", language="console")
    out = io.StringIO()
    with distributed_lock("healthy"):
        call_command(*shlex.split(typed)[2:], stdout=out)
    assert ("healthy" if page == "monitoring" else " lock ") in out.getvalue()


@pytest.fixture
def queue(server, monkeypatch):
    queue = Queue()

    def shared_task(function=None, **options):
        return queue.task()(function) if function else queue.task(**options)

    monkeypatch.setattr("celery.shared_task", shared_task)
    return queue


def test_a_third_export_comes_back_later(queue):
    export = recipe("tasks", "Run every message").export
    with held_elsewhere("export:acme", limit=2), held_elsewhere("export:acme", limit=2):
        export.delay("acme")
        queue.run_next()
        assert [message["retries"] for message in queue] == [0]
    assert (queue.run_next(), len(queue)) == (None, 0)


def test_many_edits_queue_one_reindex(queue):
    page = recipe("tasks", "Queue once")
    for pk in (7, 7, 8, 7):
        page.product_changed(User(pk=pk))
    assert [list(message["args"]) for message in queue] == [[7], [8]]
    assert get_lock(f"reindex:7#queued:{page.reindex.name}")


def test_an_import_stays_locked_until_its_task_has_run(queue):
    page = recipe("tasks", "Hand a lock to a task")
    page.start_import(7)
    with pytest.raises(LockBusy):
        page.start_import(7)
    assert (queue.run_next(), get_lock("import:7")) == (None, None)


def test_both_schedulers_can_be_imported():
    [example] = examples(DOCS / "beat.md")
    for path in re.findall(r'"(.*)"', example):
        assert issubclass(import_string(path), OncePerTickMixin)


def test_replicas_migrate_one_after_the_other_and_tests_need_no_redis(server, tmp_path, cleanup):
    [example] = examples(DOCS / "deploying.md", "Migrating from several replicas")
    path = tmp_path / example.splitlines()[0].removeprefix("# ")
    path.parent.mkdir(parents=True)
    path.write_text(example)
    (tmp_path / "test_shop.py").write_text(A_TEST_WITH_A_DATABASE)
    project = {
        "cwd": tmp_path,
        "INSTALLED_APPS": ["django.contrib.contenttypes", "django_redislock", "shop"],
        "DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}},
        "ROOT_URLCONF": None,
    }

    with distributed_lock("migrate:default"):
        replicas = [manage(path.stem, **project) for _ in range(2)]
        for replica in replicas:
            cleanup.callback(replica.kill)
        until_queued("migrate:default", 2)
    assert sorted("No migrations to apply" in output_of(one) for one in replicas) == [False, True]

    server.kill()
    assert "Found 1 test" in output_of(manage("test", **project))


A_TEST_WITH_A_DATABASE = """
from django.contrib.contenttypes.models import ContentType
from django.test import TestCase


class Tests(TestCase):
    def test_migrated(self):
        self.assertTrue(ContentType.objects.exists())
"""


def log_a_busy_lock(parent):
    sys.stderr = io.StringIO()
    logging.config.dictConfig(recipe("deploying", "Logging").LOGGING)
    with distributed_lock("report"):
        distributed_lock("report").try_acquire()
    return sys.stderr.getvalue()


def test_the_logging_example_shows_a_busy_lock(spawn):
    [line] = spawn(log_a_busy_lock).recv().splitlines()
    assert "report" in line


def test_the_second_deploy_excludes_the_old_lock_and_the_new(server, settings):
    page = recipe("deploying", "Moving from another lock")
    settings.REDISLOCK = {alias: {**given, "WAIT": 0} for alias, given in page.REDISLOCK.items()}
    for other in (cache.lock("report", timeout=60), held_elsewhere("report")):
        with other, pytest.raises(LockBusy):
            page.build_report()
    page.build_report()


def work(parent):
    recipe(
        "deploying",
        "A worker with a standby",
        handle_next_message=lambda: parent.send("working") or parent.recv(),
    ).Command().handle()


@pytest.mark.slow
def test_a_standby_takes_over_and_a_deposed_worker_stands_by(server, use_redis, spawn):
    use_redis(server.url, {"TTL": 3})
    first = spawn(work)
    assert first.recv() == "working"
    second = spawn(work)
    until_queued("consumer", 1)
    assert not second.has_sent()

    force_release("consumer")
    assert second.recv() == "working"

    def stands_by():
        if first.has_sent():  # it goes on until the news reaches it
            first.recv()
            first.send()
        return get_lock("consumer").waiters

    first.send()
    wait_until(stands_by)
    second.kill()
    assert first.recv() == "working"


def test_after_sigterm_a_standby_takes_over_at_once(server, use_redis, spawn):
    use_redis(server.url, {"TTL": 3600})  # so that waiting for the lease would fail the test
    first = spawn(work)
    assert first.recv() == "working"
    standbys = []
    for count in (1, 2):
        standbys.append(spawn(work))
        until_queued("consumer", count)

    for child in (standbys[0], first):
        os.kill(child.pid, signal.SIGTERM)
        child.process.join(30)
        assert child.process.exitcode == 0
    assert standbys[1].recv() == "working"


def test_tenants_have_their_own_locks_and_share_the_global_ones(server, settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop.tenants", recipe("choosing", "Tenants"))
    settings.REDISLOCK = recipe("choosing", "Tenants", 1).REDISLOCK

    monkeypatch.setattr(connection, "schema_name", "acme", raising=False)
    with distributed_lock("report") as lease, distributed_lock("report", using="global"):
        assert lease.name == "acme:report"
        assert distributed_lock("report").try_acquire() is None
        connection.schema_name = "globex"
        with distributed_lock("report", wait=0).acquire() as other:
            assert other.name == "globex:report"
        assert distributed_lock("report", using="global").try_acquire() is None


BOTH_HOLD_IT = """
import os, pathlib

from django_redislock import distributed_lock
from tests.support.waiting import wait_until


def test_hold():
    with distributed_lock("a", wait=0):
        pathlib.Path(f"{os.getpid()}.holds").touch()
        wait_until(lambda: len([*pathlib.Path().glob("*.holds")]) == 2)
"""


@pytest.mark.slow
def test_xdist_workers_hold_the_same_name_at_once(server, tmp_path):
    [settings] = examples(DOCS / "testing.md", "Parallel tests on a real Redis")
    (tmp_path / "parallel.py").write_text(f"CACHES = {server.caches!r}\n{settings}")
    (tmp_path / "test_hold.py").write_text(BOTH_HOLD_IT)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n", "2", "--dist", "each"],
        cwd=tmp_path,
        env={**program_environment(), "DJANGO_SETTINGS_MODULE": "parallel"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
