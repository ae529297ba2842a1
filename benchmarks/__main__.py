"""Run the lock beside its peers, in interleaved rounds on one new Redis server."""

import argparse
import os
import platform
import sys
from importlib.metadata import distributions
from pathlib import Path

from redis.utils import HIREDIS_AVAILABLE

from tests.support import child_setup  # noqa: F401
from tests.support.servers import RedisServer

from . import report
from .bench import Bench
from .workloads import LARGE, USUAL

PACKAGES = ("Django", "django-redis", "redis", "django-vcache", "python-redis-lock", "pottery")

if __name__ == "__main__":
    workloads = {workload.__name__: workload for workload in (*USUAL, *LARGE)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    usual = [workload.__name__ for workload in USUAL]
    parser.add_argument("--only", nargs="+", choices=workloads, default=usual)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw it in this file")
    args = parser.parse_args()

    results = {}
    used = [f"{one.name} {one.version}" for one in distributions() if one.name in PACKAGES]
    with RedisServer().grown_up() as server:
        print(
            f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},",
            f"Redis {server.client.info()['redis_version']},",
            ", ".join(sorted(used)),
            "with hiredis" if HIREDIS_AVAILABLE else "without hiredis",
        )
        for name in args.only:
            print(f"Measuring: {name}", file=sys.stderr)
            with Bench(None, server, args.rounds).alone() as bench:
                for measure, contender, value in workloads[name](bench):
                    results.setdefault(measure, {}).setdefault(contender, []).append(value)

    print("", *report.table(results), sep="\n")
    if args.chart and report.PANELS.keys() <= results.keys():
        args.chart.write_text(report.chart(results))
