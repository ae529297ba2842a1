"""With `fenced=True`, the database refuses a holder's commit once a later holder has begun."""

import contextlib
import hashlib
import io
import time

import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.base import BaseHandler
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import TestCase

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    LockMisconfigured,
    distributed_lock,
    resume,
)
from django_redislock.leases.state import LeaseState
from django_redislock.models import Fence
from django_redislock.orm.fence import rows
from django_redislock.orm.fence.table import FenceTable
from django_redislock.testing import fake_locks

from ..app.models import Account
from ..support.databases import only_on, sqlite
from ..support.locks import SHORT_TTL
from ..support.logs import own_records
from ..support.postgres import default_database
from ..support.waiting import wait_until
from ..support.web import route, taken
from .fences import balances, refused, renamed
from .race import block, race

pytestmark = pytest.mark.usefixtures("two_servers")

lock = distributed_lock("a", fenced=True)


@pytest.mark.parametrize(("outer", "inner"), [(False, False), (False, True), (True, False)])
def test_a_holder_commits_and_leaves_no_row(database, outer, inner):
    with block(outer), lock, block(inner):
        account = Account.objects.create(balance=1)
        more = Account.objects.bulk_create([Account(balance=2), Account(balance=3)])
        assert Account.objects.filter(pk__in=[account.pk, more[1].pk]).update(balance=4) == 2
        assert Fence.objects.get().name == "a"
    assert (balances(), Fence.objects.count(), taken()) == ([2, 4, 4], 0, [])


def test_a_raw_cursor_keeps_its_rows_and_can_be_used_again(database):
    insert = "INSERT INTO app_account (balance) VALUES (1), (2), (3) RETURNING balance"
    with lock, connection.cursor() as cursor:
        cursor.execute(insert)
        assert [cursor.fetchone(), *cursor.fetchmany(1), *cursor] == [(1,), (2,), (3,)]
        cursor.execute("SELECT COUNT(*) FROM app_account")
        assert list(cursor.fetchall()) == [(3,)]


def test_a_write_that_fails_leaves_the_connection_as_it_was(database):
    with lock:
        with pytest.raises(IntegrityError):
            Account.objects.create(balance=None)
        Account.objects.create()
    assert (balances(), connection.get_autocommit()) == ([0], True)


@pytest.mark.parametrize("atomic", [False, True])
def test_an_overtaken_holder_is_refused(database, overtake, atomic):
    with pytest.raises(LockLost), lock as lease:
        overtake().result()
        assert not lease.lost
        with refused(), block(atomic):
            Account.objects.create()
        assert lease.lost
    assert (balances(), taken()) == ([100], [])


def test_a_lease_without_a_scope_is_fenced_until_it_is_released(database, overtake):
    lease = lock.acquire()
    overtake().result()
    with refused():
        Account.objects.create()
    with pytest.raises(LockLost):
        lease.release()
    Account.objects.create(balance=1)
    assert balances() == [1, 100]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_lock_that_is_handed_over_stays_fenced(database, overtake, atomic):
    with block(atomic), lock as lease:
        Account.objects.create(balance=1)
        token = lease.hand_over(within=60)
    with refused(), resume(token):
        Account.objects.create(balance=2)
        overtake().result()
        Account.objects.create(balance=3)
    assert (balances(), Fence.objects.count(), taken()) == ([1, 2, 100], 0, [])


def test_a_nested_scope_does_not_claim_again(database, overtake):
    with pytest.raises(LockLost), lock:
        with lock:
            pass
        Account.objects.create(balance=1)
        overtake().result()
        with refused(), lock:
            Account.objects.create()
    assert balances() == [1, 100]


def test_a_holder_that_comes_to_claim_after_a_later_one_never_starts(database):
    Fence.objects.create(id=hashlib.sha256(b"lock:a").hexdigest(), holder="later", fence=2**62)
    with refused(), distributed_lock(["a", "b"], fenced=True):
        pytest.fail("the body ran")
    assert ([row.holder for row in Fence.objects.all()], taken()) == (["later"], [])


def test_one_overtaken_name_of_many_is_enough(database, overtake):
    names = ["A", "a", "a ", "\0 世界 \ud83d", "n" * 1024, *map(str, range(160))]
    with refused(), distributed_lock(names, fenced=True):
        assert Fence.objects.count() == len(names)
        Account.objects.create(balance=1)
        overtake("a").result()
        Account.objects.create(balance=2)
    assert (balances(), Fence.objects.count()) == ([1, 100], 0)


def test_a_lease_answers_only_for_its_own_names(database):
    both = distributed_lock(["a", "b"], fenced=True)
    with both as outer, lock:
        outer.release()
        with distributed_lock("b", fenced=True):
            Account.objects.create()
    assert (balances(), Fence.objects.count()) == ([0], 0)


