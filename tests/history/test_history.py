"""What went wrong and what was contended: from the event to the command and the admin."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from django.core.cache import cache
from django.utils import timezone
from django.utils.html import escape

from django_redislock import (
    HolderInfo,
    InvalidLock,
    LockBusy,
    distributed_lock,
    force_release,
    get_lock,
    list_events,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.operations.names import spell
from django_redislock.utils.text import printable

from ..support.children import program_environment
from ..support.databases import stores
from ..support.locks import SHORT_TTL, is_free, waiters
from ..support.operations import (
    CLUSTER,
    LOCKS,
    ODD_NAMES,
    let_go,
    make_staff,
    redislock,
    redislock_json,
)
from ..support.waiting import wait_until

HERE = socket.gethostname(), os.getpid()


@distributed_lock("order:{pk}", wait=0.05)
def pay(pk):
    pass


@distributed_lock("order:{pk}", wait=0)
def try_to_pay(pk):
    pass


@distributed_lock("order:{pk}", wait=60)
async def pay_in_turn(pk):
    pass


@distributed_lock("nightly", on_busy="skip")
def nightly():
    pass


def events(kind):
    return [event for event in list_events() if event.kind == kind]


def refused(function, *args):
    with pytest.raises(LockBusy):
        function(*args)


@pytest.fixture
def viewer(db, client):
    client.force_login(make_staff("viewer", "view_lock"))
    return client


def test_a_forced_release_and_the_loss_that_follows(any_backend, take):
    lease = take("a")
    force_release("a", by="ada")
    assert let_go(lease) == "lost"
    wait_until(lambda: events("lost"))
    [lost], [forced] = events("lost"), events("forced")
    for event in (lost, forced):
        assert (event.name, event.host, event.pid) == ("a", *HERE)
        assert event.label == "tests.support.operators.take"
        assert abs(timezone.now() - event.time) < timedelta(minutes=1)
    assert forced.by == "ada"


def test_a_wait_that_ran_out_and_a_skipped_run(any_backend, take):
    take("order:7"), take("nightly")
    refused(pay, 7)
    refused(try_to_pay, 7)
    nightly()
    skipped, timeout = list_events()
    assert (timeout.kind, timeout.name, timeout.key) == ("timeout", "order:7", "order:{pk}")
    assert (timeout.host, timeout.pid, timeout.label) == (*HERE, f"{__name__}.pay")
    assert timeout.seconds >= 0.04
    assert (skipped.kind, skipped.label) == ("skipped", f"{__name__}.nightly")
    assert skipped.holder == str(get_lock("nightly").holders[0])


def test_taking_over_from_a_dead_holder_is_recorded_and_logged(deployment, holder, caplog):
    child = holder("a", ttl=SHORT_TTL)
    child.kill()
    distributed_lock("a", wait=60).acquire().release()
    [event] = wait_until(lambda: events("expired"))
    assert (event.name, event.pid, event.label) == ("a", child.pid, "tests.support.jobs.hold")
    pid = f"(pid {child.pid})"
    [warning] = wait_until(lambda: [one for one in caplog.records if pid in one.getMessage()])
    assert (warning.levelname, "expired" in warning.getMessage()) == ("WARNING", True)


def hold_many(parent, count):
    leases = [distributed_lock(f"job:{number}", ttl=SHORT_TTL).acquire() for number in range(count)]
    parent.send(len(leases))
    parent.recv()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", *stores("sqlite", "postgresql")])
def test_a_dead_holders_end_is_there_when_someone_looks(store, request, spawn, viewer):
    """Nothing else touches the locks. One script reports only 20 expiries, so there are more."""
    if store == "redis":
        request.getfixturevalue("server")
    else:
        request.getfixturevalue("use_database")(store)
    child = spawn(hold_many, 30)
    child.recv()
    child.kill()
    wait_until(lambda: len(events("expired")) == 30, pause=0.2)
    assert {event.pid for event in events("expired")} == {child.pid}
    assert "It died or stalled" in redislock("history", "job:7")
    assert "It died or stalled" in viewer.get(f"{LOCKS}detail/?name=job:7").text
    assert len(events("expired")) == 30


def test_a_search_takes_a_process_id_whole(viewer):
    holder = HolderInfo("id", "worker", 1402, "import")
    history = get_backend().history
    history.record_skip("nightly", "report", "nightly", holder)
    history.record_forced_release("nightly", holder, by=None)
    wait_until(history.flush)

    def found(query):
        return len(viewer.get(f"{LOCKS}history/", {"q": query}).context["events"])

    assert found("1402") == found("import worker") == 2
    assert found("worker 140") == found("worker 402") == 0


def test_looking_at_a_dead_holders_lock_does_not_hide_its_end(server, holder):
    holder("a", ttl=0.5).kill()
    wait_until(lambda: not get_lock("a"))
    assert is_free()
    assert [event.kind for event in list_events("a")] == ["expired"]


def test_a_min_hold_ends_quietly_and_an_unused_hand_over_does_not(server):
    distributed_lock("resting", min_hold=0.2)(lambda: None)()
    distributed_lock("moving").acquire().hand_over(within=0.2)
    wait_until(lambda: is_free("resting") and is_free("moving"))
    assert [(one.name, one.kind, one.in_transit) for one in list_events()] == [
        ("moving", "expired", True)
    ]
    assert "didn't resume it in time" in redislock("history")


def test_a_flush_empties_the_history_and_is_its_first_event(server, take, holder):
    lease, _ = take("order:1"), holder("b")
    refused(pay, 1)
    assert [event.kind for event in list_events()] == ["timeout"]
    cache.clear()
    assert is_free("c")
    [event] = wait_until(list_events)
    assert (event.kind, event.name, event.server) == ("forgot", None, f"127.0.0.1:{server.port}")
    assert "had lost track of its locks" in redislock("history")
    assert (list_events("order:*"), let_go(lease)) == ([], "released")


@pytest.mark.parametrize("deployment", [CLUSTER], indirect=True)
def test_a_node_that_forgets_is_not_an_event_for_each_of_its_shards(deployment, take):
    leases = [take(f"order:{number}") for number in range(40)]
    for primary in deployment:
        primary.client.flushall()
    for lease in leases:
        lease.check()
    wait_until(lambda: len({event.server for event in events("forgot")}) == 3)
    assert len(events("forgot")) <= 6


def test_a_loss_in_an_outage_is_recorded_after_it(proxy, take):
    lease = take("a", ttl=0.3)
    proxy.cut()
    wait_until(lambda: lease.lost)
    get_backend().history.flush()
    proxy.mend()
    assert [event.name for event in wait_until(lambda: events("lost"))] == ["a"]


def test_a_store_that_hangs_or_fails_holds_up_no_caller(server, take, monkeypatch, caplog):
    hanging, go_on = threading.Event(), threading.Event()

    def hang(*args):
        hanging.set()
        go_on.wait(60)
        raise ValueError

    monkeypatch.setattr("django_redislock.backends.redis.history.RedisHistory.add_events", hang)
    take("order:1")
    refused(pay, 1)
    assert hanging.wait(20)
    refused(pay, 1)
    pay(2)
    monkeypatch.undo()
    go_on.set()
    assert len(wait_until(list_events)) == 1
    assert "Writing the history of locks failed." in caplog.text


SKIPS_AND_EXITS = """
import django; django.setup()
from django_redislock import distributed_lock
for name in "ab":
    distributed_lock(name, on_busy="skip")(lambda: None)()
