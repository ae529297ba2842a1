"""What each backend's history keeps, and what it drops."""

import time
from collections import Counter
from dataclasses import replace

import pytest

from django_redislock import HolderInfo, list_events
from django_redislock.backends import get_backend
from django_redislock.contract.messages import Terms
from django_redislock.history import retention
from django_redislock.history.store import HOUR, Tally
from django_redislock.operations.contention import list_contention

from ..support.operations import ODD_NAMES

DAY = 24 * HOUR
ID = "0123456789abcdef" * 2


def terms(key):
    return Terms("exclusive", 30, "view", key=key)


@pytest.fixture
def history(any_backend):
    return get_backend().history


@pytest.fixture
def store(history):
    return history.store


@pytest.fixture
def flush(history):
    """Unlike the backend's own flush, it waits however long that takes."""

    def flush():
        while not history.flush():
            pass

    return flush


def test_an_event_is_stored_once_and_can_be_removed(store):
    other = ID[::-1]
    assert store.add_events("lost", {ID: "first"}) == 1
    assert store.add_events("lost", {ID: "second", other: "third"}) == 2
    assert (store.events("lost"), store.events("forced")) == ({ID: "first", other: "third"}, {})
    store.remove_events("lost", [ID, ID[1:] + "0"])
    assert store.events("lost") == {other: "third"}


def test_tallies_add_up(store):
    first, other = Tally(HOUR, "é 🔒 {pk}", 1, 2**40, 0.5, 0.5), Tally(HOUR, "É 🔒 {pk}", 1)
    assert store.add_tallies("key", [first]) == 1
    assert store.add_tallies("key", [replace(first, total_wait=9, longest_wait=9), other]) == 2
    assert store.add_tallies("key", [first]) == 2
    store.remove_tallies("key", [other.id])
    assert store.tallies("key") == [Tally(HOUR, first.key, 3, 3 * 2**40, 10, 9)]
    named = [replace(first, name=name) for name in ODD_NAMES]
    assert store.add_tallies("name", named) == len(named)
    assert {one.name for one in store.tallies("name")} == set(ODD_NAMES)
    assert len(store.tallies("key")) == 1


def test_a_storm_pushes_out_only_its_own_events(history, store, flush, monkeypatch):
    monkeypatch.setattr(retention, "MOST_EVENTS", 20)
    history.record_loss("order:1", terms("order:{pk}"), 1)
    history.record_busy("report", terms("report"), 1, None)
    for second in range(6):
        for number in range(500):
            history.record_busy(f"order:{second}-{number}", terms("order:{pk}"), 1, None)
        flush()
    kept = Counter((event.kind, event.key) for event in list_events())
    assert 15 <= kept.pop(("timeout", "order:{pk}")) <= 19
    assert kept == {("lost", "order:{pk}"): 1, ("timeout", "report"): 1}
    assert list_events()[0].name.startswith("order:5-")
    assert list_contention(using="default")[0].total.turned_away == 3000


def test_repeats_are_counted_in_few_events(history, flush):
    for _ in range(1000):
        history.record_skip("nightly", "command nightly", "nightly", None)
    flush()
    assert sum(event.count for event in list_events()) == 1000
    assert len(list_events()) < 20


def test_keys_without_bound_leave_the_contended_ones(history, store, flush, monkeypatch):
    monkeypatch.setattr(retention, "MOST_TALLIES", 20)
    store.add_tallies("key", [Tally(int(time.time()) // HOUR * HOUR - 5 * HOUR, "last night", 1)])
    for number in range(100):
        history.record_wait(terms(f"order:{number}"), 1, name=f"order:{number}")
        history.record_wait(terms("hot"), 1, name="hot")
    flush()
    keys = {
        one.subject.title: one.total.waited for one in list_contention(using="default", since=DAY)
    }
    assert len(store.tallies("key")) <= 20
    assert (keys["hot"], keys["last night"]) == (100, 1)


def test_names_without_bound_leave_the_totals_and_the_busiest(history, store, flush, monkeypatch):
    monkeypatch.setattr(retention, "MOST_TALLIES", 20)
    history.record_busy("nightly", terms("report"), 0, None)
    for second in range(4):
        for number in range(100):
            history.record_busy("order:7", terms("pay"), 0, None)
            history.record_busy(f"order:{second}x{number}", terms("pay"), 0, None)
        flush()
    orders, nightly = list_contention(using="default")
    assert (orders.subject.title, orders.total.callers) == ("order:*", 800)
    assert orders.names.most_common(1) == [("order:7", 400)]
    assert nightly.subject.name == "nightly"
    assert len(store.tallies("name")) <= 20


def test_what_is_older_than_the_setting_goes(history, store, flush):
    hour = int(time.time()) // HOUR * HOUR
    store.add_tallies("key", [Tally(hour - days * DAY, f"{days} days", 1) for days in (6, 8)])
    assert [one.subject.title for one in list_contention(using="default")] == ["6 days"]
    for days in (8, 6):
        history.record_expiry(f"{days} days", HolderInfo("id", expires_in=-days * DAY))
    history.record_wait(terms("now"), 1, name="now")
    flush()
    assert [event.name for event in list_events()] == ["6 days"]
    assert list_events(since=5 * DAY) == []
    assert (len(store.events("expired")), len(store.tallies("key"))) == (1, 2)
