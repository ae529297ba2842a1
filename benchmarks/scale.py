"""What many locks in one process cost: `python -m benchmarks.scale`.

It times how long a flush pauses grants while they are put back, and the CPU time of a new lock
beside locks that rest. Each figure is also given as a ratio to that of the smallest size.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import django
from django.conf import settings

from django_redislock import distributed_lock
from tests.support.servers import RedisServer, cache_settings

_LONG = 3600  # so that only the flush makes the holder send its locks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held", type=int, nargs="*", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--resting", type=int, nargs="*", default=[300, 30_000])
    parser.add_argument("--seconds", type=float, default=5, help="of new locks, for each size")
    options = parser.parse_args()

    costs = []
    for count in options.held:
        pause = _in_a_process(_hold, count, _pause_after_a_flush)
        costs.append(pause / count)
        print(
            f"{count:>9,} held:    a flush pauses grants for {pause:.1f} s, "
            f"{costs[-1] * 1e6:.0f} µs a lock ({costs[-1] / costs[0]:.2f}x), and none is lost"
        )
    costs = []
    for count in options.resting:
        costs.append(_in_a_process(_rest, (count, options.seconds), lambda _, child: child.recv()))
        print(
            f"{count:>9,} resting: a new lock takes {costs[-1] * 1e6:.0f} µs of CPU "
            f"({costs[-1] / costs[0]:.2f}x)"
        )


def _in_a_process(
    work: Callable[..., None], size: object, measure: Callable[[RedisServer, Connection], float]
) -> float:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with RedisServer() as server:
        child = context.Process(target=work, args=(server.grown_up().url, size, theirs))
        child.start()
        theirs.close()
        try:
            return measure(server, ours)
        finally:
            child.kill()


def _set_up_django(url: str) -> None:
    settings.configure(CACHES=cache_settings(url))
    django.setup()


def _hold(url: str, count: int, parent: Connection) -> None:
    _set_up_django(url)
    leases = [distributed_lock(f"held:{n}", ttl=_LONG).acquire() for n in range(count)]
    parent.send(count)
    parent.recv()
    distributed_lock("new", wait=_LONG).acquire().release()
    parent.send("granted")
    for lease in leases:
        lease.check()
    parent.send("checked")
    parent.poll(None)


def _pause_after_a_flush(server: RedisServer, holder: Connection) -> float:
    count = holder.recv()
    server.client.flushall(asynchronous=True)
    started_at = time.perf_counter()
    holder.send(None)
    holder.recv()
    seconds = time.perf_counter() - started_at
    holder.recv()
    if len(set(server.client.scan_iter("lock:held:*", count=10_000))) != count:
        sys.exit(f"Not all of {count:,} locks were put back.")
    return seconds


def _rest(url: str, size: tuple[int, float], parent: Connection) -> None:
    _set_up_django(url)
    resting, seconds = size
    for n in range(resting):
        distributed_lock(f"resting:{n}", min_hold=_LONG).acquire().release()
    count, ends_at, cpu_before = 0, time.perf_counter() + seconds, time.process_time()
    while time.perf_counter() < ends_at:
        distributed_lock(f"new:{count}", min_hold=0.1).acquire().release()
        count += 1
        time.sleep(0.005)
    parent.send((time.process_time() - cpu_before) / count)


if __name__ == "__main__":
    main()