"""


@pytest.mark.slow
def test_a_process_that_exits_at_once_is_recorded(server, take):
    take("a"), take("b")
    subprocess.run([sys.executable, "-c", SKIPS_AND_EXITS], env=program_environment(), check=True)
    assert [event.name for event in events("skipped")] == ["b", "a"]


def test_a_free_lock_leaves_no_trace(server):
    before = set(threading.enumerate())
    for pk in range(20):
        pay(pk)
    assert (list_events(), redislock_json("contention")) == ([], [])
    assert server.client.keys() == [b"lock:"]
    assert "redislock-history" not in [one.name for one in set(threading.enumerate()) - before]


def test_history_0_keeps_nothing(server, use_redis, take, viewer):
    use_redis(server.url, {"HISTORY": 0})
    take("order:1")
    refused(pay, 1)
    for subcommand in ("history", "contention"):
        assert "since its HISTORY is 0" in redislock(subcommand)
    for page in ("history/", "contention/", "detail/?name=order:1", "detail/?name=free"):
        text = viewer.get(LOCKS + page).text
        assert "since its HISTORY is 0" in text
        assert "No events" not in text
        assert "no caller had to wait" not in text
    assert not server.client.keys("*history*")


def test_it_needs_only_the_keys_of_locks_and_is_not_listed_as_one(server, use_redis, take):
    rules = "on >secret ~lock:* resetchannels &lock:* +@all -@dangerous +info"
    server.client.execute_command("ACL", "SETUSER", "app", *rules.split())
    use_redis(server.url.replace("//", "//app:secret@"))
    take("order:1")
    refused(pay, 1)
    assert (len(list_events()), len(redislock_json("contention"))) == (1, 1)
    assert "test_it_needs_only" in redislock("show", "order:1", "--stack")
    assert [lock.name for lock in list_locks()] == ["order:1"]
    assert all(server.client.ttl(key) > 6 * 86_400 for key in server.client.keys("*history*"))


def test_patterns_ages_and_mistakes(take):
    for name in ("order:1", "order:[2]", "other"):
        take(name)
        force_release(name)

    def names(*args, **options):
        return [event.name for event in list_events(*args, **options) if event.kind == "forced"]

    assert names("order:*", since=timedelta(hours=12)) == ["order:[2]", "order:1"]
    assert names("order:[2]", since=timezone.now() - timedelta(hours=1)) == ["order:[2]"]
    assert names(since=0) == names(since=timezone.now()) == []
    with pytest.raises(InvalidLock, match="since must be a number of seconds or a timedelta"):
        list_events(since="12h")
    with pytest.raises(InvalidLock, match="pattern must be text"):
        list_events(None)


def test_the_command_and_the_admin_show_events(server, take, viewer):
    lease, _ = take("order:1"), take("nightly")
    refused(pay, 1)
    nightly()
    [event] = redislock_json("history", "order:*", "--since", "12h")
    assert " ".join(event) == (
        "time kind name host pid label key seconds holder by server in_transit count"
    )
    head, row = redislock("history", "order:*").splitlines()
    assert row[head.index("WHAT HAPPENED") :].startswith("It gave up after waiting")
    assert "It gave up after waiting" in redislock("show", "order:1")
    assert redislock_json("show", "order:1")["events"] == [event]
    assert redislock("history", "nothing") == "No events were recorded.\n"

    def kinds(page="history", **query):
        rows = viewer.get(f"{LOCKS}{page}/", query).context["events"]
        return [row["kind"] for row in rows if row["kind"] != "forgot"]

    assert kinds() == kinds(q=os.getpid()) == ["skipped", "timeout"]
    assert kinds(q="ORDER:*") == kinds(q="history.pay") == kinds(kind="timeout") == ["timeout"]
    assert kinds(q="order nightly") == []
    let_go(lease)
    assert kinds("detail", name="order:1") == kinds(name="order:1") == ["timeout"]


def test_contention_is_counted_by_key_and_ranked(deployment, take, threads, viewer):
    lease, _, _ = take("order:1"), take("order:2"), take("nightly")
    nightly()
    refused(pay, 1)
    refused(try_to_pay, 2)
    waiter = threads.submit(asyncio.run, pay_in_turn(1))
    wait_until(lambda: waiters("order:1") and get_lock("order:1").queue[0].waiting_for > 0.2)
    let_go(lease)
    waiter.result()
    pay(3)
    orders, other = redislock_json("contention", "--since", "12h")
    assert (orders["key"], orders["waited"], orders["turned_away"]) == ("order:{pk}", 1, 2)
    assert 0.05 < orders["longest_wait"] <= orders["total_wait"] - 0.04
    assert sum(hour["turned_away"] for hour in orders["hours"]) == 2
    assert (other["key"], other["turned_away"], other["total_wait"]) == ("nightly", 1, 0)
    assert redislock("contention").splitlines()[1].split()[:3] == ["order:{pk}", "1", "2"]
    page = viewer.get(f"{LOCKS}contention/").context
    assert [row["figures"][:2] for row in page["rows"]] == [("1", "2"), ("0", "1")]
    assert sum(int(bar.figures[1]) for bar in page["chart"].bars) == 3


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_odd_names_and_operators_stay_text(viewer, take, name):
    take(name)
    refused(distributed_lock(name + "{suffix}", wait=0)(lambda suffix: None), "")
    force_release(name, by=name)
    assert {event.name for event in list_events()} == {name}
    for text in (redislock("history", "--", spell(name)), redislock("contention")):
        assert text.replace("\n", "").isprintable()
        assert len(text.splitlines()) > 1
    pages = [viewer.get(f"{LOCKS}{page}/").text for page in ("history", "contention")]
    assert escape(spell(name)) in pages[0]
    assert escape(printable(name)) in pages[1]
    assert "<img src=x" not in "".join(pages)
