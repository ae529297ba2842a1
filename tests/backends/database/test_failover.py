"""Real promotions of a standby that lacks the latest writes."""

import contextlib
import time

import pytest

from django_redislock import LockBusy, LockLost, LockUnavailable, distributed_lock, get_lock, resume
from django_redislock.backends import get_backend
from django_redislock.backends.database.sql import EPOCH, TABLE
from django_redislock.contract.messages import GRACE

from ...support.databases import LOCK_TABLES, stores
from ...support.jobs import start_holder
from ...support.locks import is_free
from ...support.mariadb import Replica, mariadb
from ...support.postgres import Postgres, Standby, connect, create_tables
from ...support.proxy import Proxy
from ...support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def start_pair(cleanup, use_database, django_db_blocker):
    """A primary and its standby, and the address that leads to one of them."""

    def start(kind):
        if kind == "postgresql":
            entry = cleanup.enter_context(Postgres()).entry
        else:
            entry = cleanup.enter_context(mariadb("--log-bin=log", "--server-id=1"))
        with django_db_blocker.unblock():
            create_tables(entry, *LOCK_TABLES)
        standby = cleanup.enter_context((Standby if kind == "postgresql" else Replica)(entry))
        address = cleanup.enter_context(Proxy(entry["PORT"]))
        use_database({**entry, "PORT": address.port})
        assert is_free("first")
        return standby, address

    return start


def fail_over(standby, address):
    address.cut()
    standby.promote()
    address.target_port = standby.port
    address.mend()


def take_until_it_answers(name):
    """Whether it was granted. The first tries may meet connections to the old server."""

    def answer():
        with contextlib.suppress(LockUnavailable):
            return [is_free(name)]

    return wait_until(answer)[0]


def work_on(parent, token):
    with resume(token):
        parent.send("resumed")
        parent.recv()
    return "released"


def hand_over(parent):
    with distributed_lock("handed over", wait=0) as lease:
        token = lease.hand_over(within=600)
    return token


@pytest.mark.timing  # holders have the grace, under 3 s, to come back
@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_holders_put_their_locks_back_and_nothing_else_comes_back(start_pair, kind, spawn):
    standby, address = start_pair(kind)
    kept = start_holder(spawn, "kept", {"ttl": 600})
    released = start_holder(spawn, "released", {"ttl": 600})
    token = spawn(hand_over).recv()
    standby.catch_up()
    standby.disconnect()

    assert released.ask() == "released"
    forgotten = start_holder(spawn, "forgotten", {"ttl": 600})
    adopter = spawn(work_on, token)
    assert adopter.recv() == "resumed"
    with distributed_lock("rested", min_hold=600):
        pass
    fail_over(standby, address)

    assert not take_until_it_answers("forgotten")
    assert not is_free("kept")
    assert not is_free("rested")
    assert is_free("released")
    with pytest.raises(LockLost), resume(token):
        pass
    assert [child.ask() for child in (kept, forgotten, adopter)] == ["released"] * 3
    with distributed_lock("forgotten", wait=0) as lease:
        assert lease.fence > forgotten.grant["fence"]
    assert "forgot" in [event.kind for event in get_backend().history.events(60)]


def test_a_holder_that_misses_the_pause_is_told(start_pair, spawn):
    standby, address = start_pair("postgresql")
    standby.catch_up()
    standby.disconnect()
    holder = start_holder(spawn, "a", {"ttl": 600})
    holder.freeze()
    fail_over(standby, address)
    assert take_until_it_answers("a")
    holder.thaw()
    assert holder.ask() == "lost"


@pytest.mark.parametrize("kind", stores("postgresql"))
def test_a_holder_outlasts_an_outage_that_empties_the_tables(kind, cleanup, use_database, spawn):
    entry = use_database(kind)
    with Proxy(entry["PORT"]) as address:
        use_database({**entry, "PORT": address.port})
        holder = start_holder(spawn, "a", {"ttl": 600})
    with connect(entry["PORT"]) as connection:
        connection.execute(f"TRUNCATE {TABLE}, {EPOCH}")
    time.sleep(GRACE + 0.5)  # the outage
    cleanup.enter_context(Proxy(entry["PORT"], port=address.port))
    assert holder.ask() == "released"


def test_a_hand_over_from_before_a_failover_is_not_trusted(start_pair, spawn):
    """A task's mark is one. Its task may have run, and a request must not be merged into it."""

    def is_restored():
        with pytest.raises(LockBusy) as caught:
            distributed_lock("handed over", wait=0).acquire()
        return caught.value.holder.restored

    standby, address = start_pair("postgresql")
    token = spawn(hand_over).recv()
    assert not is_restored()
    standby.catch_up()
    standby.disconnect()
    with resume(token):
        pass
    fail_over(standby, address)
    take_until_it_answers("another")
    assert is_restored()


def take_one_each_second(parent):
    while not parent.poll(1):
        with contextlib.suppress(LockBusy, LockUnavailable), distributed_lock("tick", wait=0):
            pass
        parent.send("ticked")


def test_a_process_follows_the_address_while_the_old_primary_stays_up(start_pair, spawn):
    standby, address = start_pair("postgresql")
    ticker = spawn(take_one_each_second)
    ticker.recv()
    standby.catch_up()
    standby.disconnect()
    standby.promote()
    address.target_port = standby.port  # the connections that are open stay as they are

    def fence():
        return standby.query("SELECT MAX(fence) FROM django_redislock_lockrow")

    before = fence()
    for _ in range(10):
        ticker.recv()
        if fence() != before:
            break
    assert fence() != before


def test_no_session_is_left_behind_while_the_synchronous_standby_is_away(
    cleanup, use_database, django_db_blocker
):
    server = cleanup.enter_context(Postgres())
    with django_db_blocker.unblock():
        create_tables(server.entry, *LOCK_TABLES)
    use_database(server.entry, HISTORY=0)
    assert is_free()

    def waiting():
        return set(server.query("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))

    server.configure("synchronous_standby_names", "away")
    with pytest.raises(LockUnavailable, match="did not answer"):
        distributed_lock("b", wait=0).acquire()
    wait_until(lambda: not waiting(), pause=0.05)
    server.configure("synchronous_standby_names", "")
    wait_until(lambda: get_lock("b") is None)
