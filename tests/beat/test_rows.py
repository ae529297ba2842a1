"""Rows of django-celery-beat that change while the beats run."""

import pytest
from celery.schedules import crontab
from django.core.cache import cache
from django.db import OperationalError
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

from django_redislock.beat import ledger
from django_redislock.beat.ticks import list_ticks

from ..support.waiting import wait_until
from .simulation import DAY, HOUR, STOCK

pytestmark = pytest.mark.parametrize("kind", ["database"])


def every(seconds):
    return IntervalSchedule.objects.get_or_create(every=seconds, period="seconds")[0]


def add(name="job", **fields):
    return PeriodicTask.objects.create(name=name, task=name, **fields)


def add_one_off(world, at):
    return add(clocked=ClockedSchedule.objects.create(clocked_time=world.at(at)), one_off=True)


def edit(**fields):
    row = PeriodicTask.objects.get(task="job")
    for name, value in fields.items():
        setattr(row, name, value)
    row.save()


def stored():
    return PeriodicTask.objects.values_list("enabled", "total_run_count", "last_run_at").get()


@pytest.mark.parametrize("beats", ["one stock", "three of ours"])
def test_a_row_is_added_edited_disabled_renamed_and_deleted(world, beats):
    if beats == "one stock":
        add("idle", interval=every(DAY))  # it misses the first change to an empty table
        world.start_beats(1, scheduler=STOCK["database"])
    else:
        world.start_beats(3)
    for change in (
        lambda: add(interval=every(10)),
        lambda: edit(interval=every(15)),
        lambda: edit(name="renamed"),
        lambda: edit(enabled=False),
        lambda: edit(enabled=True),
        lambda: PeriodicTask.objects.get(task="job").delete(),
    ):
        world.time += 1
        change()
        world.run(24, step=2)
    assert world.sent() == [11, 21, 36, 53, 69, 117]


def test_the_row_counts_the_runs_of_all_beats(world):
    add(interval=every(10), expires=world.at(45))
    world.start_beats(3)
    world.run(40, step=5)
    assert stored() == (True, 4, world.at(40))
    world.run(20, step=5)
    assert stored() == (False, 4, None)
    assert world.sent() == [10, 20, 30, 40]


def test_a_row_waits_for_its_start_time(world):
    add(interval=every(10), start_time=world.at(25))
    world.start_beats(3)
    world.run(45, step=5)
    assert world.sent() == [25, 35, 45]


@pytest.mark.parametrize("name", ["job", "renamed"])
def test_saving_an_outdated_copy_of_the_row_repeats_nothing(world, name):
    add(interval=every(10))
    first, second = world.start_beats(2)
    world.run(10, step=10)
    outdated = PeriodicTask.objects.get()
    world.time = 20
    first.tick()
    outdated.name = name
    outdated.save()
    second.tick()
    world.run(10, step=5)
    assert world.sent() == [10, 20, 30]


def test_a_row_renamed_during_a_claim_is_sent_once(world):
    add(interval=every(30))
    first, second = world.start_beats(2)
    world.run(30, step=30)
    first.before_next_claim(lambda: edit(name="renamed"), second.tick)
    world.run(60, step=30)
    assert world.sent() == [30, 60, 90]


def test_a_change_stamped_by_a_slower_clock_is_noticed(world):
    add(interval=every(10))
    world.start_beats(2)
    world.time = -3
    edit(enabled=False)
    world.time = 0
    world.settle()
    edit(enabled=True, interval=every(2))
    world.run(2)
    world.time = -1
    edit(interval=every(1))
    world.time = 2
    world.run(1)
    assert world.sent() == [2, 3]


def test_an_edited_entry_that_never_ran_starts_afresh(world):
    world.start_beats(1, {"job": crontab(minute=0, hour=3)})
    world.run(2 * HOUR, step=HOUR)
    world.start_beats(1, {"job": crontab(minute=0, hour=13)})
    assert world.sent() == []


def test_a_one_off_task_runs_once_each_time_it_is_set_up(world):
    world.start_beats(3)
    add_one_off(world, at=3)
    world.run(6, between=cache.clear)
    assert stored() == (False, 0, None)
    edit(enabled=True, clocked=ClockedSchedule.objects.create(clocked_time=world.at(9)))
    world.run(6)
    edit(enabled=True)
    world.run(3)
    assert world.sent() == [3, 9, 13]
    assert list_ticks()[0].last_tick == world.at(13)


def test_a_one_off_interval_runs_once(world):
    add(interval=every(3), one_off=True)
    world.start_beats(3)
    world.run(10)
    assert world.sent() == [3]


@pytest.mark.parametrize("set_up_again", [False, True])
def test_a_beat_that_read_the_one_off_row_too_early_does_not_send(world, monkeypatch, set_up_again):
    add_one_off(world, at=3)
    first, second = world.start_beats(2)
    update, done = second.scheduler.ledger.update, []

    def late_update(wanted):
        if not done:
            done.append(first.tick())
            if set_up_again:
                edit(enabled=True, clocked=ClockedSchedule.objects.create(clocked_time=world.at(9)))
        return update(wanted)

    monkeypatch.setattr(second.scheduler.ledger, "update", late_update)
    world.time = 3
    second.tick()
    world.run(7)
    assert world.sent() == ([3, 9] if set_up_again else [3])


def test_a_one_off_task_that_was_not_published_stays_enabled(world):
    add_one_off(world, at=3)
    broken, working = world.start_beats(2)
    broken.break_broker()
    world.time = 3
    broken.tick()
    assert stored() == (True, 0, None)
    world.run(5)
    assert world.messages == [("job", 4, working)]


def test_a_one_off_task_waits_for_redis(world, server):
    add_one_off(world, at=3)
    world.start_beats(2)
    server.kill()
    world.run(5)
    server.start()
    world.settle()
    assert world.sent() == [5]


def test_while_rows_cannot_be_written_only_one_off_tasks_wait(world):
    add_one_off(world, at=2)
    add("periodic", interval=every(2))
    world.start_beats(2)

    def refuse(*args, **kwargs):
        raise OperationalError("attempt to write a readonly database")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(PeriodicTask.objects.all()), "update", refuse)
        world.run(4)
    world.run(4)
    assert world.sent("periodic") == [2, 4, 6, 8]
    assert world.sent() == [5]


def test_only_enabled_rows_keep_their_state(world, monkeypatch):
    monkeypatch.setattr(ledger, "KEEP_FOR", 1)
    monkeypatch.setattr(ledger, "EXCHANGE_EVERY", 0)
    add_one_off(world, at=3)
    # The base class leaves this one out of its schedule for most of the day.
    [beat] = world.start_beats(1, {"daily": crontab(minute=0, hour=12)})
    world.run(6 * HOUR, step=HOUR)
    assert "daily" not in beat.scheduler.schedule
    wait_until(lambda: beat.tick() and len(list_ticks()) == 1)
    assert [(tick.entry, tick.last_tick) for tick in list_ticks()] == [("daily", world.at(HOUR))]


def test_without_time_zone_support(world, settings):
    settings.USE_TZ = settings.DJANGO_CELERY_BEAT_TZ_AWARE = False
    settings.TIME_ZONE = "UTC"
    add(interval=every(10))
    world.start_beats(2)
    world.run(20, step=5)
    assert world.sent() == [10, 20]
    assert stored() == (True, 2, world.at(20).replace(tzinfo=None))
