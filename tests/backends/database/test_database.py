"""What is particular to `DatabaseBackend`, while the database is well."""

import asyncio
import contextlib
import fcntl
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from django_redislock import (
    LockLost,
    LockMisconfigured,
    LockUnavailable,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.backends.database import store, table
from django_redislock.beat.store import redis_servers_of
from django_redislock.conf import DATABASE_BACKEND

from ...app.models import Account
from ...support.children import program_environment
from ...support.databases import database, stores  # noqa: F401
from ...support.jobs import start_holder
from ...support.locks import SHORT_TTL, is_free, wait_until_held_for
from ...support.postgres import connect
from ...support.waiting import wait_until


@pytest.fixture(params=stores())
def entry(request, use_database):
    return use_database(request.param)


def sql(text, *values):
    """Beside the backend, on one of its connections."""
    return get_backend()._store.run(lambda table: table.execute(text, values).rows)


def edit_row(name, change):
    def edit(table):
        table.execute(
            f"UPDATE django_redislock_lockrow SET {change} WHERE id = %s", [table.key(name).id]
        )

    get_backend()._store.run(edit)


def stored_names():
    prefix = get_backend().config.key_prefix
    rows = sql(f"SELECT name FROM {table.TABLE} WHERE name LIKE %s", f"{prefix}%")
    return {name.removeprefix(prefix) for [name] in rows if "%00" not in name}


@pytest.mark.parametrize("kind", stores("postgresql", "pgbouncer", quick=["postgresql"]))
def test_a_free_lock_takes_one_statement_and_its_release_one(use_database, kind, statements):
    use_database(kind)
    assert is_free()  # which connects, and finds the epoch
    statements.clear()
    for name in ("new", "new", "another"):
        distributed_lock(name).acquire().release()
    # Not counted: the poller's reads, sweeps and signs of life.
    writes = [text for text in statements if "tickets = ''" in text]
    assert [(text.split()[0], "NULLIF" in text) for text in writes] == [
        ("INSERT", True),
        ("UPDATE", False),
    ] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", stores("postgresql"))
def test_one_poll_serves_all_waiters_and_holders(use_database, kind, statements, threads):
    use_database(kind)
    names = [f"n{n}" for n in range(30)]
    with distributed_lock(names):
        waiting = [threads.submit(distributed_lock(n, wait=60).acquire) for n in names]
        wait_until(lambda: all(lock.waiters for lock in list_locks()), pause=0.1)
        wait_until(lambda: get_lock(names[-1]).queue[0].waiting_for > 1, pause=0.1)
        statements.clear()
        started = time.monotonic()
        wait_until(lambda: len(statements) > 30)
        # 20 polls and 4 check-ins a second, and a few writes.
        assert len(statements) / (time.monotonic() - started) < 45
    for one in waiting:
        one.result().release()


def test_the_lock_is_no_part_of_the_callers_transaction(database, use_database):  # noqa: F811
    use_database(database)
    with transaction.atomic():
        Account.objects.create(pk=1)  # on SQLite, the project's file is now locked
        lease = distributed_lock("a", ttl=SHORT_TTL, until_commit=False).acquire()
        wait_until_held_for(1.2 * SHORT_TTL)
        transaction.set_rollback(True)
    assert not is_free()
    lease.release()


def test_the_guard_and_the_fence_work(database, use_database):  # noqa: F811
    use_database(database)
    with transaction.atomic(), distributed_lock("a", fenced=True):
        Account.objects.create(pk=1)
    with pytest.raises(LockLost), distributed_lock("a", fenced=True) as lease, transaction.atomic():
        Account.objects.create(pk=2)
        force_release("a")
        wait_until(lambda: lease.lost)
    assert not connection.in_atomic_block
    assert [account.pk for account in Account.objects.all()] == [1]


def test_fences_rise_when_the_clock_steps_back(entry):
    with distributed_lock("a") as first:
        pass
    ahead = first.fence + 10**9
    edit_row("a", f"fence = {ahead}")
    with distributed_lock("a") as second:
        assert second.fence == ahead + 1


def test_idle_rows_are_swept(entry):
    for name in ("idle", "recent"):
        distributed_lock(name).acquire().release()
    with distributed_lock("held"):
        edit_row("idle", "expires = expires - 601000000")
        get_backend()._sweep_at = 0
        wait_until(lambda: stored_names() == {"recent", "held"})


def test_names_that_differ_in_case_or_a_trailing_space_are_different(entry):
    with distributed_lock("a"):
        assert is_free("A")
        assert is_free("a ")


def test_aliases_with_other_prefixes_keep_apart(entry, settings):
    default = settings.REDISLOCK["default"]
    settings.REDISLOCK = {"default": default, "jobs": default | {"KEY_PREFIX": "%_"}}
    with distributed_lock("a"), distributed_lock(["a", "b"], using="jobs", wait=0):
        assert [lock.name for lock in list_locks()] == ["a"]
        assert [lock.name for lock in list_locks(using="jobs")] == ["a", "b"]


def test_one_of_many_holders_hears_of_a_forced_release(entry, spawn):
    leases = [distributed_lock(f"n{n}", ttl=600, on_lost="log").acquire() for n in range(120)]
    assert spawn(release_by_force, "n110").recv() == 1
    wait_until(lambda: leases[110].lost)
    assert sum(lease.lost for lease in leases) == 1
    for lease in leases:
        lease.release()


def release_by_force(parent, name):
    return len(force_release(name))


def test_many_tasks_at_once(entry):
    async def job(n):
        async with distributed_lock(f"n{n % 20}", wait=60) as lease:
            await asyncio.sleep(0)
            return lease.names, lease.fence

    async def main():
        return await asyncio.gather(*map(job, range(100)))

    assert len(set(asyncio.run(main()))) == 100
    assert list_locks() == []


def test_format_1_is_understood(entry):
    """A holder as format 1 stores it, with a field from the future. Later releases must read it."""
    with distributed_lock("a") as earlier:
        now = earlier.fence
    holder = {"id": "f00d-1-2a", "state": "holding", "mode": "exclusive", "ttl": 60_000_000}
    holder |= {"since": now, "renewed": now, "expires": now + 60_000_000, "fence": now + 1}
    holder |= {"host": "web-1", "pid": 41, "label": "job", "max_hold": None, "stuck_after": None}
    holder |= {"finishing": False, "offered": False, "proof": "", "sender": None, "new": 1}
    text = json.dumps({"format": 1, "tickets": [holder], "left": {}, "revoked": {}})
    edit_row("a", f"tickets = '{text}'")
    assert not is_free()
    [seen] = get_lock("a").holders
    assert (seen.id, seen.host, seen.pid, seen.fence) == ("f00d-1-2a", "web-1", 41, now + 1)


def test_a_row_of_a_later_format_is_refused(entry):
    distributed_lock("a").acquire().release()
    edit_row("a", f"tickets = '{json.dumps({'format': 2})}'")
    with pytest.raises(LockUnavailable, match="has format 2"):
        distributed_lock("a").acquire()
    edit_row("a", "tickets = ''")


@pytest.mark.slow
def test_a_skip_needs_a_holder_that_is_alive(entry, spawn):
    @distributed_lock("a", on_busy="skip")
    def job():
        return "ran"

    holder = start_holder(spawn, "a", {"ttl": 600})  # so no renewal shows that it lives
    assert job() is None
    assert holder.ask() == "released"
    start_holder(spawn, "a", {"ttl": 1}).kill()
    assert job() == "ran"


def test_the_history_has_a_dead_holder_and_the_contention(entry, spawn):
    dead = start_holder(spawn, "a", {"ttl": 0.5})
    dead.kill()
    distributed_lock("a").acquire().release()
    history = get_backend().history
    with distributed_lock("a"):
        for turned_away in (1, 2):
            assert not is_free()
            wait_until(lambda: sum(t.turned_away for t in history.tallies(60)) == turned_away)  # noqa: B023
    assert [(e.kind, e.name, e.pid) for e in history.events(60)] == [("expired", "a", dead.pid)]


@pytest.mark.parametrize("kind", stores("postgresql"))
def test_a_server_that_serialises_everything(use_database, kind, threads):
    entry = use_database(kind)
    with connect(entry["PORT"]) as admin:
        admin.execute("CREATE ROLE serial SUPERUSER LOGIN")
        admin.execute("ALTER ROLE serial SET default_transaction_isolation = serializable")
    use_database({**entry, "USER": "serial"})
    total = [0]

    def add(_):
        with distributed_lock("a", wait=60):
            total[0] += 1

    list(threads.map(add, range(60)))
    assert total == [60]


@pytest.mark.parametrize("kind", stores("postgresql"))
def test_djangos_pool_and_manual_commits_are_not_used(use_database, kind, spawn):
    use_database({**use_database(kind), "AUTOCOMMIT": False, "OPTIONS": {"pool": True}})
    start_holder(spawn)
    assert not is_free()


class TestSettings:
    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"BACKEND": DATABASE_BACKEND, "DATABASE": "lokcs"}, "'lokcs', which DATABASES lacks"),
            ({"BACKEND": DATABASE_BACKEND, "DATABASE": 1}, "DATABASE must be text"),
            ({"BACKEND": DATABASE_BACKEND, "LOCATION": "redis://x"}, "LOCATION is for Redis"),
            ({"DATABASE": "default"}, "no effect on Redis.*DatabaseBackend"),
        ],
    )
    def test_faults_are_named(self, settings, options, error):
        settings.REDISLOCK = {"default": options}
        with pytest.raises(LockMisconfigured, match=error):
            distributed_lock("a").acquire()

    def test_another_engine_is_refused(self, use_database):
        use_database({"ENGINE": "django.db.backends.dummy"})
        with pytest.raises(LockMisconfigured, match=r"dummy.*need PostgreSQL"):
            distributed_lock("a").acquire()

    def test_beat_says_that_it_needs_redis(self, use_database):
        use_database("sqlite")
        with pytest.raises(LockMisconfigured, match="Beat keeps its state in Redis"):
            redis_servers_of(get_backend())

    @pytest.mark.slow
    def test_a_test_run_is_recognised_and_a_program_is_not(self):
        assert store.is_test_run()
        assert store.is_off_limits("default")
        code = f"import django.test; from {store.__name__} import *; print(is_test_run())"
        assert output_of(code) == "False"


