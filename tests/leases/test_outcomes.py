"""Every way to take a lock, crossed with every way to end, with and without a loss."""

import asyncio
import contextlib
import contextvars
import gc
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import click
import pytest
from celery.exceptions import Ignore, Retry
from django.core.management import CommandError
from django.db import transaction
from django.http import HttpResponse

from django_redislock import (
    LockLost,
    current_lease,
    distributed_lock,
    get_lock,
    list_events,
    list_locks,
)
from django_redislock.leases.outcome import has_succeeded
from django_redislock.testing import lose_lease

from ..support.children import program_environment
from ..support.waiting import wait_until
from . import ways

FREE = "free"
MIN_HOLD = "kept by min_hold"
EXPIRES = "left to expire"


class OwnError(Exception):
    pass


class Returns(ways.Work):
    def __init__(self, loses):
        self.loses = loses

    def run(self, lease):
        if self.loses:
            lose_lease(lease)
        self.end()

    def end(self):
        pass


class Raises(Returns):
    def end(self):
        raise OwnError


class ExitsWith0(Returns):
    def end(self):
        sys.exit(0)


class ExitsWith1(Returns):
    def end(self):
        sys.exit(1)


class GetsSigterm(Returns):
    """In a program whose handler exits with 0, as many do."""

    def end(self):
        earlier = signal.signal(signal.SIGTERM, lambda *args: sys.exit(0))
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.signal(signal.SIGTERM, earlier)


class IsInterrupted(Returns):
    def end(self):
        raise KeyboardInterrupt


class IsCancelled(Returns):
    async def arun(self, lease):
        asyncio.current_task().cancel()
        try:
            await asyncio.sleep(0)
        finally:
            self.run(lease)


class IsClosedEarly(Returns):
    def read(self, make):
        items, close = make()
        next(iter(items))
        close()

    async def aread(self, make):
        items, close = await make()
        await anext(items)
        await close()


class IsCollected(Returns):
    def read(self, make):
        next(iter(make()[0]))

    async def aread(self, make):
        await anext((await make())[0])
        await asyncio.to_thread(wait_until, lambda: gc.collect() >= 0 and not get_lock("a"))

    def hold(self, lock):
        self.run(lock.acquire())

    async def ahold(self, lock):
        self.run(await lock.aacquire())


class HasItsTaskCollected(Returns):
    async def arun(self, lease):
        self.run(lease)
        asyncio.get_running_loop().stop()
        await asyncio.Event().wait()

    def drive(self, coroutine):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.create_task(coroutine)
            loop.run_forever()


class Row(NamedTuple):
    ending: type
    ways: list
    lock: str  # without a loss. A lost lock is never kept.
    raised: type | None
    raised_after_a_loss: type | None


SCOPED = [way for way in ways.ALL if way not in ways.BARE]
IN_STEPS = ways.IN_STEPS + ways.IN_ASYNC_STEPS
ASYNC = [*ways.COROUTINES, *ways.IN_ASYNC_STEPS, ways.async_bare_lease]
SYNC = [way for way in ways.ALL if way not in ASYNC]

TABLE = [
    Row(Returns, ways.ALL, MIN_HOLD, None, LockLost),
    Row(Raises, SCOPED, FREE, OwnError, OwnError),
    Row(Raises, ways.BARE, FREE, OwnError, LockLost),
    Row(ExitsWith0, ways.ALL, MIN_HOLD, SystemExit, LockLost),
    Row(ExitsWith1, ways.ALL, FREE, SystemExit, SystemExit),
    Row(GetsSigterm, ways.ALL, FREE, SystemExit, SystemExit),
    Row(IsInterrupted, SYNC, FREE, KeyboardInterrupt, KeyboardInterrupt),
    Row(IsCancelled, ASYNC, FREE, asyncio.CancelledError, asyncio.CancelledError),
    Row(IsClosedEarly, IN_STEPS, FREE, None, None),
    # A plain call has nothing that could be collected while it runs.
    Row(IsCollected, IN_STEPS, FREE, None, None),
    Row(IsCollected, ways.BARE, EXPIRES, None, None),
    Row(HasItsTaskCollected, ways.COROUTINES, FREE, None, None),
]
CELLS = [
    pytest.param(row, way, id=f"{row.ending.__name__}-{way.__name__}")
    for row in TABLE
    for way in row.ways
]


def what_became_of(name):
    lock = get_lock(name)
    if not lock:
        return FREE
    return MIN_HOLD if lock.resting else EXPIRES


def raised_by(way, work):
    try:
        way(work, key="a", min_hold=5000)
    except BaseException as error:
        return type(error)
    return None


