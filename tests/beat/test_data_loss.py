"""Redis forgets, fails or loses a reply, at the worst moment."""

import pytest
from celery.schedules import crontab
from django.core.cache import cache

from django_redislock.beat import ledger, store
from django_redislock.beat.ticks import list_ticks

from ..support.deployments import FAST_SYNC, await_replicas, start_replica
from ..support.proxy import Proxy
from ..support.waiting import wait_until
from .simulation import DAY, HOUR

ENTRIES = {"job": 30, "cron": crontab()}  # both are first due at 30
KEY = "redislock-beat:lock:"

file_only = pytest.mark.parametrize("kind", ["file"])


def evict(server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    server.client.config_set("maxmemory", 1)
    wait_until(lambda: not server.client.exists(KEY))
    server.client.config_set("maxmemory", 0)


LOSSES = {
    "clear": lambda server: cache.clear(),
    "eviction": evict,
    "restart": lambda server: server.restart_empty(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("skew", [0, -3])
def test_a_claim_outlives_both_its_beat_and_the_data(world, server, loss, skew):
    first, _ = world.start(ENTRIES), world.start(ENTRIES, skew=skew)
    world.settle()
    world.time = 30
    first.tick()
    first.stop()
    LOSSES[loss](server)
    world.settle()
    world.run(66, step=3)
    assert world.sent("cron") == [30, 90 - skew]
    assert len(world.sent()) == 3


@file_only
@pytest.mark.parametrize("then", ["nothing", "a loss", "a loss and a beat with an old file"])
def test_a_beat_overtaken_between_its_look_and_its_claim_loses(world, monkeypatch, then):
    old, first, second = world.start_beats(3, {"job": 30})
    old.stop()

    def restart_old():
        monkeypatch.setattr(ledger, "GRACE", 3600)
        world.start({"job": 30}, file=old.file).tick()

    actions = {
        "nothing": [],
        "a loss": [cache.clear],
        "a loss and a beat with an old file": [cache.clear, restart_old],
    }
    second.before_next_claim(first.tick, *actions[then])
    world.time = 30
    second.tick()
    assert world.senders() == [first]


@file_only
def test_a_claim_and_a_loss_in_the_middle_of_a_look(world, monkeypatch):
    first, second = world.start_beats(2, {"job": 30})
    run, overtaken = store.Store.run, []

    def late_run(*args, **kwargs):
        if not overtaken:
            overtaken.append(True)
            first.tick()
            cache.clear()
        return run(*args, **kwargs)

    monkeypatch.setattr(store.Store, "run", late_run)
    world.time = 30
    second.tick()
    assert world.senders() == [first]


@pytest.mark.slow
def test_long_schedules_are_not_pushed_back_however_often_the_cache_is_cleared(world):
    entries = {
        "job": DAY,
        "week": 7 * DAY,
        "cron": crontab(minute=0, hour="12,13", day_of_week="wed"),
    }
    world.start_beats(2, entries)
    world.run(10 * DAY, step=6 * HOUR, between=cache.clear)
    assert world.sent() == [DAY * n for n in range(1, 11)]
    assert world.sent("week") == [7 * DAY]
    assert world.sent("cron") == [2 * DAY + 6 * HOUR, 9 * DAY + 6 * HOUR]


@pytest.mark.slow
def test_nor_by_replacing_one_beat_after_another(world):
    world.start_beats(1, {"job": DAY})
    for _ in range(8):
        world.run(6 * HOUR, step=6 * HOUR)
        cache.clear()
        world.start_beats(1, {"job": DAY})
        world.beats[0].stop()
    assert world.sent() == [DAY, 2 * DAY]


@pytest.mark.slow
def test_nor_by_restarting_all_beats_on_an_empty_redis(world):
    world.start_beats(2, {"job": DAY})
    for _ in range(8):
        world.run(6 * HOUR, step=6 * HOUR)
        files = [beat.file for beat in world.beats]
        world.stop_beats()
        cache.clear()
        for file in files:
            world.start({"job": DAY}, file=file)
        world.settle()
    assert world.sent() == [DAY, 2 * DAY]


@file_only
def test_a_beat_with_an_old_file_waits_for_the_others_after_a_loss(world, monkeypatch):
    old, running = world.start_beats(2, ENTRIES)
    old.stop()
    world.run(30, step=30)
    cache.clear()
    monkeypatch.setattr(ledger, "GRACE", 3600)
    restarted = world.start(ENTRIES, file=old.file)
    restarted.tick()
    running.tick()
    running.tick()
    running.stop()
    world.run(60, step=30)  # and no longer than until one has vouched for the records
    assert world.sent() == [30, 60, 90]
    assert world.sent("cron") == [30, 90]


@file_only
def test_a_sleeping_beat_restores_the_state(world, server, monkeypatch):
    monkeypatch.setattr(ledger, "POLL_EVERY", 0.02)
    world.start_beats(1, ENTRIES)
    world.run(30, step=30)
    before = list_ticks()
    server.restart_empty()
    wait_until(lambda: list_ticks() == before)
    assert [tick.last_tick for tick in before] == [world.at(30)] * 2


@file_only
def test_a_restart_from_an_old_snapshot_repeats_nothing(world, server):
    first, _ = world.start_beats(2, ENTRIES)
    server.client.save()
    world.time = 30
    first.tick()
    first.stop()
    server.kill()
    server.start()
    assert server.client.exists(KEY)
    world.settle()
    assert world.sent() == world.sent("cron") == [30]


def test_nothing_is_sent_while_redis_is_down(world, server, caplog):
    server.kill()
    beats = [world.start({"job": 10}) for _ in range(2)]
    world.run(30, step=10)
    assert world.sent() == []
    assert beats[0].tick() <= 1
    reports = [r.getMessage() for r in caplog.records if "Beat sends nothing" in r.getMessage()]
    assert len(reports) == 2
    assert f"127.0.0.1:{server.port} can't be reached" in reports[0]
    server.start()
    world.settle()
    world.run(10)
    assert world.sent() == [30, 40]
    assert "Beat can use Redis again" in caplog.text


@file_only
@pytest.mark.parametrize("lost", [1, 2])
def test_a_claim_whose_reply_is_lost_is_sent_once(world, server, use_redis, cleanup, lost):
    proxy = cleanup.enter_context(Proxy(server.port))
    use_redis(proxy.url)
    world.start_beats(2, {"job": 10})
    world.run(10, step=10)
    for _ in range(lost):
        proxy.lose_reply_to(store.CLAIM.sha)
    world.run(10, step=10)
    world.settle()
    world.run(10, step=10)
    assert proxy.replies_lost == lost
    assert world.sent() == [10, 20, 30]


def test_a_tick_that_was_not_published_goes_to_another_beat(world, caplog):
    broken, working = world.start_beats(2, {"job": DAY})
    broken.break_broker()
    world.time = DAY
    broken.tick()
    assert [tick.last_tick for tick in list_ticks()] == [None]
    assert "gave the tick back" in caplog.text
    cache.clear()
    world.run(10)
    assert world.messages == [("job", DAY + 1, working)]


def test_a_lone_beat_tries_again_with_growing_pauses(world, caplog):
    [beat] = world.start_beats(1, {"job": DAY})
    world.run(DAY, step=DAY)
    attempts = beat.break_broker()
    world.run(DAY, step=DAY)
    world.run(20)
    assert [time - 2 * DAY for time in attempts] == [0, 1, 3, 7, 15]
    assert caplog.text.count("gave the tick back") == 1
    beat.stop()
    cache.clear()
    world.start_beats(1, {"job": DAY}, file=beat.file)
    assert world.sent() == [DAY, 2 * DAY + 20]


@pytest.mark.slow
@file_only
def test_a_claim_needs_the_replicas(simulation, start_redis, use_redis, caplog):
    primary = start_redis(FAST_SYNC)
    replica = start_replica(start_redis, primary)
    await_replicas(primary, 1)
    use_redis(primary.url, {"REPLICAS": 1})
    simulation.start_beats(1, {"job": 10})
    replica.freeze()
    simulation.run(10, step=10)
    assert simulation.sent() == []
    assert "Only 0 of the 1 replicas" in caplog.text
    replica.thaw()
    await_replicas(primary, 1)
    simulation.settle()
    assert simulation.sent() == [10]


@file_only
@pytest.mark.parametrize("denied", ["resetchannels", "&* -publish"])
def test_without_pub_sub_a_beat_waits_for_the_others(
    simulation, start_redis, use_redis, monkeypatch, denied
):
    use_redis(start_redis(f"user default on nopass ~* +@all {denied}").url)
    first, second = simulation.start_beats(2, {"job": 10})
    simulation.time = 10
    first.tick()
    cache.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "GRACE", 3600)
        second.tick()
    first.settle()
    second.tick()
    first.stop()
    simulation.run(10)
    assert simulation.messages == [("job", 10, first), ("job", 20, second)]
