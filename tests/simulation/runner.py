"""Run many processes and servers under combined faults, in one thread and on a virtual clock."""

import argparse
import functools
import gc
import itertools
import logging
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter

from ..support import child_setup  # noqa: F401
from . import plots, protections, world
from .database import protections as database_protections
from .database import world as database_world
from .servers import LUAS, QUICKEST_LUA

PLOTS = {"redis": plots.PLOTS, "database": database_world.PLOTS}
PROTECTIONS = {"redis": protections, "database": database_protections}
HELP = ("-h", "--help")
SEEDS_PER_JOB = 50  # between looks at the totals


def prepare_job():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logging.disable(logging.WARNING)
    gc.freeze()
    gc.set_threshold(100_000)


def run_seed(seed, args):
    """Its counts, and if it failed, a line and a story that say why."""
    try:
        with PROTECTIONS[args.on].without(args.without):
            if args.on == "database":
                result = database_world.simulate(seed, args.plot)
            else:
                result = world.simulate(seed, args.lua, args.plot)
    except Exception as error:
        return {}, (repr(error), f"Seed {seed}\n{traceback.format_exc()}")
    return result.counts, result.violation and (str(result.violation), result.story())


def run_seeds(args):
    """Yields each seed with its results, in order."""
    run = functools.partial(run_seed, args=args)
    seeds = itertools.islice(itertools.count(args.seed), args.seeds)
    with multiprocessing.Pool(args.jobs, prepare_job) as pool:
        while some := list(itertools.islice(seeds, SEEDS_PER_JOB * args.jobs)):
            yield from zip(some, pool.imap(run, some), strict=True)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--on", choices=PLOTS, default="redis", help="the backend")
    on = parser.parse_known_args([arg for arg in sys.argv[1:] if arg not in HELP])[0].on
    parser.add_argument("--seed", type=int, default=1, help="the first one")
    parser.add_argument("--seeds", type=int, help="stop after this many")
    parser.add_argument("--grants", type=int, default=1_000_000, help="or after this many")
    parser.add_argument("--seconds", type=float, default=math.inf, help="or after this long")
    parser.add_argument("--failures", type=int, default=100, help="or once this many have failed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--lua", choices=LUAS, default=QUICKEST_LUA)
    parser.add_argument("--plot", choices=PLOTS[on], help="deal this in every world")
    parser.add_argument(
        "--without", choices=PROTECTIONS[on].PROTECTIONS, help="take this protection out"
    )
    return parser.parse_args()


def main():
    args, started = parse_arguments(), time.monotonic()
    total, stories, seed = Counter(), [], args.seed - 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for seed, (counts, failure) in run_seeds(args):
            total.update(counts)
            if failure:
                print(f"Seed {seed} fails. {failure[0]}", flush=True)
                stories.append(failure[1])
            late = time.monotonic() > started + args.seconds
            if late or total["grants"] >= args.grants or len(stories) >= args.failures:
                break
    except KeyboardInterrupt:
        print("Stopped.")
    print(f"Seeds {args.seed} to {seed}, in {time.monotonic() - started:.0f} s")
    total["seeds that failed"] = len(stories)
    total["faults"] = sum(count for name, count in total.items() if name.startswith("fault: "))
    for name, count in sorted(total.items()):
        print(f"{count:>12,}  {name}")
    return stories[0] if stories else None
