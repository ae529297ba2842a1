"""The pause after a flush, with many busy processes: `python -m benchmarks.roll_call`."""

import argparse
import itertools
import statistics
import sys
import time

from django.test import override_settings

from django_redislock import LockError, distributed_lock
from tests.support import child_setup  # noqa: F401
from tests.support.children import Child
from tests.support.servers import RedisServer


def work(parent, number, pause):
    """Hold one lock and keep taking others. Returns how many of those calls failed."""
    failures = 0
    with distributed_lock(f"held:{number}"):
        parent.send("holding")
        for turn in itertools.count():
            if parent.poll(pause):
                return failures
            try:
                distributed_lock(f"brief:{number}:{turn}").acquire().release()
            except LockError:
                failures += 1


def time_a_flush(server):
    started_at = time.perf_counter()
    server.client.flushall()
    distributed_lock("probe", wait=60).acquire().release()
    return time.perf_counter() - started_at


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=150)
    parser.add_argument("--pause", type=float, default=0.2, help="Between a process's locks.")
    parser.add_argument("--flushes", type=int, default=10)
    options = parser.parse_args()

    with RedisServer().grown_up() as server, override_settings(CACHES=server.caches, REDISLOCK={}):
        children = []
        try:
            children += (Child(work, n, options.pause) for n in range(options.processes))
            for child in children:
                child.recv()
            pauses = []
            for _ in range(options.flushes):
                time.sleep(1)
                pauses.append(time_a_flush(server))
            failures = sum(child.ask() for child in children)  # raises if a holder was lost
        finally:
            for child in children:
                child.kill()
    print(
        f"{options.processes} processes, {options.flushes} flushes: median pause "
        f"{statistics.median(pauses):.3f} s, longest {max(pauses):.3f} s; "
        f"no holder lost, {failures} calls failed"
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
