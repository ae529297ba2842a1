"""Each way of using a lock, done with ours and with the peers that can do the same job.

A row is a function of a contender. It returns what to time, a function or a coroutine
function, or None where the contender has nothing to compare.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import time

from django.contrib.auth import get_user_model
from django.db import transaction
from django.http import HttpResponse
from django.test import RequestFactory

from django_redislock import LockBusy, distributed_lock, resume
from django_redislock.tasks import enqueue_once, unique

from .contenders import CACHE_LOCK, OURS, VCACHE, async_lock_maker, lock_maker

ROWS = {}
_held = []  # leases that last as long as the process


def row(title, locks=1):
    """`locks` is how many turns of the plainest kind one call is worth."""

    def register(make):
        ROWS[title] = make, locks
        return make

    return register


def _with(lock, name):
    def turn():
        with lock(name):
            pass

    return turn


@row("with")
def block(contender):
    return _with(lock_maker(contender), "free")


@row("with, and a name of 1,000 bytes")
def long_name(contender):
    return _with(lock_maker(contender), "é" * 500)


@row("acquire()")
def by_hand(contender):
    lock = lock_maker(contender)

    def theirs():
        (held := lock("free")).acquire()
        held.release()

    return (lambda: lock("free").acquire().release()) if contender == OURS else theirs


@row("A decorated view with a template")
def view(contender):
    lock, response = lock_maker(contender), HttpResponse()

    @distributed_lock("order:{pk}")
    def ours(request, pk):
        return response

    def theirs(request, pk):
        with lock(f"order:{pk}"):
            return response

    return functools.partial(ours if contender == OURS else theirs, RequestFactory().get("/"), pk=7)


@row("Inside a transaction")
def in_a_transaction(contender):
    return transaction.atomic(block(contender))


@row("Inside a transaction that has a hook")
def with_a_hook(contender):
    turn = block(contender)

    @transaction.atomic
    def turn_and_hook():
        turn()
        transaction.on_commit(lambda: None)

    return turn_and_hook


def _in_mode(contender, **mode):
    ours = functools.partial(distributed_lock, **mode)
    return _with(ours if contender == OURS else lock_maker(contender), "free")


row("A reader")(functools.partial(_in_mode, shared=True))
row("A semaphore")(functools.partial(_in_mode, limit=4))


@row("A model instance as the key")
def instance(contender):
    lock, user = lock_maker(contender), get_user_model()(pk=7)

    def theirs():
        with lock(f"{user._meta.label_lower}:{user.pk}"):
            pass

    return _with(lock, user) if contender == OURS else theirs


@row("attempt() at a free lock")
def attempt(contender):
    return (
        _with(lambda name: distributed_lock(name).attempt(), "free")
        if contender == OURS
        else block(contender)
    )


def _at_a_busy_lock(contender, name, ours):
    lock = lock_maker(contender, 3600)
    _held.append(lock(name).acquire())
    return ours if contender == OURS else lambda: lock(name, blocking=False).acquire()


@row("A busy lock with wait=0", locks=0.5)
def busy(contender):
    def ours():
        try:
            distributed_lock("busy", wait=0).acquire()
        except LockBusy:
            return
        raise AssertionError("The lock was free.")

    return _at_a_busy_lock(contender, "busy", ours)


@row("try_acquire() at a busy lock", locks=0.5)
def try_acquire(contender):
    return _at_a_busy_lock(contender, "tried", lambda: distributed_lock("tried").try_acquire())


@row('on_busy="skip" at a busy lock')
def skip(contender):
    ours = distributed_lock("skipped", on_busy="skip")(lambda: None)
    return _at_a_busy_lock(contender, "skipped", ours)


@row("locked()", locks=0.5)
def locked(contender):
    lock = lock_maker(contender, 3600)
    _held.append(lock("asked").acquire())
    return None if contender == VCACHE else lambda: lock("asked").locked()


def _several(contender, count):
    names, lock = [f"account:{n}" for n in range(count)], lock_maker(contender)

    def theirs():
        with contextlib.ExitStack() as stack:
            for name in sorted(names):
                stack.enter_context(lock(name))

    return _with(lock, names) if contender == OURS else theirs


row("20 keys", locks=20)(functools.partial(_several, count=20))
row("1,000 keys", locks=1000)(functools.partial(_several, count=1000))


@row("Take, hand over, resume and free", locks=2)
def hand_over(contender):
    lock = lock_maker(contender)

    def ours():
        resume(lock("free").acquire().hand_over(within=60)).release()

    def theirs():
        (sender := lock("free")).acquire()
        sender.extend(60)
        (receiver := lock("free")).local.token = sender.local.token
        receiver.reacquire()
        receiver.release()

    return {OURS: ours, CACHE_LOCK: theirs}.get(contender)


def _tasks(contender, count, turns):
    lock = async_lock_maker(contender)

    async def task(name):
        for _ in range(turns):
            async with lock(name):
                pass

    async def all_tasks():
        await asyncio.gather(*(task(f"task:{n}") for n in range(count)))

    return all_tasks


row("One async task, 100 turns", locks=100)(functools.partial(_tasks, count=1, turns=100))
row("50 async tasks, 4 turns each", locks=200)(functools.partial(_tasks, count=50, turns=4))


def _celery_queue():
    """It imports Celery's worker code, which makes each later lock look for a running task."""
    from tests.support.broker import Queue

    return Queue()


