"""The lock on each backend, beside django-pglock. The databases wait for the disk."""

import argparse
import contextlib
import functools
import statistics
import time

from tests.support import child_setup  # noqa: F401

# isort: split
from django.db import connections

from django_redislock import distributed_lock
from tests.support.children import Child
from tests.support.databases import LOCK_TABLES, database_settings, sqlite
from tests.support.mariadb import mariadb
from tests.support.postgres import Postgres, connect, create_tables, default_database, pgbouncer
from tests.support.servers import RedisServer

from .jobs import pass_down_a_queue

REDIS, POSTGRESQL, PGLOCK = "Redis", "PostgreSQL", "django-pglock"


def serve(parent, contender):
    """Run each job that the parent sends, with that contender's lock."""
    with contextlib.ExitStack() as stack:
        lock = functools.partial(distributed_lock, wait=60)
        if contender == PGLOCK:
            stack.enter_context(default_database(connections.settings["locks"]))
            import pglock

            lock = pglock.advisory
        while True:
            job, *args = parent.recv()
            parent.send(job(lock, *args))


def take_and_free(lock, names):
    started = time.perf_counter()
    for name in names:
        with lock(name):
            pass
    return (time.perf_counter() - started) / len(names) * 1e6


def contend(lock, seconds):
    """The waits of a process that holds one lock for 1 ms, again and again."""
    waits, end = [], time.perf_counter() + seconds
    while (asked := time.perf_counter()) < end:
        with lock("contended"):
            waits.append(time.perf_counter() - asked)
            time.sleep(0.001)
    return waits


def take_a_list(lock, names):
    started = time.perf_counter()
    with lock(names):
        pass
    return (time.perf_counter() - started) / len(names) * 1e6


def pass_down(lock, waiters):
    return pass_down_a_queue(None, waiters)


def count_connections(lock):
    """The most that a new process has, while it holds a lock for three seconds."""
    sql = "SELECT COUNT(*) FROM pg_stat_activity WHERE client_port > 0 AND backend_start > %s"
    with connect(connections.settings["locks"]["PORT"]) as admin:
        [since] = admin.execute("SELECT now()").fetchone()
        counts = []
        with lock("held", ttl=3):
            for _ in range(60):
                counts.append(admin.execute(sql, [since]).fetchone()[0])
                time.sleep(0.05)
    return max(counts)


def start_servers(stack):
    """Each contender's settings."""
    postgres = stack.enter_context(Postgres(fsync=True)).entry
    maria = stack.enter_context(mariadb(fsync=True))
    for entry in (postgres, maria):
        create_tables(entry, *LOCK_TABLES)
    return {
        REDIS: {"CACHES": stack.enter_context(RedisServer().grown_up()).caches, "REDISLOCK": {}},
        "SQLite": database_settings(stack.enter_context(sqlite())),
        POSTGRESQL: database_settings(postgres),
        "pgbouncer": database_settings(stack.enter_context(pgbouncer(postgres))),
        "MariaDB": database_settings(maria),
        PGLOCK: database_settings(postgres),
    }


def measure(children, name, prefix, count, seconds):
    first = children[0]
    if name == POSTGRESQL:
        yield "Connections of a holder", first.ask((count_connections,))
    first.ask((take_and_free, ["warm-up"]))
    yield "Take and free, µs", first.ask((take_and_free, ["a"] * count))
    names = [f"{prefix}:{n}" for n in range(count)]
    yield "Take and free a new name, µs", (alone := first.ask((take_and_free, names)))
    if name != PGLOCK:
        lists = [[f"{prefix}:list {k}:{n}" for n in range(1000)] for k in range(5)]
        in_a_list = statistics.mean(first.ask((take_a_list, names)) for names in lists)
        yield "A name in a list of 1,000, in % of a lock by itself", 100 * in_a_list / alone
        for waiters in (100, 1000):
            first.send((pass_down, waiters))
        few, many = first.recv(600), first.recv(600)
        yield "A grant with 1,000 waiters, in % of one with 100", 100 * many / few
    for child in children:
        child.ask((take_and_free, ["warm-up"]))
    for child in children:
        child.send((contend, seconds))
    waits = sorted(wait for child in children for wait in child.recv())
    yield f"{len(children)} processes on one lock, grants a second", len(waits) / seconds
    yield "Their p99 wait, ms", waits[int(len(waits) * 0.99)] * 1e3


def median_ratio(values, peers):
    if not peers:
        return ""
    return f"{statistics.median(a / b for a, b in zip(values, peers, strict=True)):.2f}"


def report(results):
    print("| Measure | Lock | Median | ÷ Redis | ÷ django-pglock |\n|---|---|--:|--:|--:|")
    for title, contenders in results.items():
        for name, values in contenders.items():
            ratios = [median_ratio(values, contenders.get(peer)) for peer in (REDIS, PGLOCK)]
            first = name == next(iter(contenders))
            cells = [title * first, name, f"{statistics.median(values):,.0f}", *ratios]
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backends", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--count", type=int, default=1000, help="locks in each round")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=2, help="of contention in each round")
    parser.add_argument("--only", nargs="+", help="these rows of the column Lock")
    args = parser.parse_args()
    results = {}
    with contextlib.ExitStack() as stack:
        contenders = start_servers(stack)
        contenders = {name: contenders[name] for name in args.only or contenders}
        for round_ in range(args.rounds):
            for name, their_settings in contenders.items():
                with contextlib.ExitStack() as running:
                    children = [Child(serve, name, **their_settings) for _ in range(args.processes)]
                    for child in children:
                        running.callback(child.kill)
                    for title, value in measure(
                        children, name, name + str(round_), args.count, args.seconds
                    ):
                        results.setdefault(title, {}).setdefault(name, []).append(value)
    report(results)
