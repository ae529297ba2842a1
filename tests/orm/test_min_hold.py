"""Our table remembers a long `min_hold`, in case Redis forgets it after its process has gone."""

import asyncio
import contextlib
import subprocess
import sys
import time

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_redislock import LockBusy, distributed_lock, force_release, get_lock
from django_redislock.models import Fence
from django_redislock.testing import fake_locks

from ..app.models import Account
from ..support.children import program_environment
from ..support.databases import only_on
from ..support.logs import own_records
from ..support.postgres import default_database
from ..support.servers import free_port
from .fences import balances, drop_connection, renamed
from .race import block

cron = distributed_lock("a", on_busy="skip", min_hold=300, max_hold=3600)
lock = distributed_lock("a", wait=0, min_hold=300)


@pytest.fixture
def forget(server, start_redis, use_redis):
    """As if Redis were cleared after this process had exited."""
    return lambda: use_redis(start_redis().url)


def run_cron(parent, database):
    with default_database(database):
        return cron(lambda: "ran")()


@pytest.mark.slow
def test_a_job_runs_once_though_the_cache_is_cleared_between_two_hosts(database, server, spawn):
    results = []
    for _ in range(2):
        host = spawn(run_cron, database)
        results.append(host.recv())
        host.process.join()
        server.client.flushdb()
    assert results == ["ran", None]


@pytest.mark.parametrize("atomic", [False, True])
def test_redis_is_reminded_of_what_is_left(database, forget, atomic):
    with block(atomic), distributed_lock(["a", "b"], min_hold=300):
        Account.objects.create()
    forget()
    with block(atomic), pytest.raises(LockBusy), distributed_lock(["a", "c"], wait=0, min_hold=20):
        pytest.fail("the body ran")
    assert (get_lock("a").resting, get_lock("c")) == (True, None)
    assert 200 < get_lock("a").holders[0].expires_in <= 300


@only_on("sqlite")
def test_async_code_is_remembered_too(database, forget):
    @cron
    async def job():
        await asyncio.sleep(0)
        return "ran"

    assert async_to_sync(job)() == "ran"
    forget()
    assert async_to_sync(job)() is None


def test_a_waiter_is_served_when_it_is_over(database, forget):
    with lock as first:
        pass
    Fence.objects.update(fence=round((time.time() + 0.5) * 1e6))
    until = Fence.objects.get().fence
    forget()
    with distributed_lock("a", min_hold=300) as second:
        assert first.fence < until < second.fence
    assert Fence.objects.get().fence > until + 200e6


@only_on("sqlite")
@pytest.mark.parametrize("failing", ["the work", "the transaction"])
def test_a_failure_is_not_remembered(database, server, failing):
    with contextlib.suppress(KeyError), block(failing == "the transaction"):
        with lock:
            if failing == "the work":
                raise KeyError
        raise KeyError
    assert not Fence.objects.exists()


@only_on("sqlite")
def test_the_writes_are_not_fenced(database, server):
    with lock, CaptureQueriesContext(connection) as queries:
        Account.objects.create()
        with connection.cursor() as cursor:
            cursor.execute("VACUUM")  # which fails in a transaction
    assert len(queries) == 2


@only_on("sqlite")
@pytest.mark.parametrize("fenced", [False, True])
def test_a_forced_release_ends_it(database, forget, fenced):
    job = distributed_lock("a", on_busy="skip", min_hold=300, fenced=fenced)(lambda: "ran")
    assert (job(), job()) == ("ran", None)
    force_release("a")
    assert job() == "ran"


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("fenced", [(False, False), (False, True), (True, False), (True, True)])
@only_on("sqlite")
def test_scopes_that_reenter_go_ahead_and_are_remembered(database, forget, outer, fenced):
    with distributed_lock("a", fenced=outer):
        for each in fenced:
            with distributed_lock("a", min_hold=300, fenced=each):
                Account.objects.create()
        Account.objects.create()
    forget()
    assert (balances(), lock.try_acquire()) == ([0, 0, 0], None)


def test_a_later_fenced_holder_keeps_its_row(database, server):
    with lock:
        with fake_locks():
            later = distributed_lock("a", fenced=True).acquire()
    Account.objects.create()
    later.release()
    assert balances() == [0]


@only_on("sqlite")
class TestNoSql:
    @pytest.fixture(autouse=True)
    def nothing_is_sent(self, database, server, caplog):
        with CaptureQueriesContext(connection) as queries:
            yield
        assert (list(queries), caplog.get_records("call")) == ([], [])

    @pytest.mark.parametrize(
        "options",
        [{}, {"min_hold": 9.9}, {"min_hold": 300, "limit": 2}, {"min_hold": 300, "shared": True}],
    )
    def test_for_other_locks(self, options):
        with distributed_lock("a", **options):
            pass

    def test_on_the_fake_backend(self):
        with fake_locks(), lock:
            pass


PROGRAM = """
import django
from django_redislock import distributed_lock

django.setup()
print(distributed_lock("a", min_hold=300)(lambda: "ran")())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "warning"),
    [({"DATABASES": {}}, ""), ({"INSTALLED_APPS": []}, "Add 'django_redislock' to INSTALLED_APPS")],
)
def test_a_project_without_a_database_or_without_our_app(server, changed, warning):
    environment = program_environment(**changed)
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert (run.stdout, len(run.stderr.splitlines())) == ("ran\n", bool(warning)), run.stderr
    assert warning in run.stderr


class TestWithoutTheTable:
    def assert_it_works_and_logs(self, caplog):
        assert get_lock("a").resting
        warnings = [one.message for one in own_records(caplog) if one.levelname == "WARNING"]
        assert warnings
        assert all("min_hold" in message and "'a'" in message for message in warnings)

    @pytest.mark.parametrize("atomic", [False, True])
    @pytest.mark.parametrize("part", ["table", "column"])
    def test_a_table_that_is_missing_or_unusable(self, database, server, caplog, atomic, part):
        with renamed(part), block(atomic), lock:
            Account.objects.create()
        assert balances() == [0]
        self.assert_it_works_and_logs(caplog)

    def test_a_database_that_is_down(self, server, caplog, django_db_blocker):
        down = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "NAME": "none"}
        with django_db_blocker.unblock(), default_database({**down, "PORT": free_port()}), lock:
            pass
        self.assert_it_works_and_logs(caplog)

    def test_a_test_that_may_not_use_the_database(self, server, caplog):
        with lock:
            pass
        self.assert_it_works_and_logs(caplog)

    @only_on("postgresql")
    def test_a_read_only_transaction_goes_on(self, database, server, caplog):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ ONLY")
            with distributed_lock("a", min_hold=300, until_commit=False):
                pass
            assert balances() == []
        self.assert_it_works_and_logs(caplog)


@only_on("postgresql")
def test_a_connection_that_is_dropped_during_a_long_job_is_replaced(database, forget, threads):
    with lock:
        drop_connection(database, threads)
    forget()
    assert lock.try_acquire() is None
