"""What is stored, where, and for how long."""

import os
import socket
import subprocess
import sys
from datetime import datetime, timezone

import pytest
from django.core.cache import cache

from django_redislock import LockMisconfigured, LockUnavailable, list_locks
from django_redislock.beat import ledger
from django_redislock.beat.ticks import Tick, list_ticks

from ..support.children import program_environment
from ..support.deployments import Cluster, SentinelSet
from ..support.waiting import wait_until
from .simulation import DAY

KEY = "redislock-beat:lock:"

pytestmark = pytest.mark.parametrize("kind", ["file"])


def test_the_listing_shows_the_last_tick_and_its_sender(world):
    assert list_ticks() == []
    world.start_beats(2, {"job": 10, "daily": DAY})
    world.run(25, step=5)
    assert list_ticks() == [
        Tick("shop", "daily", None, None),
        Tick("shop", "job", world.at(20), f"{socket.gethostname()} (pid {os.getpid()})"),
    ]
    assert list_locks() == []


@pytest.mark.slow
def test_the_listing_needs_no_celery(world):
    world.start_beats(1, {"job": 10})
    program = (
        "import sys; sys.modules['celery'] = None\n"
        "from django_redislock.beat.ticks import list_ticks\n"
        "print(list_ticks()[0].entry)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=program_environment())
    assert output == b"job\n"


def test_an_alias_on_the_database_is_refused_with_the_fix(world, settings):
    backend = "django_redislock.backends.database.DatabaseBackend"
    settings.REDISLOCK = {"default": {"BACKEND": backend}, "redis": {}}
    with pytest.raises(LockMisconfigured, match=r"state in Redis.*CELERY_REDISLOCK_USING"):
        world.start({"job": 10}).tick()
    world.stop_beats()
    world.start_beats(2, {"job": 10}, redislock_using="redis")
    world.run(10, step=5)
    assert world.sent() == [10]


def test_format_1_stays_readable(world, server):
    details = '"since": 1925467165000000, "sent": true, "runs": 7, "sent_by": "web-1 (pid 5)"'
    record = f'1925467165000001 0 {{{details}, "claimant": "ab", "lead": null, "added": 1}}'
    server.client.hset(KEY, mapping={"format": 1, "epoch": 5, '["shop","job"]': record})
    last_tick = datetime(2031, 1, 6, 11, 59, 25, tzinfo=timezone.utc)
    assert list_ticks() == [Tick("shop", "job", last_tick, "web-1 (pid 5)")]
    world.start_beats(1, {"job": 10})
    world.run(10)
    assert world.sent() == [5]


def test_a_later_format_is_left_alone(world, server, caplog):
    server.client.hset(KEY, "format", 2)
    world.start({"job": 1})
    world.run(2)
    assert world.sent() == []
    assert "has format 2" in caplog.text
    assert server.client.hgetall(KEY) == {b"format": b"2"}
    with pytest.raises(LockUnavailable, match="has format 2"):
        list_ticks()


def test_apps_do_not_take_each_other_s_ticks(world):
    for options in ({"name": "shop"}, {"name": "shop2"}, {"redislock_name": 'shop","x'}):
        world.start_beats(2, {"job": 10}, **options)
    world.run(10, step=5)
    assert world.sent() == [10] * 3
    assert [tick.app for tick in list_ticks()] == ["shop", 'shop","x', "shop2"]


def test_nor_do_prefixes_or_databases(world, server, settings):
    second_database = {**settings.CACHES["default"], "LOCATION": server.url[:-1] + "1"}
    settings.CACHES = {**settings.CACHES, "second": second_database}
    settings.REDISLOCK = {"default": {}, "b": {"KEY_PREFIX": "b:"}, "c": {"CACHE": "second"}}
    for alias in settings.REDISLOCK:
        world.start_beats(2, {"job": 10}, redislock_using=alias)
    world.run(10, step=5)
    assert world.sent() == [10] * 3


def test_an_unnamed_app_works_with_a_warning(world, caplog):
    world.start_beats(2, {"job": 10}, name=None)
    world.run(10, step=5)
    assert world.sent() == [10]
    assert "The Celery app has no name" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [({"redislock_using": "nope"}, "no alias 'nope'"), ({"redislock_name": 5}, "must be text")],
)
def test_a_faulty_setting_stops_beat_at_once(world, config, message):
    with pytest.raises(LockMisconfigured, match=message):
        world.start({"job": 10}, **config).tick()


