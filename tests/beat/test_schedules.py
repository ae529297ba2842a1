"""Every kind of schedule, sent once for each tick by several beats."""

import itertools
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from celery import beat, schedules
from celery.schedules import crontab, solar
from django.core.cache import cache
from django_celery_beat.clockedschedule import clocked
from django_celery_beat.models import PeriodicTask
from django_celery_beat.tzcrontab import TzAwareCrontab

from django_redislock.beat import OncePerTickMixin

from .simulation import DAY, HOUR, MINUTE, STOCK

BERLIN = ZoneInfo("Europe/Berlin")
CLOCKS_GO_FORWARD = datetime(2031, 3, 30, 1, tzinfo=timezone.utc)
CLOCKS_GO_BACK = datetime(2031, 10, 26, 1, tzinfo=timezone.utc)

file_only = pytest.mark.parametrize("kind", ["file"])


def in_berlin(world, **fields):
    """A row of django-celery-beat has a zone of its own."""
    return TzAwareCrontab(**fields, tz=BERLIN) if world.kind == "database" else crontab(**fields)


def ticks_of(world, beats, schedule, span, step, **options):
    """Each call starts afresh, at the same time."""
    world.time, world.messages = 0, []
    world.start_beats(beats, {"job": schedule}, **options)
    world.run(span, step)
    world.stop_beats()
    PeriodicTask.objects.all().delete()
    cache.clear()
    return world.sent()


@file_only
def test_two_stock_beats_send_every_tick_twice(world):
    world.start_beats(2, {"job": 10}, scheduler=STOCK["file"])
    world.run(20)
    assert world.sent() == [10, 10, 20, 20]


def test_beats_started_at_different_times_send_each_tick_once(world):
    entries = {"job": 20, "cron": crontab()}
    for _ in range(3):
        world.start_beats(1, entries)
        world.run(15, step=5)
    world.run(75, step=5)
    assert world.sent() == [20, 40, 60, 80, 100, 120]
    assert world.sent("cron") == [30, 90]
    assert len(set(world.senders())) == 3


@pytest.mark.parametrize(
    ("schedule", "span", "step"),
    [
        (7, 30, 1),
        (crontab(minute="*/2"), 8 * MINUTE, 15),
        (crontab(minute=0, hour=4), 2 * DAY, HOUR),
        (crontab(minute=0, hour="4,5", day_of_week="tue"), 9 * DAY, 6 * HOUR),
        (solar("sunrise", 52.5, 13.4), 2 * DAY, HOUR),
    ],
    ids=["interval", "minutes", "daily", "weekly", "solar"],
)
@pytest.mark.slow
def test_one_beat_or_three_send_what_one_stock_beat_does(world, schedule, span, step):
    stock = ticks_of(world, 1, schedule, span, step, scheduler=STOCK[world.kind])
    assert len(stock) >= 2
    assert ticks_of(world, 1, schedule, span, step) == stock
    assert ticks_of(world, 3, schedule, span, step) == stock


@file_only
def test_a_relative_interval_is_rounded_to_the_clock(world):
    world.start_beats(2, {"job": schedules.schedule(timedelta(minutes=1), relative=True)})
    world.run(160, step=10)
    assert world.sent() == [30, 90, 150]


@file_only
def test_a_schedule_that_ignores_the_last_run_is_sent_once(world):
    world.start_beats(3, {"job": clocked(world.at(3))})
    world.run(10)
    assert world.sent() == [3]


@pytest.mark.parametrize("change", [CLOCKS_GO_FORWARD, CLOCKS_GO_BACK], ids=["forward", "back"])
@pytest.mark.slow
def test_daily_jobs_run_once_a_day_across_daylight_saving(world, change):
    world.origin = change - timedelta(hours=26)
    entries = {
        "job": in_berlin(world, minute=0, hour=6),
        "odd": in_berlin(world, minute=30, hour=2),
    }
    world.start_beats(2, entries, timezone="Europe/Berlin")
    world.run(58 * HOUR, step=30 * MINUTE)
    times = [world.at(time).astimezone(BERLIN) for time in world.sent()]
    days = [change.day - 1, change.day, change.day + 1]
    assert [(time.day, time.hour, time.minute) for time in times] == [(day, 6, 0) for day in days]
    # 02:30 is missing from one of these days, or comes twice in it.
    assert [world.at(time).astimezone(BERLIN).day for time in world.sent("odd")] == days


