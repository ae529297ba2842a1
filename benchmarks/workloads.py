"""Each workload yields (measure, contender, value), once for each round."""

import functools
import statistics
import time

from . import interfaces as rows
from . import jobs, patterns, server_cpu
from .backlog import backlog
from .contenders import ALL, CACHE_LOCK, FASTEST, OURS, REDIS_LOCK, RENEWING

UNCONTENDED = "Take and free, µs"
P99_WAIT = "8 processes: p99 wait, ms"
LONGEST_WAIT = "8 processes: longest wait, ms"
GRANTS = "8 processes: grants a second"


def _p99_ms(waits):
    return statistics.quantiles(waits, n=100, method="inclusive")[98] * 1000


def uncontended(bench, turns=500):
    children = {name: bench.start(jobs.take_and_free, name) for name in ALL}
    children["two bare PINGs"] = bench.start(jobs.ping_twice)
    for child in children.values():
        child.ask(turns // 4)
    for _ in range(3 * bench.rounds):
        for name, child in children.items():
            yield UNCONTENDED, name, child.ask(turns)
    for name in ALL:
        sent = _commands_sent(bench.server, lambda: children[name].ask(100))  # noqa: B023
        yield "Take and free, round trips", name, round(sent / 100)


def after_a_pause(bench):
    """A process of ours joins the roll call for such a lock, and leaves it again."""
    children = {name: bench.start(jobs.take_and_free, name) for name in FASTEST}
    for child in children.values():
        child.ask(10)
    for _ in range(2 * bench.rounds + 1):
        for name, child in children.items():
            time.sleep(1 / len(children))
            yield "Take and free after an idle second, µs", name, child.ask(1)


def interfaces(bench, turns=200):
    children = {name: bench.start(rows.time_rows, name) for name in FASTEST}
    for title, (_, locks) in rows.ROWS.items():
        if locks > 20 * turns:  # with a delay, each call of a peer would take seconds
            continue
        for round_ in range((3 if locks <= turns else 1) * bench.rounds + 1):
            for name, child in children.items():
                if (cost := child.ask((title, turns))) and round_:  # the first warms up
                    yield f"{title}, µs", name, cost


def contended(bench, seconds=1.5):
    teams = {name: [bench.start(jobs.contend, name) for _ in range(8)] for name in ALL}
    for round_ in range(bench.rounds + 1):
        for name, team in teams.items():
            start = time.monotonic() + 0.05
            for child in team:
                child.send((start, start + (seconds if round_ else 0.3)))
            waits, grants = zip(*(child.recv() for child in team), strict=True)
            if round_:  # the first warms up
                all_waits = [wait for each in waits for wait in each]
                yield P99_WAIT, name, _p99_ms(all_waits)
                yield LONGEST_WAIT, name, max(all_waits) * 1000
                yield GRANTS, name, sum(grants) / seconds
                fairness = sum(grants) ** 2 / (len(grants) * sum(n * n for n in grants))
                yield "8 processes: Jain's fairness index", name, fairness


def delayed(bench):
    port = bench.start(jobs.delay_traffic, bench.server.port, 0.0005).recv()
    bench.url = f"redis://127.0.0.1:{port}/0"
    few_turns = functools.partial(uncontended, turns=20), functools.partial(interfaces, turns=10)
    for workload in (*few_turns, after_a_pause, contended, tasks):
        with bench.alone() as own:
            for measure, name, value in workload(own):
                if "round trips" not in measure:
                    yield f"With 1 ms of network delay. {measure}", name, value


def evicting(bench, seconds=2):
    """The share of grants that remains while a stream of cache writes causes evictions."""
    client = bench.server.client
    team = [bench.start(jobs.contend, OURS) for _ in range(4)]

    def grants(policy, maxmemory):
        client.config_set("maxmemory-policy", policy)
        client.config_set("maxmemory", maxmemory)
        start = time.monotonic() + 0.05
        for child in team:
            child.send((start, start + seconds))
        while time.monotonic() < start + seconds:  # 20 MB a second, at most
            client.set(f":1:{time.monotonic_ns()}", b"x" * 20_000, ex=5)
            time.sleep(0.001)
        return sum(child.recv()[1] for child in team)

    grants("noeviction", 0)
    for _ in range(bench.rounds):
        for policy in ("volatile-lru", "allkeys-lru"):
            share = grants(policy, "4mb") / grants("noeviction", 0)
            yield f"Grants under {policy} eviction, against none", OURS, share


def waiting(bench, seconds=2):
    for _ in range(bench.rounds):
        for name in (OURS, CACHE_LOCK, REDIS_LOCK):
            with bench.alone() as own:
                own.start(jobs.wait_in_threads, name, 200).recv()
                time.sleep(1)
                yield "200 waiters: connections", name, len(bench.server.client.client_list()) - 1
                sent = _commands_sent(bench.server, lambda: time.sleep(seconds))
                yield "200 waiters: commands sent a second", name, sent / seconds


def holding(bench):
    for name in (OURS, RENEWING):
        count = 10_000 if name == OURS else 1000
        lost, threads, memory = bench.run(jobs.hold_many, name, count, 3)
        label = name if name == OURS else f"{name} (1,000 locks)"
        yield "10,000 locks held: lost", label, lost
        yield "10,000 locks held: threads", label, threads
        yield "10,000 locks held: Python bytes each", label, memory


def tasks(bench, seconds=1.5):
    for _ in range(bench.rounds):
        for name in FASTEST:
            waits, grants = bench.run(jobs.contend_in_tasks, name, 1000, 100, seconds)
            yield "1,000 tasks on 100 names: grants a second", name, grants / seconds
            yield "1,000 tasks on 100 names: p99 wait, ms", name, _p99_ms(waits)


def scaling(bench):
    def turn(own, others_held=0):
        child = own.start(jobs.take_and_free, OURS, others_held)
        return statistics.median(child.ask(1000) for _ in range(5))

    def with_locks(count):
        with bench.alone() as own:
            return turn(own, count)

    def with_keys(count):
        with bench.alone() as own:
            for start in range(0, count, 10_000):
                bench.server.client.mset({f":1:{n}": 1 for n in range(start, start + 10_000)})
            return turn(own)

    def with_waiters(count):
        return bench.run(jobs.pass_down_a_queue, count)

    for _ in range(min(bench.rounds, 3)):
        for what, cost, few in (
            ("waiters", with_waiters, 100),
            ("names in a lease's check()", functools.partial(bench.run, rows.time_checks), 1000),
            ("locks held", with_locks, 1000),
            ("cache keys", with_keys, 100_000),
        ):
            yield (
                f"Cost with {10 * few:,} {what}, against {few:,}",
                OURS,
                cost(10 * few) / cost(few),
            )


def _commands_sent(server, activity):
    """Those that clients send, without the calls that scripts make inside the server."""
    with server.client.monitor() as monitor:
        server.client.echo("start")
        activity()
        server.client.echo("end")
        while monitor.next_command()["command"] != "ECHO start":
            pass
        sent = 0
        while (command := monitor.next_command())["command"] != "ECHO end":
            sent += command["client_type"] != "lua"
    return sent


USUAL = (
    *patterns.ALL,
    server_cpu.server_cpu,
    uncontended,
    interfaces,
    after_a_pause,
    contended,
    tasks,
    delayed,
)
LARGE = (evicting, waiting, holding, scaling, backlog)
