"""The history's size after a storm, and its cost to a free lock: `python -m benchmarks.history`."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import time

import django
from django.conf import settings

from django_redislock import LockBusy, distributed_lock, force_release, list_events
from django_redislock.backends import get_backend
from django_redislock.operations.contention import list_contention
from tests.support.servers import RedisServer, cache_settings

NAMES = 1000
ALIASES = {"default": {}, "without": {"KEY_PREFIX": "none:", "HISTORY": 0}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--locks", type=int, default=5000, help="free ones in each round")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with RedisServer() as server:
        _set_up_django(server.url)
        _free_locks(server, options.locks, options.rounds)
        _storm(server, options.callers, options.processes)


def _set_up_django(url: str) -> None:
    settings.configure(CACHES=cache_settings(url), REDISLOCK=ALIASES)
    django.setup()


def _free_locks(server: RedisServer, count: int, rounds: int) -> None:
    def seconds(using: str) -> float:
        started_at = time.perf_counter()
        for _ in range(count):
            with distributed_lock("free", using=using):
                pass
        return time.perf_counter() - started_at

    for using in ALIASES:  # the first lock connects
        seconds(using)
    ratios = sorted(seconds("default") / seconds("without") for _ in range(rounds))
    calls = [min(_python_calls(using) for _ in range(20)) for using in ALIASES]
    print(
        f"A free lock with history, against HISTORY=0, in {rounds} rounds of {count:,}\n"
        f"  time:            {statistics.median(ratios):.2f} times, "
        f"from {ratios[0]:.2f} to {ratios[-1]:.2f}\n"
        f"  Python calls:    {calls[0]} against {calls[1]}\n"
        f"  history's size:  {_size(server):,} bytes"
    )


def _python_calls(using: str) -> int:
    events: list[str] = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    with distributed_lock("free", using=using):
        pass
    sys.setprofile(None)
    return events.count("call")


def _storm(server: RedisServer, callers: int, processes: int) -> None:
    leases = [distributed_lock(f"order:{n}", ttl=3600).acquire() for n in range(NAMES)]
    leases.append(distributed_lock("rare", on_lost="log").acquire())
    force_release("rare", by="the benchmark")
    each, done = callers // processes // 4, 0
    print(f"Busy callers in {processes} processes, on {NAMES:,} names")
    with multiprocessing.get_context("spawn").Pool(processes, _set_up_django, [server.url]) as pool:
        for _quarter in range(4):
            pool.map(_be_turned_away, [each] * processes)
            done += each * processes
            print(f"  after {done:>9,}: {_size(server):,} bytes, {len(list_events()):,} events")
    counted = sum(row.total.turned_away for row in list_contention(using="default"))
    rare = sorted(event.kind for event in list_events("rare"))
    print(f"  callers counted: {counted:,}\n  earlier events kept: {', '.join(rare)}")
    for lease in leases:
        lease.release()


# The shortest of waits, so that each caller also makes an event.
@distributed_lock("order:{pk}", wait=1e-6)
def _pay(pk: int) -> None:
    sys.exit("The lock should have been busy.")


def _be_turned_away(count: int) -> None:
    for number in range(count):
        with contextlib.suppress(LockBusy):
            _pay(number % NAMES)
    get_backend().history.flush()


def _size(server: RedisServer) -> int:
    keys = server.client.scan_iter("*django_redislock:history:*")
    return sum(server.client.memory_usage(key, samples=0) for key in keys)


if __name__ == "__main__":
    main()