@pytest.mark.parametrize("change", [CLOCKS_GO_FORWARD, CLOCKS_GO_BACK], ids=["forward", "back"])
@pytest.mark.slow
def test_frequent_jobs_cross_daylight_saving_as_with_one_stock_beat(world, change):
    world.origin = change - timedelta(minutes=30)
    for schedule in (10 * MINUTE, in_berlin(world, minute="*/15")):
        run = (schedule, 2 * HOUR, 5 * MINUTE)
        stock = ticks_of(world, 1, *run, timezone="Europe/Berlin", scheduler=STOCK[world.kind])
        assert len(stock) >= 4
        assert ticks_of(world, 2, *run, timezone="Europe/Berlin") == stock


def test_a_start_in_the_hour_that_repeats_causes_no_burst(world):
    world.origin = CLOCKS_GO_BACK + timedelta(minutes=5)
    entries = {"job": 10 * MINUTE, "cron": in_berlin(world, minute="*/15")}
    world.start_beats(2, entries, timezone="Europe/Berlin")
    world.run(70 * MINUTE, step=5 * MINUTE)
    for task, period in (("job", 10 * MINUTE), ("cron", 15 * MINUTE)):
        times = world.sent(task)
        assert times[-1] > 70 * MINUTE - period
        assert min(b - a for a, b in itertools.pairwise(times)) >= period, times


@pytest.mark.slow
@pytest.mark.parametrize("skew", [3, -3])
def test_a_clock_that_is_off_neither_repeats_nor_misses_a_tick(world, skew):
    entries = {"job": 4, "cron": crontab()}
    [first] = world.start_beats(1, entries)
    world.run(8)
    world.start_beats(1, entries, skew=skew)
    world.run(28)
    first.stop()
    world.run(60)
    assert world.sent() == list(range(4, 97, 4))
    assert world.sent("cron") == [min(30, 30 - skew), 90 - skew]


def test_a_slow_clock_causes_no_burst_just_after_an_entry_was_added(world):
    exact, slow = world.start({"job": 1}), world.start({"job": 1}, skew=-3)
    world.settle()
    for time, order in enumerate([(exact, slow), (slow, exact), (slow, exact)], start=1):
        world.time = time
        for one in order:
            one.tick()
    assert world.sent()[-3:] == [1, 2, 3]
    assert world.senders()[-3:] == [exact, slow, slow]


def test_a_long_stop_is_followed_by_one_run(world):
    world.start_beats(3, {"job": 10})
    world.run(HOUR, step=HOUR)
    world.run(10)
    assert world.sent() == [HOUR, HOUR + 10]


@file_only
def test_the_starting_deadline_still_drops_a_late_tick(world):
    run = (crontab(minute=0), 10 * MINUTE, 10 * MINUTE)
    assert ticks_of(world, 2, *run, beat_cron_starting_deadline=60) == []
    assert ticks_of(world, 2, *run, beat_cron_starting_deadline=HOUR) == [10 * MINUTE]


@file_only
def test_beat_sleeps_until_the_next_tick_whoever_sent_the_last(world):
    first, second = world.start_beats(2, {"job": 3, "slow": HOUR})
    world.time = 3
    assert first.tick() == pytest.approx(3)
    world.time = 4
    assert second.tick() == pytest.approx(2, abs=1.01)
    assert world.senders() == [first]


class InMemory(OncePerTickMixin, beat.Scheduler):
    pass


@file_only
def test_the_mixin_works_on_another_scheduler(world):
    world.start_beats(3, {"job": 2}, scheduler=InMemory)
    world.run(6)
    assert world.sent() == [2, 4, 6]
