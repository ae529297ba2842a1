"""What the measured processes do. Each takes the pipe to its parent first."""

import asyncio
import contextlib
import logging
import math
import threading
import time
import tracemalloc

from django.core.cache import cache
from django_redis import get_redis_connection
from redis.exceptions import LockNotOwnedError

from django_redislock import distributed_lock, get_lock
from tests.support.proxy import Proxy

from .contenders import OURS, async_lock_maker, lock_maker

INSIDE = 0.001


def delay_traffic(parent, port, delay):
    with Proxy(port, delay, handshake=2 * delay) as proxy:  # TCP's takes a round trip
        parent.send(proxy.port)
        parent.recv()


def take_and_free(parent, contender, others_held=0):
    """For each count that arrives, send the microseconds that one turn takes."""
    lock = lock_maker(contender)
    with contextlib.ExitStack() as stack:
        for n in range(others_held):
            stack.callback(distributed_lock(f"held:{n}").acquire().release)
        while count := parent.recv():
            started = time.perf_counter()
            for _ in range(count):
                with lock("free"):
                    pass
            parent.send((time.perf_counter() - started) / count * 1e6)


def take_and_free_on_loop(parent, contender):
    """For each message that arrives, send the microseconds of one turn."""

    async def main():
        lock = async_lock_maker(contender)
        while parent.recv():
            started = time.perf_counter()
            async with lock("free"):
                pass
            parent.send((time.perf_counter() - started) * 1e6)

    asyncio.run(main())


def take_first_lock(parent, contender):
    """Microseconds for a process's first turn, with the making of its client."""
    started = time.perf_counter()
    with (distributed_lock if contender == OURS else lock_maker(contender))("free"):
        pass
    return (time.perf_counter() - started) * 1e6


def clear_the_cache_in_jobs(parent, contender):
    """For each count that arrives, send the microseconds of one job."""
    lock = lock_maker(contender)
    while count := parent.recv():
        started = time.perf_counter()
        for _ in range(count):
            with contextlib.suppress(LockNotOwnedError), lock("free"):  # redis-py's is lost
                cache.clear()
        parent.send((time.perf_counter() - started) / count * 1e6)


def ping_twice(parent):
    connection = get_redis_connection().connection_pool.make_connection()
    while count := parent.recv():
        started = time.perf_counter()
        for _ in range(2 * count):
            connection.send_command("PING")
            connection.read_response()
        parent.send((time.perf_counter() - started) / count * 1e6)


def contend(parent, contender):
    """For each period that arrives, send the waits of the grants within it."""
    lock = lock_maker(contender)
    while period := parent.recv():
        start, end = period
        time.sleep(max(0, start - time.monotonic()))
        waits, grants = [], 0
        while (asked := time.monotonic()) < end:
            with lock("contended"):
                granted = time.monotonic()
                time.sleep(INSIDE)
            waits.append(granted - asked)
            grants += granted < end
        parent.send((waits, grants))


def contend_in_tasks(parent, contender, tasks, names, seconds):
    async def main():
        lock, waits, grants = async_lock_maker(contender), [], []

        async def task(name, end):
            while (asked := time.monotonic()) < end:
                async with lock(name):
                    granted = time.monotonic()
                    await asyncio.sleep(INSIDE)
                waits.append(granted - asked)
                grants.append(granted < end)

        for period in (0.5, seconds):  # the first opens the connections
            waits.clear(), grants.clear()
            end = time.monotonic() + period
            await asyncio.gather(*(task(f"name:{n % names}", end) for n in range(tasks)))
        return waits, sum(grants)

    return asyncio.run(main())


def wait_in_threads(parent, contender, count):
    lock = lock_maker(contender)

    def wait():
        with lock("crowded"):
            pass

    with lock("crowded"):
        for _ in range(count):
            threading.Thread(target=wait, daemon=True).start()
        parent.send("waiting")
        parent.recv()


def pass_down_a_queue(parent, waiters):
    """Microseconds for each hand-over, with this many tasks in the queue."""

    async def main():
        lock, grants, done = distributed_lock("queue", wait=math.inf), [], asyncio.Event()

        async def task():
            while not done.is_set():
                async with lock:
                    grants.append(time.perf_counter())
                    if len(grants) == 3000:
                        done.set()

        async with lock:
            tasks = [asyncio.create_task(task()) for _ in range(waiters)]
            while get_lock("queue").waiters < waiters:
                await asyncio.sleep(0.05)
        await asyncio.gather(*tasks)
        return (grants[2999] - grants[0]) / 2999 * 1e6

    return asyncio.run(main())


def hold_many(parent, contender, count, ttl):
    """Hold for two and a half leases. Returns locks lost, threads added and bytes for each."""
    logging.disable(logging.CRITICAL)
    threading.excepthook = lambda failure: None
    lock, client = lock_maker(contender, ttl), get_redis_connection()
    threads_before = threading.active_count()
    with lock("warm-up"):
        tracemalloc.start()
    locks = [lock(f"many:{n}") for n in range(count)]
    for each in locks:
        each.__enter__()
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    threads = threading.active_count() - threads_before
    time.sleep(2.5 * ttl)
    alive = sum(1 for _ in client.scan_iter("lock:many:*", 1000))
    return count - alive, threads, memory / count
