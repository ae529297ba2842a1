"""`DatabaseBackend` beside others: in a race for a row, on a full server, and behind poolers."""

import asyncio
import contextlib
import statistics
import threading

import pytest
from django.db import connections
from django.db.backends.signals import connection_created

from django_redislock import LockBusy, distributed_lock, force_release, get_lock, list_locks
from django_redislock.backends import get_backend
from django_redislock.backends.database import servers
from django_redislock.backends.database.dialects import PostgreSQLTable
from django_redislock.backends.database.table import Table
from django_redislock.contract.messages import SHARED, Intent, Terms
from django_redislock.leases.lease import state_of

from ...support.children import OtherRelease
from ...support.databases import stores
from ...support.locks import is_free
from ...support.postgres import Standby, connect, pgpool
from ...support.proxy import Proxy
from ...support.releases import release
from ...support.waiting import wait_until
from . import programs

on_postgresql = pytest.mark.parametrize("kind", stores("postgresql"))


@pytest.fixture
def admin(kind, use_database):
    with connect(use_database(kind)["PORT"]) as connection:
        yield connection


@pytest.fixture
def role(admin, use_database, kind, request):
    """The locks use a role of their own."""
    name = request.node.originalname[:60]
    admin.execute(f"CREATE ROLE {name} LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
    use_database({**use_database(kind), "USER": name})
    return name


def sessions_of(admin, role):
    return admin.execute("SELECT pid FROM pg_stat_activity WHERE usename = %s", [role]).fetchall()


def come_and_go(parent, options):
    while not parent.poll():
        with contextlib.suppress(LockBusy), distributed_lock("a", **options):
            pass


def hold_for_renewals(parent, options):
    with distributed_lock("a", ttl=4.5, **options) as lease:
        parent.send("holding")
        [ticket] = [hold.ticket for hold in state_of(lease).holds]
        first_deadline = ticket.deadline
        wait_until(lambda: lease.lost or ticket.deadline > first_deadline + 2)
    return "released"


@on_postgresql
def test_near_waiters_cant_starve_a_far_holder(use_database, kind, spawn, cleanup):
    entry = use_database(kind)
    assert is_free()
    use_database({**entry, "PORT": cleanup.enter_context(Proxy(entry["PORT"], delay=0.02)).port})
    holder = spawn(hold_for_renewals, {})
    holder.recv()
    use_database(entry)
    for _ in range(3):
        spawn(come_and_go, {"wait": 0.02})
    assert holder.recv() == "released"


@pytest.mark.parametrize("kind", stores())
def test_a_reader_that_loses_every_race_still_renews_and_releases(
    use_database, kind, spawn, monkeypatch
):
    """Another process writes the row between each of its reads and the write that follows."""
    use_database(kind)
    lease, *unanswered = [distributed_lock("a", shared=True).acquire() for _ in range(3)]
    rival = spawn(programs.obey)
    assert rival.ask(("take", "a", {"shared": True}))
    read = Table.read

    def read_and_be_overtaken(table, *args, **kwargs):
        locks = read(table, *args, **kwargs)
        if "a" in [lock.name for lock in locks]:
            with one_at_a_time:
                assert rival.ask(("try", "a", {"shared": True}))
        return locks

    one_at_a_time = threading.Lock()
    before = {holder.id: holder.expires_in + holder.held_for for holder in get_lock("a").holders}
    with monkeypatch.context() as patch:
        patch.setattr(Table, "read", read_and_be_overtaken)
        programs.renew_now(lease)
        after = {holder.id: holder.expires_in + holder.held_for for holder in get_lock("a").holders}
        assert after[lease.id] > before[lease.id]
        lease.release()
        for other in unanswered:  # so that their releases leave tombstones
            state_of(other).holds[0].ticket.unanswered += 1
            other.release()
    [lock] = get_backend()._store.run(lambda table: table.read(["a"]))
    assert lock.left.keys() == {other.id for other in unanswered}
    assert len(lock.holders) == 1
    assert rival.ask(("release", "a", {})) is True
    assert list_locks() == []


@pytest.mark.parametrize("kind", stores())
def test_an_edit_fails_if_its_own_ticket_has_changed(use_database, kind):
    use_database(kind)
    run = get_backend()._store.run
    with distributed_lock("a", on_lost="log") as lease:
        [lock] = run(lambda table: table.read(["a"]))
        lock.mark_passed_on(lock.holders[lease.id])
        force_release("a")
        assert not run(lambda table: table.read(()) or table.edit(lock))


@pytest.mark.parametrize("kind", stores())
@pytest.mark.parametrize("was_held", [False, True])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_tombstone_gets_in_whatever_has_become_of_the_row(use_database, kind, was_held, is_held):
    """Else a far caller that has given up would keep its process's renewals waiting."""
    use_database(kind)
    run = get_backend()._store.run
    lock = distributed_lock("a", ttl=60)
    lock.acquire().release()
    with lock if was_held else contextlib.nullcontext():
        [withdrawn] = run(lambda table: table.read(["a"]))
    withdrawn.unlock(Intent("late", "a", Terms(SHARED, 60, ""), "leaving", tombstone=True))
    with lock if is_held else contextlib.nullcontext():
        assert not withdrawn.needs_whole_row
        assert run(lambda table: table.read(()) or table.edit(withdrawn))
        assert [0 < one.holders[0].expires_in <= 60 for one in list_locks()] == [True] * is_held
    assert "late" in run(lambda table: table.read(["a"]))[0].left
    assert is_free()


@pytest.mark.parametrize("kind", stores())
def test_a_grant_that_slips_in_before_its_tombstone_does_not_count(use_database, kind):
    use_database(kind)
    run = get_backend()._store.run
    late = Intent("late", "a", Terms(SHARED, 600, "late"), "waiting", lease=600, tombstone=True)

    def withdraw_and_be_overtaken(table):
        [withdrawn] = table.read(["a"])
        [granted] = table.read(["a"])
        withdrawn.unlock(late)
        granted.ask(late, may_queue=False)
        return table.write([granted]) and table.edit(withdrawn)

    with distributed_lock("a", shared=True) as lease:
        assert run(withdraw_and_be_overtaken)
        assert [holder.id for holder in get_lock("a").holders] == [lease.id]


@on_postgresql
def test_a_full_server_refuses_no_free_lock(admin, role, threads, monkeypatch):
    monkeypatch.setattr(servers, "_CONNECTION_LASTS", 0.1)  # its successor is refused too
    admin.execute(f"ALTER ROLE {role} CONNECTION LIMIT 1")
    with distributed_lock("held") as lease:
        for _ in range(2):
            assert all(threads.map(is_free, map(str, range(60))))
            [[pid]] = wait_until(lambda: len(found := sessions_of(admin, role)) == 1 and found)
            admin.execute("SELECT pg_terminate_backend(%s, 60000)", [pid])
        assert is_free()
        assert not lease.lost


@on_postgresql
def test_a_holder_has_one_connection(admin, role, monkeypatch):
    monkeypatch.setattr(servers, "_LONG_WAIT", 60)  # or a stall of the machine would add one
    counts = []
    with distributed_lock("a", ttl=3):
        while get_lock("a").holders[0].held_for < 1.5:
            counts.append(len(sessions_of(admin, role)))
    assert statistics.median(counts) == 1


@on_postgresql
@pytest.mark.versions
def test_a_receiver_that_looks_the_alias_up_opens_no_connection(admin, role, cleanup):
    from django.contrib.postgres import signals

    signals.get_hstore_oids.cache_clear()
    connection_created.connect(signals.register_type_handlers)  # as its app does
    cleanup.callback(connection_created.disconnect, signals.register_type_handlers)
    assert is_free()
    assert signals.get_hstore_oids.cache_info().currsize == 1
    wait_until(lambda: not sessions_of(admin, role), pause=0.1)


@on_postgresql
@pytest.mark.versions
def test_no_session_of_the_projects_pool_is_changed(use_database, kind, django_db_blocker):
    pools = pytest.importorskip("dj_db_conn_pool.core").pool_container
    engine = {"ENGINE": "dj_db_conn_pool.backends.postgresql", "POOL_OPTIONS": {"POOL_SIZE": 1}}
    use_database({**use_database(kind), **engine})
    assert is_free()
    assert not pools.has("locks")
    with (
        django_db_blocker.unblock(),
        contextlib.closing(connections.create_connection("locks")) as one,
    ):
        cursor = one.cursor()
        cursor.execute("SHOW statement_timeout")
        assert cursor.fetchone() == ("0",)
    pools.dispose()


@on_postgresql
def test_pgpool_sends_none_of_our_reads_to_a_standby(use_database, kind, cleanup):
    entry = use_database(kind)
    standby = cleanup.enter_context(Standby(entry))
    standby.disconnect()
    use_database(balanced := cleanup.enter_context(pgpool(entry, standby)))
    with connect(balanced["PORT"]) as other:
        assert other.execute("SELECT pg_is_in_recovery()").fetchone() == (True,)
    with distributed_lock([f"n{n}" for n in range(12)], wait=0) as lease:
        programs.renew_now(lease)
        assert len(list_locks()) == 12


@pytest.mark.parametrize("kind", stores("postgresql", "mariadb"))
def test_a_list_takes_a_few_writes_for_each_hundred_names(use_database, kind, statements):
    use_database(kind)
    assert is_free()
    statements.clear()
    distributed_lock([f"n{n}" for n in range(1000)]).acquire().release()
    assert 10 < sum(not sql.startswith("SELECT") for sql in statements) < 100


@on_postgresql
def test_a_hint_wakes_a_waiter_in_another_process(use_database, kind, spawn, monkeypatch):
    use_database(kind)
    holder = spawn(programs.obey)
    assert holder.ask(("take", "a", {}))
    monkeypatch.setattr("django_redislock.core.ticket.CHECK_IN_EVERY", 600)
    monkeypatch.setattr("django_redislock.backends.database.poller.Poller.poll", lambda self: None)
    monkeypatch.setattr("django_redislock.backends.database.poller.Poller.due_at", 1e18)
    for module in ("table", "tickets"):
        monkeypatch.setattr(f"django_redislock.backends.database.{module}.WAITER_LEASE", 10**9)

    async def main():
        waiting = asyncio.create_task(distributed_lock("a", wait=600).aacquire())
        await asyncio.to_thread(wait_until, lambda: get_lock("a").waiters)
        assert holder.ask(("release", "a", {}))
        await (await asyncio.wait_for(waiting, 15)).arelease()  # it would ask after 20 s anyway

    asyncio.run(main())


@pytest.mark.parametrize("kind", stores())
def test_a_list_that_loses_a_race_keeps_none_of_its_names(use_database, kind, spawn, monkeypatch):
    use_database(kind)
    assert all(map(is_free, "ab"))  # so that some have rows, and some have none
    dialect = PostgreSQLTable if kind == "postgresql" else Table
    rival, write = spawn(programs.obey), dialect.write
    for order in ("take", "release"):  # its start must not count towards our statement's time
        assert rival.ask((order, "warm-up", {}))

    def be_overtaken_and_write(table, locks):
        if len(locks) == 3:
            assert rival.ask(("take", "a", {}))
        return write(table, locks)

    monkeypatch.setattr(dialect, "write", be_overtaken_and_write)
    with pytest.raises(LockBusy, match="'a'"):
        distributed_lock(["a", "b", "c"], wait=0).acquire()
    assert [lock.name for lock in list_locks()] == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", stores())
def test_processes_of_0_3_and_these_exclude_each_other(
    use_database, kind, spawn, cleanup, tmp_path
):
    use_database(kind)
    assert is_free()
    old = OtherRelease(release("0.3"), programs.obey)
    cleanup.callback(old.kill)
    new = spawn(programs.obey)
    for first, second in ((old, new), (new, old)):
        for mode in ({}, {"shared": True}, {"limit": 1}):
            assert first.ask(("take", "a", mode))
            assert not second.ask(("try", "a", {}))
            assert second.ask(("try", "a", mode)) == ("shared" in mode)
            second.send(("take", "a", {}))
            wait_until(lambda: get_lock("a").waiters)
            assert first.ask(("release", "a", {})) is True
            assert second.recv()
            assert second.ask(("release", "a", {})) is True
        assert first.ask(("try", "rests", {"min_hold": 600, "limit": 2}))
    assert not is_free("rests")

    (counter := tmp_path / "counter").write_text("0")
    for child in (old, new):
        child.send(("count", "counter", {"path": counter}))
    assert [old.recv(), new.recv()] == [True, True]
    assert counter.read_text() == "100"


@pytest.mark.slow
@pytest.mark.parametrize("kind", stores("sqlite", "postgresql"))
def test_processes_of_0_3_that_take_turns_let_ours_in(use_database, kind, cleanup):
    use_database(kind)
    assert is_free()
    for _ in range(3):
        cleanup.callback(OtherRelease(release("0.3"), programs.take_turns).kill)
    wait_until(lambda: (lock := get_lock("a")) and lock.waiters == 2)
    for _ in range(3):
        distributed_lock("a", wait=20).acquire().release()
