"""Real beats, a real worker and a real Redis."""

import signal
import time

import pytest
from django.core.cache import cache
from django.db import transaction
from django_celery_beat.models import PeriodicTask

from django_redislock.beat.records import Record
from django_redislock.beat.ticks import list_ticks

from ..support.waiting import wait_until
from .programs import gaps
from .rows import add_one_off_now, stored

pytestmark = pytest.mark.slow

PERIOD = 2
ENTRIES = {"interval": PERIOD, "cron": None}


def start_beat(site, file, entries=ENTRIES, **settings):
    return site.start_beats([file], entries, **settings)[0]


def test_three_beats_send_each_tick_once_and_miss_none(site, kind):
    worker = site.start_worker("solo")
    beats = {}
    for file, skew in (("exact", 0), ("fast", 3), ("slow", -3)):
        alone = {} if beats else {"GRACE": 0}  # it has no others to wait for
        beats[file] = start_beat(site, file, SKEW=skew, **alone), skew
        site.await_more("sent interval")
    if kind == "database":
        add_one_off_now("once")
    worker.await_log("ready.").signal_all(signal.SIGSTOP)

    # Each beat is killed in turn, just after a tick, and the cache is cleared all the while.
    for file, (beat, skew) in beats.items():
        await_tick_while_clearing(site)
        between_ticks(site, beat)
        beat.crash()
        cache.clear()
        beats[file] = start_beat(site, file, SKEW=skew), skew
    await_tick_while_clearing(site)
    worker.signal_all(signal.SIGCONT)
    site.await_more("sent cron")
    running = [beat for beat, _ in beats.values()]
    assert [beat.poll() for beat in running] == [None] * 3
    for beat in running:
        beat.terminate()
    assert [beat.wait(60) for beat in running] == [0] * 3

    minutes = [tick["minute"] for tick in site.events("sent cron")]
    assert minutes == list(range(minutes[0], minutes[0] + len(minutes)))
    ticks = site.events("sent interval")
    assert all(PERIOD / 2 < gap < PERIOD * 2 for gap in gaps(ticks[1:])), gaps(ticks)
    assert len({tick["pid"] for tick in ticks}) > 1
    assert len(site.events("sent once")) == (kind == "database")
    wait_until(lambda: not site.broker.client.llen("celery"))
    for name in ("interval", "cron", "once"):
        sent = len(site.events(f"sent {name}"))
        assert len(site.await_events(f"ran {name}", sent)) == sent


def await_tick_while_clearing(site):
    before = len(site.events("sent interval"))

    def cleared_and_sent():
        cache.clear()
        return len(site.events("sent interval")) > before

    wait_until(cleared_and_sent)


def between_ticks(site, beat):
    """Freeze the beat at a moment when it has no claim that it has yet to publish."""

    def frozen_with_nothing_claimed():
        beat.signal_all(signal.SIGCONT)
        time.sleep(0.05)
        beat.signal_all(signal.SIGSTOP)
        ticks = {tick.entry: tick for tick in list_ticks() if tick.last_tick}
        return ticks.keys() >= ENTRIES.keys() and all(
            len(site.events(f"sent {name}")) == runs(name) for name in ENTRIES
        )

    wait_until(frozen_with_nothing_claimed)


def runs(name):
    record = cache.client.get_client().hget("redislock-beat:lock:", f'["shop","{name}"]')
    return Record.decode(record).runs


def test_beats_that_race_under_constant_clearing_repeat_nothing(site):
    entries = {f"job {n}": PERIOD for n in range(10)}
    site.start_beats("abc", entries)

    def cleared_and_all_sent_thrice():
        cache.clear()
        return all(site.broker.client.llen(f"sent {name}") >= 3 for name in entries)

    wait_until(cleared_and_all_sent_thrice, 60)
    for name in entries:
        assert min(gaps(site.events(f"sent {name}"))) > PERIOD / 4


def test_beats_ride_out_redis_being_down_and_coming_back_empty(site, server):
    server.kill()
    beats = site.start_beats("ab", {"interval": PERIOD})
    for beat in beats:
        beat.await_log("Beat sends nothing until it can use Redis")
    assert site.events("sent interval") == []
    server.start()
    site.await_events("sent interval")
    server.restart_empty()
    ticks = site.await_more("sent interval", 2)
    assert min(gaps(ticks)) > PERIOD / 2
    assert [beat.poll() for beat in beats] == [None, None]
    senders = tuple(f"(pid {beat.pid})" for beat in beats)
    assert list_ticks()[0].sent_by.endswith(senders)


def test_a_lone_beat_that_crashes_as_redis_forgets_remembers_its_last_tick(site, kind):
    # Celery itself saves its state after the first message, and then every three minutes.
    beat = start_beat(site, "a", {"interval": 1, "slow": 2}, GRACE=0)
    site.await_events("sent slow")
    if kind == "database":  # a row is written just after its task is published
        wait_until(lambda: stored("slow")[1])
    beat.crash()
    [before] = [tick for tick in list_ticks() if tick.entry == "slow"]
    cache.clear()
    start_beat(site, "a", {"slow": 3600}, GRACE=0)
    [after] = wait_until(lambda: [tick for tick in list_ticks() if tick.entry == "slow"])
    assert after.last_tick == before.last_tick


@pytest.mark.versions
@pytest.mark.parametrize("kind", ["file"])
def test_a_shutdown_between_claim_and_publish_loses_no_tick(site):
    site.broker.client.set("slow broker", "")
    beat = start_beat(site, "a", {"interval": PERIOD}, GRACE=0)
    site.await_events("publishing")
    beat.terminate()
    site.let_go("publish")
    assert beat.wait(60) == 0
    assert site.broker.client.llen("celery") == 1


@pytest.mark.versions
@pytest.mark.parametrize("kind", ["file"])
def test_a_tick_is_sent_when_the_broker_is_back(site):
    beat = start_beat(site, "a", {"interval": 1}, GRACE=0)
    site.await_events("sent interval")
    site.broker.client.config_set("maxmemory", 1)  # it now refuses every message
    beat.await_log("gave the tick back")
    site.broker.client.config_set("maxmemory", 0)
    site.await_more("sent interval")
    wait_until(lambda: runs("interval") == site.broker.client.llen("celery"))


@pytest.mark.parametrize("kind", ["database"])
def test_an_open_transaction_on_sqlite_stops_nothing(site):
    start_beat(site, "a", {"interval": 1}, GRACE=0)
    site.await_events("sent interval")
    with transaction.atomic():
        PeriodicTask.objects.get().save()
        site.await_more("sent interval", 2)
    wait_until(lambda: stored("interval")[1] == len(site.events("sent interval")))
