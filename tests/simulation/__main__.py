"""Run many processes and servers under combined faults, in one thread and on a virtual clock."""

import argparse
import functools
import itertools
import logging
import multiprocessing
import os
import sys
import time
from collections import Counter

from ..support import child_setup  # noqa: F401
from .plots import PLOTS
from .protections import PROTECTIONS, without
from .world import simulate


def run_seed(seed, lua, plot, protection):
    logging.disable(logging.WARNING)
    with without(protection):
        result = simulate(seed, lua, plot)
    return result.counts, result.violation and result.story()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the first one")
    parser.add_argument("--seeds", type=int, help="stop after this many")
    parser.add_argument("--grants", type=int, default=1_000_000, help="or after this many")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--lua", type=int, choices=(51, 54), default=51)
    parser.add_argument("--plot", choices=PLOTS, help="deal this in every world")
    parser.add_argument("--without", choices=PROTECTIONS, help="take this protection out")
    args = parser.parse_args()

    run = functools.partial(run_seed, lua=args.lua, plot=args.plot, protection=args.without)
    total, seed, failure, started = Counter(), args.seed, None, time.monotonic()
    seeds = itertools.islice(itertools.count(args.seed), args.seeds)
    with multiprocessing.Pool(args.jobs) as pool:
        while not failure and total["grants"] < args.grants:
            if not (some := list(itertools.islice(seeds, 20 * args.jobs))):
                break
            for counts, story in pool.map(run, some, chunksize=1):
                total.update(counts)
                failure = failure or story
            seed = some[-1]
    print(f"Seeds {args.seed} to {seed}, in {time.monotonic() - started:.0f} s")
    for name, count in sorted(total.items()):
        print(f"{count:>12,}  {name}")
    return failure


if __name__ == "__main__":
    sys.exit(main())
