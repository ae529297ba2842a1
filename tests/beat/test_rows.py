"""Rows of django-celery-beat that change while the beats run."""

import pytest
from celery.schedules import crontab
from django.core.cache import cache
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from django_celery_beat.models import ClockedSchedule, PeriodicTask

from django_redislock.beat import ledger
from django_redislock.beat.ticks import list_ticks

from ..support.waiting import wait_until
from .rows import add, add_one_off, admin_action, cron, edit, every, stored
from .simulation import DAY, HOUR, STOCK

pytestmark = pytest.mark.parametrize("kind", ["database"])
# For what the database itself takes part in: its stored times, its keys and its row locks.
on_mariadb_too = pytest.mark.parametrize(
    "vendor", [None, pytest.param("mariadb", marks=pytest.mark.slow)]
)


def refuse(*args, **kwargs):
    raise OperationalError("attempt to write a readonly database")


@pytest.mark.slow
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


@on_mariadb_too
def test_the_row_counts_the_runs_of_all_beats(world):
    add(interval=every(10), expires=world.at(45))
    world.start_beats(3)
    world.run(40, step=5)
    assert stored() == (True, 4, world.at(40))
    world.run(20, step=5)
    assert stored() == (False, 4, None)
    assert world.sent() == [10, 20, 30, 40]


@pytest.mark.slow
def test_a_row_waits_for_its_start_time(world):
    add(interval=every(10), start_time=world.at(25))
    world.start_beats(3)
    world.run(45, step=5)
    assert world.sent() == [25, 35, 45]


@pytest.mark.slow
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


@on_mariadb_too
def test_a_row_renamed_during_a_claim_is_sent_once(world):
    add(interval=every(30))
    first, second = world.start_beats(2)
    world.run(30, step=30)
    first.before_next_claim(lambda: edit(name="renamed"), second.tick)
    world.run(60, step=30)
    assert world.sent() == [30, 60, 90]


@on_mariadb_too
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


@on_mariadb_too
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


@on_mariadb_too
def test_ticks_that_cannot_be_written_are_sent_and_written_later(world):
    add_one_off(world, at=2)
    add("periodic", interval=every(2))
    world.start_beats(2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(PeriodicTask.objects.all()), "update", refuse)
        world.run(4)
    world.run(4)
    assert world.sent("periodic") == [2, 4, 6, 8]
    assert world.sent() == [2]
    rows = PeriodicTask.objects.order_by("name").values_list("enabled", "total_run_count")
    assert list(rows) == [(False, 0), (True, 4)]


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


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Chicago"])
@pytest.mark.parametrize("tz_aware", [False, True])
@on_mariadb_too
def test_without_time_zone_support(world, settings, zone, tz_aware):
    settings.USE_TZ, settings.DJANGO_CELERY_BEAT_TZ_AWARE = False, tz_aware
    settings.TIME_ZONE = zone
    add(interval=every(10))
    world.start_beats(2, {"cron": crontab()}, timezone=zone)
    world.run(20, step=5)
    admin_action("disable")
    admin_action("enable")
    world.run(10, step=5)
    world.stop_beats()
    cache.clear()
    world.start_beats(1, timezone=zone)
    world.run(10, step=5)
    assert world.sent() == [10, 20, 30, 40]
    assert world.sent("cron") == [30]
    row = PeriodicTask.objects.get(name="job")
    assert (row.total_run_count, row.last_run_at) == (4, world.at(40).replace(tzinfo=None))


@pytest.fixture(params=["one stock", "three of ours"])
def start(request, world):
    """A test that uses this shows that ours do what a stock beat does."""

    def start():
        if request.param == "one stock":
            world.start_beats(1, scheduler=STOCK["database"], beat_sync_every=1)
        else:
            world.start_beats(3)

    return start


@pytest.mark.parametrize("schedule", ["interval", "crontab"])
def test_a_daily_row_that_the_admin_pauses_for_long_is_sent_once(world, start, schedule):
    add(**{schedule: every(DAY) if schedule == "interval" else cron(minute=59, hour=11)})
    start()
    world.run(DAY, step=DAY)
    world.time += 1
    admin_action("disable")
    world.run(HOUR, step=HOUR)
    world.stop_beats()
    cache.clear()  # which is more than the ten minutes can do
    start()
    world.time += 1
    admin_action("enable")
    world.run(2 * HOUR, step=HOUR)
    assert world.sent() == [DAY]
    world.time = 2 * DAY - 1
    world.run(1)
    assert world.sent() == [DAY, 2 * DAY]