def test_names_stay_text(world):
    names = ["", "format", "a\tb\nc", '"],[', "{x} %d *", "żółć 🕐"]
    world.start_beats(2, dict.fromkeys(names, 10))
    world.run(20, step=10, between=cache.clear)
    assert [world.sent(name) for name in names] == [[10, 20]] * len(names)
    assert [tick.entry for tick in list_ticks()] == sorted(names)


def test_a_deploy_adds_edits_and_removes_entries(world, monkeypatch):
    monkeypatch.setattr(ledger, "KEEP_FOR", 1)
    monkeypatch.setattr(ledger, "EXCHANGE_EVERY", 0)
    world.start_beats(1, {"other": 10}, name="stopped")[0].stop()
    [old] = world.start_beats(1, {"job": 10, "edited": 100, "removed": 10})
    world.run(10, step=5)
    [new] = world.start_beats(1, {"job": 10, "edited": 15, "added": 10})
    world.run(10, step=5)
    old.stop()
    world.run(10, step=5)
    assert world.sent() == [10, 20, 30]
    assert world.sent("edited") == [15, 30]
    assert world.sent("added") == [20, 30]
    assert world.sent("removed") == [10, 20]
    kept = ["added", "edited", "job", "other"]
    wait_until(lambda: new.tick() and [tick.entry for tick in list_ticks()] == kept)
    cache.clear()
    new.tick()
    assert [tick.entry for tick in list_ticks()] == kept[:3]


def test_an_entry_that_was_removed_starts_afresh_once(world):
    world.start_beats(3, {"job": 10})
    world.run(10, step=5)
    world.restart()
    world.run(15, step=5)
    for beat in list(world.beats):
        beat.stop()
        world.start_beats(1, {"job": 10}, file=beat.file)
        world.run(2)
    world.run(14)
    assert world.sent() == [10, 35, 45]


@pytest.mark.parametrize("change", [{"timezone": "Asia/Tokyo"}, {"enable_utc": False}])
def test_a_change_of_time_zone_starts_entries_afresh_once(world, change):
    world.start_beats(3, {"job": 10}, timezone="UTC")
    world.run(15, step=5)
    for beat in list(world.beats):  # so slowly that old beats send ticks in between
        beat.stop()
        world.start_beats(1, {"job": 10}, file=beat.file, **{"timezone": "UTC", **change})
        world.beats.sort(
            key=lambda one: one.app.conf.timezone != "UTC" or not one.app.conf.enable_utc
        )
        world.run(10, step=10)
        world.run(2, step=2)
    assert world.sent() == [10, 25, 37, 49]


def test_a_beat_with_other_entries_starts_nothing_afresh(world):
    [first] = world.start_beats(1, {"job": 10})
    world.run(5)
    world.start_beats(1, {"other": 10})
    first.stop()
    world.start_beats(1, {"job": 10})
    world.run(5)
    assert world.sent() == [10]


def survives_a_flush(world, servers):
    first, _ = world.start_beats(2, {"job": 10})
    world.run(20, step=10)
    world.time = 30
    first.tick()
    first.stop()
    for server in servers:
        server.client.flushall()
    world.settle()
    world.run(10, step=5)
    assert world.sent() == [10, 20, 30, 40]
    assert [tick.last_tick for tick in list_ticks()] == [world.at(40)]
    assert list_locks() == []


def test_on_the_fake_backend(simulation, redislock):
    survives_a_flush(simulation, [])


def test_on_shards(simulation, start_redis, use_redis):
    servers = [start_redis(), start_redis()]
    use_redis([one.url for one in servers], CLIENT_CLASS="django_redis.client.ShardClient")
    survives_a_flush(simulation, servers)


@pytest.mark.slow
def test_on_a_cluster(simulation, start_redis, use_redis):
    cluster = Cluster(start_redis)
    use_redis(cluster.urls, **cluster.options)
    survives_a_flush(simulation, cluster.primaries())


@pytest.mark.slow
def test_under_sentinel_and_through_a_failover(simulation, start_redis, use_redis):
    deployment = SentinelSet(start_redis)
    use_redis(deployment.url, **deployment.options)
    survives_a_flush(simulation, [deployment.primary()])
    simulation.start_beats(1, {"job": 10})
    deployment.primary().kill()
    simulation.time = 50
    wait_until(lambda: all(beat.tick() for beat in simulation.beats) and 50 in simulation.sent())
    simulation.settle()
    assert simulation.sent() == [10, 20, 30, 40, 50]
