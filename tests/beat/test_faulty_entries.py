"""An entry that is odd, faulty or can't be sent harms no other."""

import logging
from datetime import timedelta

import pytest
from celery import schedules
from celery.beat import BeatLazyFunc
from django.db import connection
from django.utils import timezone
from django_celery_beat.models import PeriodicTask

from django_redislock.beat.ticks import list_ticks

from ..support.logs import own_records
from .rows import add, add_one_off, cron, every, stored
from .simulation import STOCK

file_only = pytest.mark.parametrize("kind", ["file"])
database_only = pytest.mark.parametrize("kind", ["database"])


def errors(caplog):
    return [one.getMessage() for one in own_records(caplog) if one.levelno >= logging.ERROR]


def takes_one_argument(beats):
    def job(number):
        pass

    for beat in beats:
        beat.app.task(name="job", shared=False, lazy=False)(job)


def test_arguments_that_do_not_fit_cost_one_error_a_tick(world, caplog):
    takes_one_argument(world.start_beats(3, {"job": 20, "other": 20}))
    world.run(60, step=2)
    assert (world.sent(), world.sent("other")) == ([], [20, 40, 60])
    assert ["missing 1 required" in error for error in errors(caplog)] == [True] * 3


@file_only
@pytest.mark.parametrize("argument", [object(), BeatLazyFunc(divmod, 1, 0)])
def test_so_do_arguments_that_cannot_be_made_or_encoded(world, caplog, argument):
    world.start_beats(3, {"job": {"schedule": 20, "args": [argument]}})
    world.run(60, step=2)
    assert len(errors(caplog)) == 3


@database_only
def test_a_one_off_task_that_can_never_be_sent_is_tried_once(world, caplog):
    add_one_off(world, at=2)
    takes_one_argument(world.start_beats(3))
    world.run(20, step=2)
    assert len(errors(caplog)) == 1
    assert stored() == (False, 0, None)


@pytest.mark.slow
def test_a_broker_that_always_refuses_costs_one_error_a_tick(world, caplog):
    [beat] = world.start_beats(1, {"job": 24})
    attempts = beat.break_broker()
    world.run(90)
    assert len(attempts) > 10
    assert len(errors(caplog)) == 3


@file_only
def test_a_failure_after_publishing_repeats_nothing(world):
    [beat] = world.start_beats(1, {"job": 10}, beat_sync_every=1)

    def fail():
        raise OSError("No space left on device")

    beat.scheduler._do_sync = fail
    world.run(20)
    assert world.sent() == [10, 20]


class Raises(schedules.schedule):
    def is_due(self, last_run_at):
        raise ZeroDivisionError


class HasNoClock(schedules.schedule):
    def now(self):
        raise ZeroDivisionError


class SaysNonsense(schedules.schedule):
    def is_due(self, last_run_at):
        return None


FAULTY_ENTRIES = {
    "raises": {"schedule": Raises(1)},
    "no clock": {"schedule": HasNoClock(1)},
    "no clock but a last run": {"schedule": HasNoClock(1), "last_run_at": timezone.now()},
    "nonsense": {"schedule": SaysNonsense(1)},
    "not for a file": {"schedule": 1, "args": [lambda: 1]},
    "no schedule": {"schedule": None},
    "text": {"schedule": "daily"},
    "misspelt": {"schedule": 1, "arguments": []},
    "last run": {"schedule": 1, "last_run_at": "yesterday"},
}


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("file", fault) for fault in FAULTY_ENTRIES]
    + [("database", fault) for fault in list(FAULTY_ENTRIES)[4:]],
)
def test_a_faulty_entry_is_logged_and_skipped(world, caplog, fault):
    world.start_beats(1, {"faulty": FAULTY_ENTRIES[fault], "job": 5})
    world.run(20, step=5)
    assert (world.sent(), world.sent("faulty")) == ([5, 10, 15, 20], [])
    [error] = errors(caplog)
    assert "'faulty'" in error


def lose_time_zone(rows):
    rows.update(interval=None, crontab=cron(minute="*"))
    with connection.cursor() as cursor:
        cursor.execute("UPDATE django_celery_beat_crontabschedule SET timezone = 'Mars/Olympus'")


FAULTY_ROWS = {
    "no schedule": lambda rows: rows.update(interval=None),
    "crontab": lambda rows: rows.update(interval=None, crontab=cron(minute="61")),
    "time zone": lose_time_zone,
    "arguments": lambda rows: rows.update(args="[oops"),
    "headers": lambda rows: rows.update(headers="[]"),
}


@pytest.mark.slow
@database_only
@pytest.mark.parametrize("fault", FAULTY_ROWS)
@pytest.mark.parametrize("when", ["before the start", "later"])
def test_a_faulty_row_is_logged_and_skipped(world, caplog, fault, when):
    add(interval=every(100))
    add("faulty", interval=every(100))
    if when == "later":
        world.start_beats(1)
    FAULTY_ROWS[fault](PeriodicTask.objects.filter(name="faulty"))
    if when != "later":
        world.start_beats(1)
    world.run(700, step=50)
    assert (world.sent(), world.sent("faulty")) == (list(range(100, 701, 100)), [])
    assert 1 <= len(errors(caplog)) <= 2
    assert all("faulty" in error for error in errors(caplog))
    assert stored("faulty")[0] == (fault != "arguments")  # as with a stock beat


def naive_now():
    return timezone.now().replace(tzinfo=None)


class Naive(schedules.BaseSchedule):
    def now(self):
        return naive_now()

    def is_due(self, last_run_at):
        return self.now() - last_run_at >= timedelta(seconds=10), 5


class NamesNoWait(schedules.schedule):
    def is_due(self, last_run_at):
        return super().is_due(last_run_at)[0], None


class KnowsNoFuture(schedules.schedule):
    def is_due(self, last_run_at):
        assert last_run_at <= self.now()
        return super().is_due(last_run_at)


@pytest.mark.slow
@file_only
@pytest.mark.parametrize(
    "schedule",
    [Naive(), NamesNoWait(10), KnowsNoFuture(10), schedules.schedule(10, False, naive_now)],
)
def test_an_unusual_schedule_works_as_with_a_stock_beat(world, schedule):
    for count, scheduler in ((1, STOCK["file"]), (3, None)):
        world.time, world.messages = 0, []
        world.start_beats(count, {"job": schedule}, scheduler=scheduler, beat_max_loop_interval=5)
        world.run(30, step=5)
        world.stop_beats()
        assert world.sent() == [10, 20, 30]


class AlwaysDue(schedules.BaseSchedule):
    def is_due(self, last_run_at):
        return True, 0


@pytest.mark.slow
@file_only
def test_a_schedule_that_is_always_due_is_sent_once_a_second(world):
    world.start_beats(3, {"job": AlwaysDue()})
    world.run(3, step=0.5)
    assert world.sent() == [0, 1, 2, 3]


@pytest.mark.slow
@file_only
def test_a_name_need_not_be_text(world):
    world.start_beats(2, {7: 10, ("a", 1): 10, "job": 10})
    world.run(20, step=10)
    assert [world.sent(tick.entry) for tick in list_ticks()] == [[10, 20]] * 3
