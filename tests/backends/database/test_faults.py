"""`DatabaseBackend` fails closed and on time, and goes on once the database does."""

import asyncio
import sqlite3
import time

import pytest

from django_redislock import LockLost, LockUnavailable, distributed_lock, get_lock, list_locks
from django_redislock.backends import get_backend
from django_redislock.backends.database.sql import TABLE
from django_redislock.contract.messages import Intent, Terms

from ...support.databases import LOCK_TABLES, stores
from ...support.jobs import start_holder
from ...support.locks import SHORT_TTL, is_free
from ...support.postgres import Postgres, connect, create_tables, pgbouncer
from ...support.proxy import Proxy
from ...support.servers import free_port
from ...support.waiting import wait_until

pytestmark = pytest.mark.slow
on_servers = pytest.mark.parametrize("kind", stores("postgresql", "mariadb"))
on_postgresql = pytest.mark.parametrize("kind", stores("postgresql"))

FEW_SECONDS = 6  # two tries of 2 s, on a busy machine


def assert_refused_in_time(match, take=lambda lock: lock.acquire(), wait=0.5):
    started = time.monotonic()
    with pytest.raises(LockUnavailable, match=match):
        take(distributed_lock("a", wait=wait))
    assert time.monotonic() - started < wait + FEW_SECONDS


def works_again():
    try:
        return is_free()
    except LockUnavailable:
        return False


@pytest.fixture
def proxy(kind, use_database, cleanup):
    entry = use_database(kind)
    proxy = cleanup.enter_context(Proxy(entry["PORT"]))
    plain = {"ssl_disabled": True} if kind == "mariadb" else {}  # so that it can see statements
    use_database({**entry, "PORT": proxy.port, "OPTIONS": plain})
    return proxy


@pytest.fixture
def admin(kind, use_database):
    with connect(use_database(kind)["PORT"]) as connection:
        yield connection


@on_servers
def test_a_database_that_is_down_is_reported_long_before_the_wait_ends(use_database, kind):
    use_database({**use_database(kind), "PORT": free_port()})
    with pytest.raises(LockUnavailable, match="'locks' can't be reached"):
        distributed_lock("a", wait=3600).acquire()
    with pytest.raises(LockUnavailable):
        list_locks()


@on_servers
@pytest.mark.parametrize("connected", [False, True])
def test_a_database_that_hangs(proxy, connected):
    if connected:
        assert is_free()
    proxy.stall()
    take = (
        (lambda lock: asyncio.run(lock.aacquire())) if connected else (lambda lock: lock.acquire())
    )
    assert_refused_in_time("did not answer", take)
    proxy.mend()
    wait_until(works_again)


@on_servers
def test_a_waiter_rides_out_a_stall(proxy, threads):
    assert is_free()
    proxy.stall()
    connections = len(proxy.connected_at)
    taking = threads.submit(distributed_lock("a", wait=60).acquire)
    wait_until(lambda: len(proxy.connected_at) > connections + 2, 30)
    proxy.mend()
    taking.result().release()


@on_servers
def test_a_holder_keeps_its_lock_when_its_connections_drop(proxy):
    with distributed_lock("a", ttl=3) as lease:
        proxy.cut()
        proxy.mend()
        wait_until(lambda: get_lock("a").holders[0].held_for > 3.1, pause=0.1)
        assert not lease.lost


@on_servers
def test_a_holder_that_is_cut_off_loses_its_lock_before_another_gets_it(
    proxy, kind, use_database, spawn
):
    holder = start_holder(spawn, "a", {"ttl": 1})
    use_database(kind)
    proxy.stall()
    with distributed_lock("a"):
        assert holder.ask() == "lost"


@on_servers
@pytest.mark.parametrize("statement", [b"INSERT INTO", b"tickets = '', holder"])
def test_a_lost_reply_changes_nothing(proxy, statement):
    proxy.lose_reply_to(statement)
    with distributed_lock("a", wait=0):
        assert len(get_lock("a").holders) == 1
    assert proxy.replies_lost
    assert is_free()


@on_postgresql
def test_a_take_that_arrives_after_its_release_does_nothing(admin, proxy):
    def sessions():
        return set(admin.execute("SELECT pid FROM pg_stat_activity WHERE client_port > 0"))

    others = sessions()
    assert is_free()
    ours = sessions() - others
    late = proxy.delay_request(b"old.tickets = ''")
    distributed_lock("a").acquire().release()
    assert late.is_caught()
    late.deliver()
    wait_until(lambda: not ours & sessions())  # it has been run, and its connection has closed
    assert list_locks() == []


