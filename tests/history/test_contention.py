"""Which row a busy caller counts in, and what the row is called."""

import pytest

from django_redislock import distributed_lock, list_events
from django_redislock.backends import get_backend
from django_redislock.contract.messages import Terms
from django_redislock.operations.contention import list_contention

from ..support.children import OtherRelease
from ..support.databases import stores
from ..support.locks import waiters
from ..support.operations import (
    LOCKS,
    let_go,
    make_staff,
    record_a_storm,
    redislock,
    redislock_json,
)
from ..support.releases import release
from ..support.waiting import wait_until
from .callers import time_out, time_out_twice_and_read


def rows_for(names_by_key):
    history = get_backend().history
    for key, names in names_by_key.items():
        for name in names:
            history.record_busy(name, Terms("exclusive", 30, "view", key=key), 1, None)
    wait_until(history.flush)
    return {row.subject.title: row.total.callers for row in list_contention(using="default")}


@pytest.mark.parametrize(
    ("names_by_key", "rows"),
    [
        ({"f": ["nightly"], "g": ["nightly"], "h": ["nightly"]}, {"nightly": 3}),
        ({"f": ["order:1", "order:12"], "g": ["order:3", "order:4"]}, {"order:*": 4}),
        ({"f": ["user:ada:mail", "user:alan:mail"]}, {"user:*:mail": 2}),
        ({"f": ["acme:nightly", "apex:nightly"]}, {"*:nightly": 2}),
        ({"f": ["7", "8"]}, {"f": 2}),
        ({"f": list("abcdefghijklmnopqrstuvwxyz")}, {"f": 26}),
        ({"f": ["nightly", "order:1", "order:2"], "g": ["nightly"]}, {"nightly": 2, "order:*": 2}),
        ({"order:{pk}": ["order:1"]}, {"order:{pk}": 1}),
    ],
)
def test_a_row_is_called_after_its_locks(names_by_key, rows):
    assert rows_for(names_by_key) == rows


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("order:{pk}", ["order:1", "order:2"]),
        ("order:{pk}", ["acme:order:1", "apex:order:2"]),
        ("account:{a}, account:{b}:x", ["account:1", "account:2:x"]),
        ("f", ['a "b" [c]\\ 1', 'a "b" [c]\\ 2']),
        ("shop.pay", ["7", "8"]),
    ],
)
def test_a_rows_history_has_its_events_and_no_others(client, key, names):
    client.force_login(make_staff("viewer", "view_lock"))
    rows_for({key: names, "g": ["other"]})
    row = client.get(f"{LOCKS}contention/").context["rows"][0]
    assert len(client.get(row["history_url"]).context["events"]) == len(names)


def test_a_caller_that_waited_counts_for_the_name_that_kept_it_out(take, threads):
    lease = take("nightly")
    waiter = threads.submit(distributed_lock(["free", "nightly"], wait=60)(lambda: None))
    wait_until(lambda: waiters("nightly"))
    let_go(lease)
    waiter.result()
    [row] = redislock_json("contention")
    assert (row["key"], row["waited"], row["names"]) == ("nightly", 1, {"nightly": 1})


def test_the_command_takes_a_period_and_a_pattern():
    record_a_storm("order:7", hours_ago=30)
    rows_for({"pay": ["cart:1", "cart:2", "cart:2"]})

    def titles(*words):
        return [row["key"] for row in redislock_json("contention", *words)]

    assert titles() == titles("cart:2") == titles("pay") == ["cart:*"]
    assert titles("--since", "2d") == ["order:7", "cart:*"]
    assert titles("order:*", "--since", "2d") == ["order:7"]
    assert redislock("contention").endswith("  cart:2 (2), cart:1 (1)\n")
    assert redislock("contention", "order:*") == "No contended locks match.\n"


@pytest.mark.django_db
@pytest.mark.parametrize("period", ["1m", "90m", "7d", "52w", "9" * 400])
def test_the_chart_has_every_caller_of_any_period(client, period):
    client.force_login(make_staff("viewer", "view_lock"))
    record_a_storm("now", hours_ago=0)
    record_a_storm("last week", hours_ago=7 * 24 - 0.1)
    page = client.get(f"{LOCKS}contention/", {"since": period}).context
    bars = page["chart"].bars
    assert len(bars) <= 60
    assert sum(int(bar.figures.turned_away) for bar in bars) == 500 * len(page["rows"])


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", *stores("sqlite", "postgresql")])
def test_it_shares_its_history_with_the_previous_release(store, request, settings, take, cleanup):
    databases = {}
    if store == "redis":
        request.getfixturevalue("server")
    else:
        request.getfixturevalue("use_database")(store)
        databases["locks"] = settings.LOCK_DATABASE
    take("order:7")
    child = OtherRelease(release("0.3"), time_out_twice_and_read, databases)
    cleanup.callback(child.kill)
    child.recv()
    [row] = redislock_json("contention")
    assert (row["key"], row["turned_away"], row["names"]) == ("order:{pk}", 1, {})
    assert [(event.kind, event.pid) for event in list_events()] == [("timeout", child.pid)]
    time_out()
    seen_by_the_child = child.ask()
    assert {key for key, _ in seen_by_the_child} == {"order:{pk}"}
    assert sum(callers for _, callers in seen_by_the_child) == 3
    [row] = redislock_json("contention")
    assert (row["turned_away"], row["names"]) == (3, {"order:7": 1})
