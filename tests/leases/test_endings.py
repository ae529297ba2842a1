"""Scopes that end in odd ways: in another thread, by a signal, or with their process."""

import asyncio
import contextlib
import contextvars
import gc
import random
import signal
import sys
import time

import pytest
from django.db import transaction

from django_redislock import LockLost, current_lease, distributed_lock
from django_redislock.leases import blocks
from django_redislock.leases.async_scope import AsyncScope
from django_redislock.leases.scope import Scope
from django_redislock.leases.state import LeaseState
from django_redislock.testing import lose_lease

from ..support.waiting import wait_until
from ..support.web import taken

lock = distributed_lock("a")


def generator():
    with lock as lease:
        yield lease


@pytest.mark.usefixtures("any_backend")
class TestGenerators:
    def test_one_that_is_closed_in_a_third_thread_ends_only_its_own_lease(self, threads):
        stale, current = generator(), generator()
        lose_lease(contextvars.Context().run(next, stale))
        lease = contextvars.Context().run(next, current)
        threads.submit(stale.close).result()
        lease.check()
        assert taken() == ["a"]
        current.close()
        assert taken() == []

    @pytest.mark.slow
    def test_a_suspended_one_keeps_its_lease_without_its_context(self):
        suspended = generator()
        contextvars.Context().run(next, suspended)
        gc.collect()
        assert taken() == ["a"]
        del suspended
        assert taken() == []

    def test_one_that_the_collector_finds_cleans_up_under_its_lock(self):
        seen = []

        def in_a_cycle(cycle):
            with lock:
                try:
                    yield
                finally:
                    seen.append(current_lease())
                    current_lease().check()

        cycle = []
        cycle.append(in_a_cycle(cycle))
        next(cycle[0])
        del cycle
        gc.collect()
        assert (len(list(filter(None, seen))), taken()) == (1, [])


@pytest.mark.usefixtures("redislock")
class TestByHand:
    def test_enter_and_exit_may_be_called_apart(self):
        lock.__enter__()
        gc.collect()
        assert taken() == ["a"]
        lock.__exit__(None, None, None)
        assert (taken(), blocks._unpaired) == ([], {})

    def test_an_exit_that_is_kept_serves_each_entry(self):
        leave = lock.__exit__
        for _ in range(3):
            lock.__enter__()
            assert taken() == ["a"]
            leave(None, None, None)
            assert (taken(), blocks._unpaired) == ([], {})

    def test_exits_may_be_pushed_after_their_entries(self):
        with contextlib.ExitStack() as stack:
            for name in "abc":
                (manager := distributed_lock(name)).__enter__()
                stack.push(manager)
            assert taken() == ["a", "b", "c"]
        assert (taken(), blocks._unpaired) == ([], {})

    def test_a_stack_that_is_dropped_frees_its_locks(self):
        stack = contextlib.ExitStack()
        stack.enter_context(lock)
        stack.cycle = stack
        del stack
        gc.collect()
        wait_until(lambda: taken() == [])
        assert current_lease() is None


class Interrupt(BaseException):
    pass


@contextlib.contextmanager
def signal_on_entering(function):
    """Sends this process a real signal, whose exception lands before the function's first line."""

    def interrupt(number, frame):
        raise Interrupt

    def trace(frame, event, argument):
        if frame.f_code is function.__code__:
            signal.raise_signal(signal.SIGUSR1)

    handler, tracer = signal.signal(signal.SIGUSR1, interrupt), sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGUSR1, handler)


def in_a_block():
    with lock as lease:
        return lease


async def in_an_async_block():
    async with lock as lease:
        return lease


@pytest.mark.parametrize(
    ("work", "function"),
    [
        (in_a_block, Scope.open),
        (in_a_block, blocks._exit),
        (in_a_block, LeaseState.end),
        (in_a_block, LeaseState._settle),
        (in_a_block, LeaseState._release),
        (lock(current_lease), Scope.open),
        (lock(current_lease), Scope.exit),
        (lambda: asyncio.run(in_an_async_block()), blocks._aexit),
        (lambda: asyncio.run(in_an_async_block()), blocks._leave),
        (lambda: asyncio.run(lock(asyncio.sleep)(0)), AsyncScope.aexit),
    ],
)
def test_an_interrupted_scope_is_freed_though_the_traceback_is_kept(redislock, work, function):
    with pytest.raises(Interrupt) as kept, signal_on_entering(function):
        work()
    wait_until(lambda: taken() == [], 5)
    assert current_lease() is None
    assert kept.tb


@pytest.mark.django_db(transaction=True)
def test_an_interrupted_scope_still_waits_for_its_transaction(redislock):
    with pytest.raises(LockLost), transaction.atomic():
        with pytest.raises(Interrupt), signal_on_entering(blocks._exit), lock as lease:
            pass
        lose_lease(lease)
    assert taken() == []


def work_under_a_hail_of_signals(parent, rounds):
    """Returns how many landed. Each round has names of its own, so that a leak stays in sight."""
    chance, landed, work = random.Random(1), 0, []

    def interrupt(number, frame):
        if work:
            raise Interrupt

    def in_a_block(name):
        with distributed_lock(name):
            pass

    def in_a_stack(name):
        with contextlib.ExitStack() as stack:
            stack.enter_context(distributed_lock(name))

    ways = [in_a_block, in_a_stack, distributed_lock("{name}")(lambda name: None)]
    for way in ways:
        way("warm-up")
    started = time.perf_counter()
    in_a_block("warm-up")
    once = min(time.perf_counter() - started, 0.001)
    signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # else one signal could land in the clean-up after another
    for n in range(rounds):
        try:
            work.append(True)
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + chance.random() * once)
            ways[n % 3](f"n{n}")
            work.clear()
        except (Interrupt, UnboundLocalError):  # which redis-py 5.0 can make of it
            work.clear()
            landed += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
    gc.collect()
    parent.send((landed, current_lease()))
    parent.recv()


@pytest.mark.slow
def test_signals_at_random_points_leave_no_lock(server, spawn):
    landed, lease = spawn(work_under_a_hail_of_signals, 900).recv()
    assert (landed > 100, lease) == (True, None)
    wait_until(lambda: taken() == [], 10)