def test_a_paused_row_gets_a_new_start_time(world, start):
    add(interval=every(DAY), start_time=world.at(5))
    start()
    world.run(10, step=5)
    edit(enabled=False)
    world.run(10, step=5)
    edit(enabled=True, start_time=world.at(30))
    world.run(30, step=5)
    assert world.sent() == [5, 30]


@pytest.mark.parametrize("same_key", [False, True])
@on_mariadb_too
def test_a_row_is_deleted_and_made_again(world, start, same_key):
    row = add(interval=every(DAY), start_time=world.at(5))
    start()
    world.run(10, step=5)
    PeriodicTask.objects.get().delete()
    add(pk=row.pk if same_key else None, interval=every(DAY), start_time=world.at(20))
    world.run(30, step=5)
    assert world.sent() == [5, 20]


@pytest.mark.parametrize(("moved_to", "ticks"), [(15, [25, 35]), (None, [20, 30, 40])])
@pytest.mark.parametrize("future", [30, 7000 * 365 * DAY])
def test_a_future_last_run_is_moved_or_cleared(world, start, future, moved_to, ticks):
    add(interval=every(10), last_run_at=world.at(future))
    start()
    world.run(10, step=5)
    edit(last_run_at=moved_to and world.at(moved_to))
    world.run(30, step=5)
    assert world.sent() == ticks


@pytest.mark.parametrize("count", [{}, {"total_run_count": 0}])
def test_setting_the_last_run_back_causes_one_run(world, start, count):
    add(interval=every(HOUR))
    start()
    world.run(2 * HOUR, step=HOUR)
    world.time += 1
    edit(last_run_at=world.at(0), **count)
    world.run(20, step=5)
    assert world.sent() == [HOUR, 2 * HOUR, 2 * HOUR + 6]


def test_a_restart_makes_up_for_a_daily_entry_that_was_missed(world):
    entries = {"job": crontab(minute=0, hour=12)}
    world.start_beats(2, entries)
    world.run(30, step=30)
    world.stop_beats()
    world.time = DAY + 6 * HOUR
    world.start_beats(2, entries)
    assert world.sent() == [30, DAY + 6 * HOUR]


def test_a_crontab_waits_for_the_first_match_after_its_start_time(world):
    add(crontab=cron(minute="*"), start_time=world.at(10))
    world.start_beats(2)
    world.run(90, step=5)
    assert world.sent() == [30, 90]


@on_mariadb_too
def test_two_rows_swap_names_before_their_ticks_are_written(world):
    add(interval=every(10))
    add("other", interval=every(15))
    world.start_beats(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(PeriodicTask.objects.all()), "update", refuse)
        world.run(15, step=5)
    edit(name="between")
    edit("other", name="job")
    edit(name="other")
    world.run(15, step=5)
    assert (world.sent(), world.sent("other")) == ([10, 20, 30], [15, 30])


def test_another_beat_writes_the_tick_of_one_that_stopped(world):
    add(interval=every(HOUR))
    first, _ = world.start_beats(2)
    world.time = HOUR
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(PeriodicTask.objects.all()), "update", refuse)
        first.tick()
    first.stop()
    world.run(70, step=10)
    assert world.sent() == [HOUR]
    assert stored() == (True, 1, world.at(HOUR))


def test_the_database_is_down_at_the_five_minute_reload(world, caplog):
    add(interval=every(100))
    world.start_beats(2)

    def fail(*args):
        raise OperationalError("connection refused")

    with connection.execute_wrapper(fail):
        world.run(700, step=50)
    assert caplog.text.count("Beat can't read its rows") == 2
    world.run(100, step=50)
    assert world.sent() == list(range(100, 801, 100))
    assert stored() == (True, 8, world.at(800))


def test_the_database_is_left_alone_between_claim_and_publish(world):
    add(interval=every(10))
    [beat] = world.start_beats(1)
    queries_at = []
    with CaptureQueriesContext(connection) as queries:
        beat.before_next_claim(lambda: queries_at.append(len(queries)))
        beat.scheduler.send_task = lambda *args, **kwargs: queries_at.append(len(queries))
        world.run(10, step=10)
    claim, publish = queries_at
    assert 0 < claim == publish < len(queries)
