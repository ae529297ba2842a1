"""The registry's size under fresh names with a short min_hold: `python -m benchmarks.sweeping`."""

import argparse
import time

from django.test import override_settings

from django_redislock import distributed_lock
from tests.support import child_setup  # noqa: F401
from tests.support.servers import RedisServer

LIST = 100  # names in one lock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, default=100_000)
    parser.add_argument("--min-hold", type=float, default=0.1)
    options = parser.parse_args()

    with RedisServer().grown_up() as server, override_settings(CACHES=server.caches, REDISLOCK={}):
        started_at, largest = time.perf_counter(), 0
        for first in range(0, options.names, LIST):
            names = [f"item:{n}" for n in range(first, first + LIST)]
            distributed_lock(names, min_hold=options.min_hold).acquire().release()
            largest = max(largest, server.client.hlen("lock:") // 2)
        alive = options.names / (time.perf_counter() - started_at) * options.min_hold
        megabytes = server.client.memory_usage("lock:", samples=0) / 1e6
    print(
        f"{options.names:,} names, about {alive:,.0f} of them resting at a time: "
        f"at most {largest:,} records, and {megabytes:.2f} MB at the end"
    )


if __name__ == "__main__":
    main()