def test_an_async_scope_is_fenced(database, overtake):
    @lock
    async def job(disturb):
        disturb()
        await Account.objects.acreate()

    async_to_sync(job)(lambda: None)
    assert not Fence.objects.exists()
    with pytest.raises(LockLost):
        async_to_sync(job)(lambda: overtake().result())
    assert balances() == [0, 100]


def test_a_stream_is_fenced_after_the_requests_transaction(database, overtake):
    view = lock(lambda: StreamingHttpResponse(str(Account.objects.create()) for _ in "xy"))
    response = transaction.atomic(view)()
    chunks = iter(response)
    next(chunks)
    overtake().result()
    with refused():
        next(chunks)
    response._resource_closers[-1]()  # close() would also look after the database
    assert balances() == [0, 100]


def test_with_autocommit_off(database, autocommit_off, overtake):
    with lock:
        Account.objects.create(balance=1)
    transaction.commit()
    transaction.set_autocommit(True)  # PostgreSQL would refuse if we had left a transaction open
    transaction.set_autocommit(False)
    with lock:
        overtake().result()
        Account.objects.create(balance=2)
    with refused():
        transaction.commit()
    assert (balances(), Fence.objects.count()) == ([1, 100], 0)


@only_on("postgresql")
def test_the_next_holder_waits_for_an_open_transaction(database, overtake):
    def someone_waits():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
            return cursor.fetchone()

    with transaction.atomic(), lock:
        later = overtake()
        wait_until(someone_waits)
        Account.objects.create()
    later.result()
    assert list(Account.objects.order_by("pk").values_list("balance", flat=True)) == [0, 100]


@only_on("postgresql")
def test_it_needs_no_session_as_behind_a_transaction_pooler(database, overtake):
    with refused(), lock:
        connection.close()
        Account.objects.create(balance=1)
        connection.close()
        overtake().result()
        Account.objects.create(balance=2)
    assert balances() == [1, 100]


@pytest.mark.parametrize(("fails", "left"), [(False, [0]), (True, [])])
def test_atomic_requests(database, settings, monkeypatch, rf, fails, left):
    @lock
    def view(request):
        Account.objects.create()
        return HttpResponse(1 / (not fails))

    route(settings, view)
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)

    handler = BaseHandler()  # the test client would close our connection
    handler.load_middleware()
    assert handler.get_response(rf.get("/")).status_code == (500 if fails else 200)
    assert (balances(), Fence.objects.count(), taken()) == (left, 0, [])


@pytest.mark.parametrize("atomic", [False, True])
def test_a_job_that_has_run_stays_done_when_redis_forgets(database, atomic):
    job = distributed_lock("a", fenced=True, min_hold=600, wait=0)(Account.objects.create)
    with block(atomic):
        job()
    with fake_locks(), block(atomic), pytest.raises(LockBusy) as caught:
        job()
    assert 500 < caught.value.holder.expires_in <= 600
    with fake_locks(), distributed_lock("a"), pytest.raises(LockBusy, match="min_hold"):
        job()
    assert balances() == [0]


def test_a_waiter_is_served_when_the_remembered_min_hold_is_over(database):
    started = time.monotonic()
    with distributed_lock("a", fenced=True, min_hold=0.3):
        pass
    with fake_locks(), lock:
        assert time.monotonic() - started > 0.29
    assert not Fence.objects.exists()


def test_a_row_that_cannot_be_removed_costs_neither_the_commit_nor_its_hooks(database, monkeypatch):
    hooks = []
    monkeypatch.setattr(FenceTable, "delete", lambda table, *args: table.execute("nonsense", []))
    with transaction.atomic(), lock:
        Account.objects.create()
        transaction.on_commit(lambda: hooks.append("ran"))
    assert (balances(), hooks, taken()) == ([0], ["ran"], [])


def test_a_failed_run_is_not_remembered(database):
    with contextlib.suppress(KeyError), distributed_lock("a", fenced=True, min_hold=600):
        raise KeyError
    assert not Fence.objects.exists()


def test_rows_of_the_dead_are_swept_away(database, monkeypatch):
    monkeypatch.setattr(rows, "_sweep_at", {})
    for name, holder, value in [
        ("dead", "x", 1),
        ("leader", "x", 1),
        ("min-hold-over", "", 1),
        ("min-hold", "", 2**62),
    ]:
        Fence.objects.create(id=name, name=name, alias="default", holder=holder, fence=value)
    with distributed_lock("leader"), lock:
        pass
    assert sorted(row.name for row in Fence.objects.all()) == ["leader", "min-hold"]


@pytest.mark.parametrize("atomic", [False, True])
def test_without_the_table_the_error_says_to_migrate(database, monkeypatch, atomic, caplog):
    monkeypatch.setattr(rows, "_sweep_at", {})  # so one is due
    with renamed("table"), pytest.raises(LockMisconfigured, match=r"manage\.py migrate"):
        with block(atomic), lock:
            pytest.fail("the body ran")
    assert (taken(), own_records(caplog)) == ([], [])