@row("with, and Celery's worker code loaded")
def in_a_worker(contender):
    _celery_queue()
    return block(contender)


def _queue_once(contender, name, **options):
    """Returns a function that asks for a run, and the queue. A peer uses one lock as the mark."""
    queue, lock = _celery_queue(), lock_maker(contender, 600)
    if contender == OURS:

        @queue.task()
        @unique(name, **options)
        def work():
            pass

        return functools.partial(enqueue_once, work), queue

    @queue.task()
    def by_hand(token):
        with lock(name):
            (mark := lock(f"{name}:queued")).local.token = token.encode()
            mark.release()

    def request():
        if (mark := lock(f"{name}:queued")).acquire(blocking=False):
            by_hand.delay(mark.local.token.decode())

    return request, queue


@row("enqueue_once() of a task that is queued", locks=0.5)
def queued_already(contender):
    return None if contender == VCACHE else _queue_once(contender, "burst")[0]


@row("enqueue_once() that postpones a queued task", locks=0.5)
def postponed(contender):
    request, _ = _queue_once(contender, "debounced", delay=60, max_delay=600)
    return None if contender == VCACHE else request


@row("enqueue_once() and the task's run", locks=4)
def queue_and_run(contender):
    request, queue = _queue_once(contender, "task")

    def turn():
        request()
        assert queue.run_next() is None

    return None if contender == VCACHE else turn


@row("min_hold, on a new name each time")  # last, since its locks stay
def resting(contender):
    lock, names = lock_maker(contender), (f"rests:{n}" for n in itertools.count())

    def ours():
        with distributed_lock(next(names), min_hold=60):
            pass

    def theirs():
        (held := lock(next(names))).acquire()
        held.extend(60, replace_ttl=True)

    return {OURS: ours, CACHE_LOCK: theirs}.get(contender)


def time_rows(parent, contender):
    """For each title and count of turns that arrives, send the microseconds of one call."""
    logging.disable(logging.WARNING)  # each skip would print a line
    loop, made = asyncio.new_event_loop(), {}
    while message := parent.recv():
        title, turns = message
        make, locks = ROWS[title]
        if title not in made:
            made[title] = make(contender)
        if not (call := made[title]):
            parent.send(None)
            continue
        calls, started = max(int(turns / locks), 1), time.perf_counter()
        for _ in range(calls):
            if inspect.iscoroutine(result := call()):
                loop.run_until_complete(result)
        parent.send((time.perf_counter() - started) / calls * 1e6)


def time_checks(parent, count):
    """Microseconds for `lease.check()`, on a lease of so many names."""
    with distributed_lock([f"name:{n}" for n in range(count)]) as lease:
        started = time.perf_counter()
        for _ in range(100_000):
            lease.check()
        return (time.perf_counter() - started) * 10
