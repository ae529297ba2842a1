"""Each recipe of docs/recipes.md, as it is printed."""

import subprocess
import sys
import threading
import types
from unittest import mock

import pytest
from django.core import checks
from django.core.cache import cache
from django.db import connection

from django_redislock import distributed_lock, force_release, get_lock

from ..support.children import program_environment
from ..support.manual import DOCS, examples
from ..support.waiting import wait_until

PAGE = DOCS / "recipes.md"


def recipe(section, block=0, **names):
    """Run it, with what it leaves to the reader as `names`."""
    module = types.ModuleType("tests.app.recipe")
    vars(module).update(names)
    exec(examples(PAGE, section)[block], vars(module))
    return module


def until_queued(name, count):
    wait_until(lambda: (lock := get_lock(name)) and lock.waiters == count)


def test_a_webhook_is_handled_once(server, transactional_db, threads, cleanup):
    go_on = threading.Event()
    ship_order = mock.Mock(side_effect=lambda event_id: go_on.wait(60))
    page = recipe("A webhook that may arrive twice", ship_order=ship_order)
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
    page = recipe("A cache fill that one caller computes", build_report=build_report)

    callers = [threads.submit(page.get_report) for _ in range(5)]
    until_queued("fill:report", 4)
    go_on.set()
    assert [caller.result() for caller in callers] == ["report"] * 5
    with distributed_lock("fill:report"):
        assert threads.submit(page.get_report).result(30) == cache.get("report")
    assert build_report.call_count == 1


def work(parent):
    recipe(
        "A worker with a standby",
        handle_next_message=lambda: parent.send("working") or parent.recv(),
    ).run_worker()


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


def test_tenants_have_their_own_locks_and_share_the_global_ones(server, settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "shop.tenants", recipe("Tenants"))
    settings.REDISLOCK = recipe("Tenants", 1).REDISLOCK

    monkeypatch.setattr(connection, "schema_name", "acme", raising=False)
    with distributed_lock("report") as lease, distributed_lock("report", using="global"):
        assert lease.name == "acme:report"
        assert distributed_lock("report").try_acquire() is None
        connection.schema_name = "globex"
        with distributed_lock("report", wait=0).acquire() as other:
            assert other.name == "globex:report"
        assert distributed_lock("report", using="global").try_acquire() is None


def test_development_needs_no_redis_and_is_refused_for_production(settings):
    assert not hasattr(recipe("Development without Redis", DEBUG=False), "REDISLOCK")
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    settings.REDISLOCK = recipe("Development without Redis", DEBUG=True).REDISLOCK

    with distributed_lock("a"):
        assert distributed_lock("a").try_acquire() is None
    assert checks.run_checks(tags=["redislock"]) == []
    found = checks.run_checks(tags=["redislock"], include_deployment_checks=True)
    assert [problem.id for problem in found] == ["django_redislock.E003"]


BOTH_HOLD_IT = """
import os, pathlib

from django_redislock import distributed_lock
from tests.support.waiting import wait_until


def test_hold():
    with distributed_lock("a", wait=0):
        pathlib.Path(f"{os.getpid()}.holds").touch()
        wait_until(lambda: len([*pathlib.Path().glob("*.holds")]) == 2)
"""


def test_xdist_workers_hold_the_same_name_at_once(server, tmp_path):
    [settings] = examples(PAGE, "Tests under pytest-xdist")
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