@pytest.fixture
def _quick_collections():
    """What lived before the test needn't be looked at."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("redislock", "_quick_collections")
@pytest.mark.django_db  # closing a response looks after the connections
@pytest.mark.parametrize(("row", "way"), CELLS)
def test_each_way_to_take_a_lock_and_to_end(row, way):
    for loses in (True, False):
        raised = raised_by(way, row.ending(loses))
        assert raised == (row.raised_after_a_loss if loses else row.raised)
        expected = FREE if loses else row.lock
        if row.ending in (IsCollected, HasItsTaskCollected):
            wait_until(lambda: gc.collect() >= 0 and what_became_of("a") == expected)  # noqa: B023
        assert what_became_of("a") == expected
        assert current_lease() is None


# The last way to end, the exit of the process. All the ways share one, each with its own name.

left_open = []


class IsLeftOpen(Returns):
    async def arun(self, lease):
        self.run(lease)
        if self.suspends:
            asyncio.get_running_loop().stop()
            await asyncio.Event().wait()

    def drive(self, coroutine):
        loop = asyncio.new_event_loop()
        left_open.append(task := loop.create_task(coroutine))
        task.add_done_callback(lambda task: loop.stop())
        loop.run_forever()

    def read(self, make):
        left_open.append(items := iter(response := make()[0]))
        left_open.append(response)
        next(items)

    async def aread(self, make):
        left_open.append(made := await make())
        await anext(made[0])

    def hold(self, lock):
        left_open.append(lock.acquire())
        self.run(left_open[-1])

    async def ahold(self, lock):
        left_open.append(await lock.aacquire())
        self.run(left_open[-1])


class RunsForEver(Returns):
    started = threading.Semaphore(0)

    def end(self):
        self.started.release()
        threading.Event().wait()


def cells_of(some_ways):
    for way in some_ways:
        for loses in (False, True):
            yield way, loses, {"key": f"{way.__name__}:{loses}", "min_hold": 5000, "ttl": 600}


def exit_with_open_work():
    for way, loses, options in cells_of([*ways.COROUTINES, *ways.BARE, *IN_STEPS]):
        work = IsLeftOpen(loses)
        work.suspends = way in ways.COROUTINES
        contextvars.Context().run(way, work, **options)
    print(len(list_locks()))


def exit_with_daemon_threads():
    for way, loses, options in cells_of(ways.ALL):
        threading.Thread(target=way, args=[RunsForEver(loses)], kwargs=options, daemon=True).start()
        RunsForEver.started.acquire()
    print(len(list_locks()))


def exit_in_a_transaction():
    transaction.atomic().__enter__()
    left_open.append(distributed_lock("a", min_hold=5, ttl=600).acquire())
    print(len(list_locks()))


def run_alone(function, **databases):
    """Returns how many locks it had as it began to exit."""
    program = f"import django; django.setup(); from {__name__} import *; {function.__name__}()"
    program += "; import atexit, gc; atexit.unregister(gc.freeze)"  # for an exit as in production
    environment = program_environment(INSTALLED_APPS=[], DATABASES=databases)
    ended = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert ended.returncode == 0, ended.stderr
    return int(ended.stdout)


@pytest.mark.slow
@pytest.mark.versions
def test_work_that_is_open_when_its_process_exits_has_failed(server):
    assert run_alone(exit_with_open_work) == len(ways.ALL) - len(ways.PLAIN)
    assert list_locks() == []


def assert_that_all_end_soon():
    for lock in list_locks():
        assert (lock.resting, lock.holders[0].expires_in <= 3) == (False, True)
    wait_until(lambda: list_locks() == [])


@pytest.mark.slow
def test_work_in_daemon_threads_loses_its_locks_within_seconds_of_the_exit(server):
    assert run_alone(exit_with_daemon_threads) == len(ways.ALL)
    assert_that_all_end_soon()
    lost = {event.name for event in list_events() if event.kind == "lost"}
    assert lost == {options["key"] for _, _, options in cells_of(ways.ALL)}


@pytest.mark.slow
def test_so_does_a_transaction_that_is_open_at_the_exit(server):
    in_memory = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    assert run_alone(exit_in_a_transaction, default=in_memory) == 1
    assert_that_all_end_soon()


# What means "done".


def ended_in(error):
    try:
        raise error
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "succeeded"),
    [
        (SystemExit(), True),
        (SystemExit("a message"), False),
        (CommandError("Nothing to do", returncode=0), True),
        (CommandError("Failed"), False),
        (click.exceptions.Exit(0), True),
        (click.exceptions.Exit(2), False),
        (Ignore(), True),
        (Retry(), False),
        (type("StopConsumer", (Exception,), {"__module__": "channels.exceptions"})(), True),
        (type("Exit", (Exception,), {})(), False),
    ],
    ids=repr,
)
def test_what_means_done(error, succeeded):
    assert has_succeeded(ended_in(error)) is succeeded


@pytest.mark.usefixtures("redislock")
def test_a_loss_is_raised_after_an_answer_of_400():
    with pytest.raises(LockLost):
        distributed_lock("a")(lambda: lose_lease() or HttpResponse(status=400))()
