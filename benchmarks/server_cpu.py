"""Redis's own CPU time for each kind of lock, and so the most that it can serve in a second.

Redis runs commands on one core, so that is a second of each primary divided by a lock's time.
"""

import time

from django_redislock.backends.redis import presence
from tests.support.deployments import Cluster
from tests.support.servers import RedisServer

from . import interfaces as rows
from . import jobs
from .contenders import CACHE_LOCK, OURS

ROWS = (
    "with",
    "Inside a transaction",
    "A busy lock with wait=0",
    "20 keys",
    "Take, hand over, resume and free",
    "min_hold, on a new name each time",
)


def take_each_as_if_alone(parent, contender):
    """Each lock joins and leaves the roll call, as one does that comes now and then."""
    presence.LINGER_FOR, presence.QUICK_RETURNS = 60, float("inf")
    jobs.take_and_free(parent, contender)


def _kinds(bench, contender, turns):
    """For each kind of lock, a function that takes some and returns how many."""
    alone = bench.start(take_each_as_if_alone, contender)
    in_a_loop = bench.start(rows.time_rows, contender)
    team = [bench.start(jobs.contend, contender) for _ in range(4)]

    def now_and_then():
        alone.ask(turns)
        return turns

    def row(title):
        in_a_loop.ask((title, turns))
        return max(int(turns / rows.ROWS[title][1]), 1)

    def contended():
        start = time.monotonic()
        for child in team:
            child.send((start, start + 0.5))
        return sum(len(child.recv()[0]) for child in team)

    return {
        "A lock now and then": now_and_then,
        "A contended grant": contended,
        **{title: lambda title=title: row(title) for title in ROWS},
    }


def _measure(bench, primaries, where, contenders, turns=400):
    def cpu():
        usages = [primary.client.info("cpu") for primary in primaries]
        return sum(usage["used_cpu_sys"] + usage["used_cpu_user"] for usage in usages)

    kinds = {name: _kinds(bench, name, turns) for name in contenders}
    for title in kinds[OURS]:
        for round_ in range(bench.rounds + 1):
            for name in contenders:
                before = cpu()
                count = kinds[name][title]()
                seconds = (cpu() - before) / count
                if round_:  # the first warms up
                    yield f"{where}. {title}: its CPU, µs", name, seconds * 1e6
                    yield f"{where}. {title}: most a second", name, len(primaries) / seconds


def server_cpu(bench):
    with bench.alone() as own:
        yield from _measure(own, [bench.server], "One server", (OURS, CACHE_LOCK))
    cluster = Cluster(
        lambda *config, port: bench.stack.enter_context(RedisServer(*config, port=port))
    )
    bench.url, bench.options = cluster.urls, cluster.options
    primaries = [primary.grown_up() for primary in cluster.primaries()]
    yield from _measure(bench, primaries, "A Cluster of three primaries with replicas", (OURS,))
