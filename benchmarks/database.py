"""What the write guard and fenced=True cost, beside the same database work without them."""

import argparse
import contextlib
import inspect
import statistics
import time
from unittest import mock

from tests.support import child_setup  # noqa: F401

# isort: split
from django.core.cache import cache
from django.db import connection, transaction
from django.test import override_settings

from django_redislock import distributed_lock
from tests.app.models import Account
from tests.support.databases import KINDS, with_tables
from tests.support.postgres import default_database
from tests.support.servers import RedisServer


def read():
    Account.objects.filter(pk=1).exists()


def write():
    Account.objects.filter(pk=1).update(balance=time.monotonic_ns() % 10**9)


write_in_a_transaction = transaction.atomic(write)


@contextlib.contextmanager
def plain_django():
    """The connection as it would be without this package."""
    own_exit = inspect.unwrap(transaction.Atomic.__exit__)
    with (
        default_database(connection.settings_dict) as plain,
        mock.patch.object(transaction.Atomic, "__exit__", own_exit),
    ):
        plain.redislock_guard = type("NoGuard", (), {"start_afresh": lambda self: None})()
        yield


AROUND_MANY = {
    "plain Django": plain_django,
    "outside any scope": contextlib.nullcontext,
    "in a scope": lambda: distributed_lock("a"),
    "in a fenced scope": lambda: distributed_lock("a", fenced=True),
}
AROUND_EACH = {
    "cache.lock()": lambda: cache.lock("a", timeout=30),
    "a scope": lambda: distributed_lock("a"),
    "a fenced scope": lambda: distributed_lock("a", fenced=True),
}


def time_each(work, count):
    work()
    started = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - started) / count * 1e6


def under_one_lock(work):
    def measure(around, count):
        with around():
            return time_each(work, count)

    return AROUND_MANY, measure


def under_a_lock_each(outer, work):
    def measure(lock, count):
        def locked():
            with outer(), lock():
                work()

        return time_each(locked, count)

    return AROUND_EACH, measure


MEASURES = {
    "A read": under_one_lock(read),
    "A write in autocommit": under_one_lock(write),
    "A transaction with one write": under_one_lock(write_in_a_transaction),
    "A lock around that transaction": under_a_lock_each(
        contextlib.nullcontext, write_in_a_transaction
    ),
    "A lock inside that transaction": under_a_lock_each(transaction.atomic, write),
}


def report(rounds, count):
    Account.objects.create(pk=1)
    for title, (contenders, measure) in MEASURES.items():
        times = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, contender in contenders.items():
                times[name].append(measure(contender, count))
        print(f"  {title}")
        baseline = next(iter(times.values()))
        for name, each in times.items():
            ratio = statistics.median(
                ours / theirs for ours, theirs in zip(each, baseline, strict=True)
            )
            print(f"    {name:<18} {statistics.median(each):>6.0f} µs {ratio:>6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.database", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--count", type=int, default=100, help="operations in each round")
    args = parser.parse_args()
    print("Medians of interleaved rounds, and ratios to the first line. Commits skip fsync.")
    with RedisServer() as server, override_settings(CACHES=server.caches, REDISLOCK={}):
        for kind in args.only:
            print(kind)
            with with_tables(kind) as entry, default_database(entry):
                report(args.rounds, args.count)
