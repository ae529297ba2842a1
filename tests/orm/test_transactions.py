"""A lock that is left inside a transaction lasts until that transaction ends."""

import asyncio
import contextlib
import subprocess
import sys
import textwrap

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import IntegrityError, connection, transaction
from django.http import HttpResponse
from django.test import TestCase
from rest_framework.decorators import api_view
from rest_framework.exceptions import ValidationError

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    distributed_lock,
    get_lock,
    list_locks,
)
from django_redislock.testing import fake_locks, lose_lease

from ..app.models import Account, Order
from ..support.children import program_environment
from ..support.postgres import default_database
from ..support.waiting import await_until
from ..support.web import route, taken


@pytest.fixture
def atomic_requests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)


@contextlib.contextmanager
def rolled_back():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        yield
        raise ZeroDivisionError


@pytest.mark.usefixtures("redislock")
@pytest.mark.django_db(transaction=True, databases=["default", "other"])
class TestRealTransactions:
    @pytest.mark.parametrize("block", [transaction.atomic, rolled_back])
    def test_the_lock_lasts_until_the_end(self, lock, block):
        with block():
            with lock() as lease:
                Account.objects.create()
            assert taken() == list(lease.names)
        assert taken() == []

    def test_until_commit_can_be_turned_off(self, lock):
        with transaction.atomic():
            with lock(until_commit=False):
                pass
            assert taken() == []

    def test_an_explicit_release_waits_too(self, lock):
        lease = lock().acquire()
        with transaction.atomic():
            lease.release()
            assert "a" in taken()
        assert taken() == []

    def test_a_caught_exception_still_waits_for_the_commit(self, lock):
        with transaction.atomic():
            with pytest.raises(ZeroDivisionError), lock():
                raise ZeroDivisionError
            assert "a" in taken()
        assert taken() == []

    def test_a_failed_commit_frees_it(self, lock):
        with pytest.raises(IntegrityError), transaction.atomic():
            with lock(min_hold=60):
                Order.objects.create(account_id=404)  # the constraint is checked on commit
            assert "a" in taken()
        assert taken() == []

    def test_a_released_savepoint_does_not_free_it(self, lock):
        with transaction.atomic():
            with transaction.atomic(), lock():
                pass
            with rolled_back():
                pass
            assert "a" in taken()
        assert taken() == []

    def test_a_release_in_a_savepoint_that_rolls_back_still_waits(self, lock):
        with transaction.atomic():
            lease = lock().acquire()
            with pytest.raises(KeyError), transaction.atomic():
                lease.release()
                raise KeyError
            assert list_locks()
        assert not list_locks()

    def test_rolling_back_the_savepoint_around_the_scope_frees_it(self, lock):
        with transaction.atomic():
            with rolled_back(), lock():
                Account.objects.create()
            assert taken() == []

    def test_it_is_held_while_the_hooks_run_and_freed_though_one_raises(self, lock):
        seen = []
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: seen.append(taken()))
            transaction.on_commit(lambda: 1 / 0)
            with lock() as lease:
                pass
        assert (seen, taken()) == ([list(lease.names)], [])

    def test_a_transaction_on_another_database_counts(self, lock):
        with transaction.atomic("other"):
            with lock():
                pass
            assert "a" in taken()
        assert taken() == []

    @pytest.mark.parametrize("inner", [transaction.atomic, rolled_back])
    def test_with_two_databases_the_last_to_end_frees_it(self, lock, inner):
        with transaction.atomic("other"):
            with inner(), lock():
                pass
            assert "a" in taken()
        assert taken() == []

    def test_the_transaction_may_take_it_again(self, lock):
        with transaction.atomic():
            with lock() as first:
                pass
            with rolled_back(), lock(wait=0) as second:
                assert (second.id, second.fence) == (first.id, first.fence)
            lock(wait=0).acquire().release()
            assert len(get_lock("a").holders) == 1
        assert taken() == []

    def test_the_min_hold_of_an_inner_scope_keeps_the_transaction_out_too(self):
        with transaction.atomic():
            with distributed_lock("a"), distributed_lock("a", min_hold=60):
                pass
            assert distributed_lock("a").try_acquire() is None

    def test_a_lease_taken_again_outlives_the_commit(self, lock):
        with transaction.atomic():
            lock().acquire().release()
            lease = lock(wait=0).acquire()
        assert "a" in taken()
        lease.release()
        assert taken() == []

    def test_other_threads_may_not_take_it(self, lock, threads):
        with transaction.atomic():
            lock().acquire().release()
            with pytest.raises(LockBusy):
                threads.submit(distributed_lock("a", wait=0).acquire).result()

    def test_a_kept_reader_cannot_become_a_writer(self):
        with transaction.atomic():
            distributed_lock("a", shared=True).acquire().release()
            with pytest.raises(InvalidLock, match="stronger lock first"):
                distributed_lock("a").acquire()
        assert taken() == []

    @pytest.mark.parametrize(("block", "rests"), [(transaction.atomic, True), (rolled_back, False)])
    def test_min_hold_needs_a_commit(self, lock, block, rests):
        with block(), lock(min_hold=60):
            pass
        assert any(lock.resting for lock in list_locks()) is rests

    def test_a_loss_rolls_back_even_if_the_error_is_caught(self, lock):
        with transaction.atomic(), transaction.atomic("other"):
            with pytest.raises(LockLost), lock():
                Account.objects.create()
                Account.objects.using("other").create()
                lose_lease()
        assert not Account.objects.exists()
        assert not Account.objects.using("other").exists()
        assert taken() == []

    def test_a_loss_that_only_redis_knows_of_rolls_back(self, server):
        with transaction.atomic():
            with pytest.raises(LockLost), distributed_lock("a"):
                Account.objects.create()
                server.client.set("lock:a", "someone else")
        assert not Account.objects.exists()
        assert server.client.get("lock:a") == b"someone else"

    def test_release_reports_a_loss_and_the_transaction_rolls_back(self):
        def work(fail):
            lease = distributed_lock("a").acquire()
            try:
                Account.objects.create()
                lose_lease(lease)
                if fail:
                    raise ZeroDivisionError
            finally:
                lease.release()

        for fail in (False, True):
            with transaction.atomic(), pytest.raises(LockLost):
                work(fail)
        assert not Account.objects.exists()

    def test_with_autocommit_off_and_no_transaction_it_is_freed_on_leaving(self, cleanup):
        transaction.set_autocommit(False)
        cleanup.callback(transaction.set_autocommit, True)
        cleanup.callback(transaction.rollback)
        with distributed_lock("a"):
            Account.objects.create()
            transaction.commit()
        assert taken() == []

    def test_autocommit_may_be_turned_off_before_the_connection_is_open(self, tmp_path):
        with default_database({"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}):
            transaction.set_autocommit(False)
            with distributed_lock("a"), connection.cursor() as cursor:
                cursor.execute("CREATE TABLE work (done integer)")
                cursor.execute("INSERT INTO work VALUES (1)")
            assert taken() == ["a"]
            transaction.commit()
            assert taken() == []

    @pytest.mark.parametrize("close_in_scope", [True, False])
    def test_closing_the_connection_frees_it(self, tmp_path, close_in_scope):
        on_disk = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}
        with default_database(on_disk):
            with transaction.atomic():
                with distributed_lock("a"):
                    if close_in_scope:
                        connection.close()
                if not close_in_scope:
                    connection.close()
            assert taken() == []

    def test_an_async_scope_waits_for_its_callers_transaction(self, lock):
        @lock(wait=0)
        async def job():
            await Account.objects.acreate()

        with transaction.atomic():
            async_to_sync(job)()
            assert "a" in taken()
            async_to_sync(job)()
        assert taken() == []

    def test_a_loss_in_an_async_scope_rolls_back(self):
        @distributed_lock("a")
        async def job():
            await Account.objects.acreate()
            lose_lease()

        with transaction.atomic(), pytest.raises(LockLost):
            async_to_sync(job)()
        assert not Account.objects.exists()

    def test_sibling_tasks_do_not_both_take_a_kept_lock(self):
        async def siblings():
            tries = [distributed_lock("a", wait=0).aacquire() for _ in range(8)]
            outcomes = await asyncio.gather(*tries, return_exceptions=True)
            leases = [lease for lease in outcomes if not isinstance(lease, LockBusy)]
            for lease in leases:
                await lease.arelease()
            return len(leases)

        with transaction.atomic():
            distributed_lock("a").acquire().release()
            assert async_to_sync(siblings)() == 1
        assert taken() == []

    def test_an_async_release_does_not_queue_behind_a_sync_waiter(self):
        def wait_in_orm_thread():
            with distributed_lock("a", wait=10) as lease:
                return lease.fence

        async def main():
            async with distributed_lock("a") as lease:
                waiter = asyncio.create_task(sync_to_async(wait_in_orm_thread)())
                await await_until(lambda: get_lock("a").waiters)
            return lease.fence < await waiter

        assert asyncio.run(main())

    @pytest.mark.usefixtures("atomic_requests")
    @pytest.mark.parametrize(
        ("ending", "status"),
        [
            (lambda: None, 200),
            (lambda: 1 / 0, 500),
            (lambda: Order.objects.create(account_id=404), 500),
            (lose_lease, 500),
        ],
        ids=["success", "exception", "failed commit", "loss"],
    )
    def test_a_request_leaks_nothing(self, settings, client, ending, status):
        @distributed_lock("a")
        def view(request):
            Account.objects.create()
            ending()
            return HttpResponse()

        route(settings, view)
        client.raise_request_exception = False
        assert client.get("/").status_code == status
        assert Account.objects.exists() is (status == 200)
        assert taken() == []

    @pytest.mark.usefixtures("atomic_requests")
    def test_a_drf_400_leaks_nothing(self, settings, client):
        @api_view()
        @distributed_lock("a")
        def view(request):
            Account.objects.create()
            raise ValidationError("no")

        route(settings, view)
        assert client.get("/").status_code == 400
        assert not Account.objects.exists()
        assert taken() == []


class TestUnderTestCase(TestCase):
    """Nothing ever commits here, and the test's own transaction must not count."""

    def setUp(self):
        locks = fake_locks()
        locks.enable()
        self.addCleanup(locks.disable)

    def test_a_scope_frees_the_lock_on_leaving(self):
        with distributed_lock("a"):
            Account.objects.create()
        assert taken() == []

    def test_an_atomic_block_stands_in_for_the_transaction(self):
        for block in (transaction.atomic, rolled_back):
            with block():
                with transaction.atomic(), distributed_lock("a"):
                    pass
                with distributed_lock("a", wait=0):
                    pass
                assert taken() == ["a"]
            assert taken() == []

    def test_an_atomic_decorator_frees_it_after_each_call(self):
        job = transaction.atomic(distributed_lock("a")(taken))
        assert [job(), taken(), job(), taken()] == [["a"], [], ["a"], []]

    def test_a_block_marked_for_rollback_gets_no_min_hold(self):
        with transaction.atomic():
            with distributed_lock("a", min_hold=60):
                pass
            transaction.set_rollback(True)
        assert taken() == []

    def test_captured_hooks_are_only_the_programs_own(self):
        with self.captureOnCommitCallbacks() as hooks, transaction.atomic(), distributed_lock("a"):
            transaction.on_commit(print)
        assert hooks == [print]

    def test_a_loss_leaves_the_tests_own_transaction_usable(self):
        with pytest.raises(LockLost), distributed_lock("a"):
            lose_lease()
        assert not Account.objects.exists()

    async def test_an_async_test_frees_it_too(self):
        async with distributed_lock("a"):
            await Account.objects.acreate()
        assert taken() == []


@pytest.mark.slow
def test_a_transaction_that_began_before_the_import_counts():
    program = """
        import django
        from asgiref.sync import async_to_sync
        from django.db import transaction

        async def job():
            from django_redislock import distributed_lock, list_locks

            async with distributed_lock("a"):
                return list_locks

        django.setup()
        with transaction.atomic():
            list_locks = async_to_sync(job)()
            print(len(list_locks()))
        print(len(list_locks()))
    """
    output = subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(program)], env=program_environment(INSTALLED_APPS=[])
    )
    assert output.split() == [b"1", b"0"]