def test_an_unknown_database_is_named(django_db_blocker):
    with django_db_blocker.unblock(), sqlite() as entry, default_database(entry):
        with pytest.raises(LockMisconfigured, match="not an alias in DATABASES"):
            distributed_lock("a", fenced="nowhere").acquire()
    assert taken() == []


class ToOther:
    def db_for_write(self, model, **hints):
        return "other"


class AccountsToOther:
    def db_for_write(self, model, **hints):
        return "other" if model is Account else None


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
class TestAWriteToAnotherDatabase:
    @pytest.fixture(autouse=True)
    def router(self, settings):
        settings.DATABASE_ROUTERS = [AccountsToOther()]

    @pytest.mark.parametrize("atomic", [None, "default", "other"])
    def test_is_refused_with_the_fix(self, atomic):
        with pytest.raises(InvalidLock, match=r"""'a'.*'default'.*fenced="other\""""):
            with transaction.atomic(atomic) if atomic else contextlib.nullcontext(), lock:
                assert not Account.objects.using("other").exists()
                Account.objects.create()
        assert (Account.objects.using("other").count(), taken()) == (0, [])

    def test_is_refused_without_a_scope_and_after_reentering(self, cleanup):
        lease = lock.acquire()
        cleanup.callback(lease.release)
        with pytest.raises(InvalidLock):
            Account.objects.create()
        with lease, lease, pytest.raises(InvalidLock):
            Account.objects.create()
        Account.objects.create()
        assert Account.objects.using("other").count() == 1

    @pytest.mark.parametrize("alias", ["default", "other"])
    def test_is_allowed_when_the_lock_names_its_database(self, alias):
        with distributed_lock("a", fenced=alias) as lease, lease:
            Account.objects.create()
        assert Account.objects.using("other").count() == 1


class TestUnderTestCase(TestCase):
    databases = {"default", "other"}

    def test_it_works(self):
        for outer, inner in [(False, False), (False, True), (True, False)]:
            with block(outer), lock, block(inner):
                Account.objects.create()
        assert (balances(), Fence.objects.count(), taken()) == ([0, 0, 0], 0, [])

    def test_an_overtaken_holder_is_refused(self):
        for atomic in (False, True):
            with refused(), lock:
                Fence.objects.update(holder="later")
                with block(atomic):
                    Account.objects.create()
        assert balances() == []

    def test_a_router_or_an_alias_chooses_the_database(self):
        with self.settings(DATABASE_ROUTERS=[ToOther()]), lock:
            assert (Fence.objects.count(), Fence.objects.using("other").count()) == (0, 1)
        with distributed_lock("a", fenced="other"):
            assert (Fence.objects.count(), Fence.objects.using("other").count()) == (0, 1)

    def test_a_write_to_another_database_is_refused(self):
        with pytest.raises(InvalidLock), lock:
            Account.objects.using("other").create()
        assert not Account.objects.using("other").exists()

    def test_the_migrations_are_complete(self):
        call_command("makemigrations", "django_redislock", "--check", stdout=io.StringIO())


def commit_when_told(parent, database):
    wait_if_in_doubt = LeaseState.wait_if_in_doubt

    def pause_after_the_last_check(state):
        wait_if_in_doubt(state)
        parent.send("checked")
        parent.recv()

    LeaseState.wait_if_in_doubt = pause_after_the_last_check
    with default_database(database), refused(), distributed_lock("a", ttl=SHORT_TTL, fenced=True):
        Account.objects.create()


@only_on("postgresql", "mariadb")  # SQLite has one writer, so the next holder would wait
def test_a_process_frozen_after_the_guards_last_check_is_refused(database, server, spawn):
    frozen = spawn(commit_when_told, database)
    assert frozen.recv() == "checked"
    frozen.freeze()
    with lock:
        Account.objects.create(balance=100)
    frozen.send()
    frozen.thaw()
    frozen.recv()
    assert balances() == [100]


@pytest.mark.slow
@pytest.mark.timeout(360)  # it ends with the 200th commit, which a busy machine delays
def test_no_commit_is_lost_among_frozen_processes_and_deleted_keys(database, server):
    counts = race(database, server.client, fenced=True, commits=200, seconds=300)
    assert counts["commits"] >= 200
    assert counts["missing"] == 0, counts


@only_on("postgresql")
@pytest.mark.slow
def test_without_the_fence_some_are(database, server):
    def some_are_lost(seed):
        Account.objects.all().delete()
        return race(database, server.client, False, commits=200, seconds=10, seed=seed)["missing"]

    assert any(map(some_are_lost, range(10)))