@on_postgresql
def test_a_database_that_is_out_of_connections(admin, use_database, kind):
    admin.execute("CREATE ROLE limited LOGIN CONNECTION LIMIT 1 IN ROLE pg_read_all_data")
    admin.execute("GRANT pg_write_all_data TO limited")
    use_database({**use_database(kind), "USER": "limited"})
    with distributed_lock("held", ttl=SHORT_TTL):  # its renewals need no second connection
        renewed = f"SELECT 1 FROM {TABLE} WHERE name LIKE '%held' AND expires > fence + 7e6"
        wait_until(lambda: admin.execute(renewed).fetchall(), pause=0.1)
    admin.execute("ALTER ROLE limited CONNECTION LIMIT 0")
    admin.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'limited'"
    )
    assert_refused_in_time("too many connections")


@on_postgresql
def test_statements_that_were_given_up_leave_the_server(admin):
    assert is_free()
    with admin.transaction():
        admin.execute(f"LOCK TABLE {TABLE}")
        assert_refused_in_time("did not answer")
        waiting = f"SELECT pid FROM pg_locks WHERE NOT granted AND relation = '{TABLE}'::regclass"
        first = set(wait_until(lambda: admin.execute(waiting).fetchall()))
        wait_until(lambda: not first & set(admin.execute(waiting)), pause=0.1)
    wait_until(works_again)


@on_postgresql
def test_a_pooler_whose_pool_is_used_up(use_database, kind):
    with pgbouncer(use_database(kind), pool_size=1) as entry, connect(entry["PORT"]) as other:
        use_database(entry)
        assert is_free()
        assert other.execute("SHOW statement_timeout").fetchone() == ("0",)
        with other.transaction():
            other.execute("SELECT 1")
            assert_refused_in_time("did not answer")
        wait_until(works_again)


@on_postgresql
def test_a_missing_table_is_named_with_the_fix(admin, use_database, kind):
    admin.execute("CREATE DATABASE unmigrated")
    use_database({**use_database(kind), "NAME": "unmigrated"})
    assert_refused_in_time(r"django_redislock_.* does not exist.*manage\.py migrate")


@on_postgresql
def test_a_holder_is_told_when_a_failover_has_lost_its_row(admin, use_database, kind):
    use_database(kind, KEY_PREFIX="failover:")
    with pytest.raises(LockLost), distributed_lock("a", ttl=600) as first:
        admin.execute(f"DELETE FROM {TABLE} WHERE name = 'failover:a'")
        second = distributed_lock("a", wait=0).acquire()
        wait_until(lambda: first.lost)
    assert second.fence > first.fence
    second.release()


def test_a_grant_survives_a_crash_even_where_commits_dont_wait(use_database, django_db_blocker):
    with Postgres("synchronous_commit=off", "wal_writer_delay=10s") as server:
        with django_db_blocker.unblock():
            create_tables(server.entry, *LOCK_TABLES)
        with connect(server.port) as admin:
            admin.execute("CHECKPOINT")
        use_database(server.entry, HISTORY=0)
        with distributed_lock("a", ttl=600) as lease:
            server.crash()
            server.start()
            assert not is_free()
            assert not lease.lost


def test_a_process_that_keeps_sqlites_file_locked(use_database, tmp_path):
    use_database({"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"})
    assert is_free()
    other = sqlite3.connect(tmp_path / "db.locks", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    assert_refused_in_time("stayed locked")
    other.close()
    wait_until(works_again)


@pytest.mark.parametrize("kind", stores())
def test_a_write_fails_if_the_row_that_it_read_was_rolled_back(use_database, kind):
    """A crash can undo a release. Behind a pooler, a request that has read it outlives that."""
    use_database(kind)
    run, columns = get_backend()._store.run, ("version", "tickets", "expires", "holder")

    def intent(id_):
        return Intent(id_, "a", Terms("2", 30, "job"), "waiting", 30)

    def decide(table, id_):
        [lock] = table.read(["a"])
        assert lock.ask(intent(id_), may_queue=False).verdict == "granted"
        return lock

    def write_after_a_rollback(table):
        late_table, where = type(table)(table._access, table._prefix), f"id = '{table.key('a').id}'"
        assert table.write([decide(table, "first")])
        [saved] = table.execute(f"SELECT {', '.join(columns)} FROM {TABLE} WHERE {where}", []).rows
        assert table.free_if_alone([intent("first")])
        late = decide(late_table, "late")
        table.execute(f"UPDATE {TABLE} SET {' = %s, '.join(columns)} = %s WHERE {where}", saved)
        assert table.write([decide(table, "second")])
        return late_table.write([late])

    assert run(write_after_a_rollback, 30) == []