def doctor():
    output = io.StringIO()
    try:
        call_command("redislock", "doctor", stdout=output)
    except CommandError as error:
        output.write(str(error))
    return " ".join(output.getvalue().split())


class TestDoctor:
    def test_it_takes_a_lock_and_names_a_pooler_only_if_there_is_one(self, entry, request):
        report = doctor()
        assert "A lock was taken and freed." in report
        assert "FAILED" not in report
        assert ("bypasses the pooler" in report) == ("pgbouncer" in request.node.name)

    @pytest.mark.parametrize("kind", stores("postgresql", "mariadb"))
    def test_it_warns_if_a_crash_can_undo_a_grant(self, use_database, kind):
        use_database(kind)  # the tests' servers don't wait for the disk
        assert "warning crash A crash can undo a grant" in doctor()

    @pytest.mark.parametrize("kind", stores("postgresql"))
    def test_an_unlogged_table_fails(self, use_database, kind, cleanup):
        use_database(kind)
        sql(f"ALTER TABLE {table.TABLE} SET UNLOGGED")
        cleanup.callback(sql, f"ALTER TABLE {table.TABLE} SET LOGGED")
        assert "FAILED crash A crash empties the table" in doctor()

    def test_a_database_in_memory_fails(self, use_database):
        use_database({"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"})
        assert "FAILED file In memory, locks exclude no other process." in doctor()


def output_of(code):
    command = [sys.executable, "-Wignore", "-c", code]
    done = subprocess.run(command, env=program_environment(), capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.strip()


# The last connection to close removes the log, unless it sees the lock of another.
OUTLIVE_THE_PARENT = """
import os, subprocess, sys
{hooks}
import django; django.setup()
from django_redislock import distributed_lock
from django_redislock.backends import get_backend

distributed_lock("start-up").acquire().release()
to_parent, to_child = os.pipe(), os.pipe()
if os.fork():
    os.read(to_parent[0], 1)
    get_backend().close()
    os.write(to_child[1], b".")
    os.wait()
else:
    distributed_lock("start-up").acquire().release()
    os.write(to_parent[1], b".")
    os.read(to_child[0], 1)
    with distributed_lock("a"):
        code = "import tests.support.child_setup, tests.support.locks as l; print(l.is_free())"
        subprocess.run([sys.executable, "-c", code])
    os._exit(0)
"""


def sees_others(parent, project):
    """As SQLite finds out whether it may empty the log's index. Only Linux can keep that sign."""
    with open(f"{project}.locks-shm", "r+b") as index, contextlib.suppress(BlockingIOError):
        fcntl.lockf(index, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 128)
        return sys.platform != "linux"
    return True


def take_another_and_fork(parent):
    assert is_free("another")
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return "forked"


def try_it(parent):
    def answer():
        with contextlib.suppress(LockUnavailable):  # until the holder has left the old files
            return [is_free()]

    return wait_until(answer, pause=0.05)[0]


class TestSQLite:
    @pytest.fixture
    def project(self, tmp_path, use_database):
        (path := tmp_path / "db.sqlite3").touch()
        use_database({"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)})
        return path

    def test_the_file_is_beside_the_projects_and_as_open_as_that(self, project):
        project.chmod(0o660)
        assert is_free()
        assert project.stat().st_size == 0
        assert Path(f"{project}.locks").stat().st_mode == project.stat().st_mode

    def test_any_spelling_of_the_name_finds_the_same_file(self, project, use_database, spawn):
        start_holder(spawn)
        (link := project.with_name("a link")).symlink_to(project)
        for name in (link, f"{link.as_uri()}?mode=rw", os.path.relpath(project)):
            use_database({"ENGINE": "django.db.backends.sqlite3", "NAME": name})
            assert not is_free()

    def test_a_deleted_file_is_given_up(self, project, spawn):
        assert is_free()
        for path in project.parent.glob("*.locks*"):
            path.unlink()
        start_holder(spawn)
        assert not is_free()

    def test_a_job_that_archives_the_folder_keeps_its_lock(self, project, spawn):
        with distributed_lock("a", ttl=600) as lease:
            for path in project.parent.iterdir():
                path.read_bytes()  # closing it drops this process's POSIX locks
            assert spawn(sees_others, project).recv()
            assert spawn(take_another_and_fork).recv() == "forked"
            assert spawn(try_it).recv() is False
            # Any other program that closes last deletes the log.
            output_of(f"import sqlite3; sqlite3.connect('{project}.locks').execute('VACUUM')")
            start_holder(spawn, "b")
            assert not is_free("b")
            assert spawn(try_it).recv() is False
            assert not lease.lost

    @pytest.mark.parametrize("suffixes", [[""], ["-wal"], ["-shm"], ["-wal", "-shm"]])
    def test_a_holder_keeps_its_lock_or_is_told_if_files_are_deleted(
        self, project, spawn, suffixes
    ):
        lease = distributed_lock("a", ttl=600, on_lost="log").acquire()
        for suffix in suffixes:
            Path(f"{project}.locks{suffix}").unlink()
        if spawn(try_it).recv():
            wait_until(lambda: lease.lost)
        lease.release()
        start_holder(spawn, "b")
        assert not is_free("b")

    def test_a_missing_folder_is_named(self, tmp_path, use_database):
        use_database({"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "gone" / "db"})
        with pytest.raises(LockUnavailable, match=r"gone/db\.locks.* can't be used"):
            distributed_lock("a").acquire()

    @pytest.mark.slow
    @pytest.mark.parametrize("hooks", ["", "os.register_at_fork = lambda **hooks: None"])
    def test_no_connection_crosses_a_fork(self, project, hooks):
        assert output_of(OUTLIVE_THE_PARENT.format(hooks=hooks)) == "False"
