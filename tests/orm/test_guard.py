"""A holder that isn't sure of its lock sends no write and no commit."""

import asyncio
import contextlib
import io
import os
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery
from django.core.management import BaseCommand, call_command
from django.db import connection, connections, transaction
from django.http import StreamingHttpResponse
from django.test import TestCase

from django_redislock import LockBusy, LockLost, current_lease, distributed_lock, signals
from django_redislock.core.hold import Hold
from django_redislock.leases.state import LeaseState
from django_redislock.testing import lose_lease

from ..app.models import Account
from ..support.databases import in_another_thread, only_on
from ..support.locks import SHORT_TTL
from ..support.postgres import default_database
from ..support.waiting import await_until
from ..support.web import taken

pytestmark = pytest.mark.usefixtures("redislock")

RAW = "INSERT INTO app_account (balance) VALUES (%s)"


def raw(method, parameters):
    with connection.cursor() as cursor:
        getattr(cursor, method)(RAW, parameters)


WRITES = [
    lambda: Account.objects.create(),
    lambda: Account.objects.bulk_create([Account(), Account()]),
    lambda: Account.objects.update(balance=1),
    lambda: Account.objects.all().delete(),
    lambda: Account.objects.get_or_create(balance=9),
    lambda: raw("execute", [1]),
    lambda: raw("executemany", [[1], [2]]),
]


def balances():
    return sorted(Account.objects.values_list("balance", flat=True))


def lose_and_write():
    lose_lease()
    Account.objects.create()


def test_each_write_is_refused_though_the_error_is_caught(database, lock):
    with pytest.raises(LockLost), lock():
        Account.objects.create(balance=7)
        lose_lease()
        for write in WRITES:
            with pytest.raises(LockLost):
                write()
        assert balances() == [7], "reading still works"
    Account.objects.create(balance=8)
    assert balances() == [7, 8]


def test_a_transaction_inside_the_scope_rolls_back(database):
    hooks = []
    with pytest.raises(LockLost), distributed_lock("a"), transaction.atomic():
        Account.objects.create()
        transaction.on_commit(lambda: hooks.append("ran"))
        lose_lease()
    assert (balances(), hooks, connection.get_autocommit()) == ([], [], True)


def test_a_loss_between_the_scope_and_the_commit_rolls_back(database, lock):
    with pytest.raises(LockLost), transaction.atomic():
        with lock() as lease:
            Account.objects.create()
        lose_lease(lease)
    assert (balances(), taken()) == ([], [])


@pytest.mark.slow
@only_on("sqlite")
def test_a_loss_that_only_the_release_shows_is_raised_after_the_commit(database, server):
    with pytest.raises(LockLost), transaction.atomic():
        with distributed_lock("a"):
            pass
        server.client.set("lock:a", "someone else")
    assert connection.get_autocommit()


def test_rolling_back_works_and_what_came_before_the_savepoint_commits(database):
    with transaction.atomic():
        Account.objects.create(balance=1)
        with pytest.raises(LockLost), transaction.atomic(), distributed_lock("a"):
            Account.objects.create(balance=2)
            with transaction.atomic():
                lose_and_write()
        Account.objects.create(balance=3)
    assert balances() == [1, 3]


def test_a_lost_outer_lock_stops_writes_under_an_inner_one(database):
    with pytest.raises(LockLost), distributed_lock("outer"):
        lose_lease()
        with pytest.raises(LockLost, match="'outer'"), distributed_lock("inner", on_lost="log"):
            Account.objects.create()
    assert balances() == []


def test_other_threads_are_untouched(database, threads):
    with pytest.raises(LockLost), distributed_lock("a"):
        lose_lease()
        in_another_thread(threads, database, Account.objects.create).result()
    assert balances() == [0]


@only_on("sqlite")
def test_a_connection_that_opens_inside_a_callers_own_wrapper_stays_guarded(database):
    with default_database(database):
        with connection.execute_wrapper(lambda execute, *args: execute(*args)):
            balances()
        with pytest.raises(LockLost), distributed_lock("a"):
            lose_and_write()
        connection.close()
        with pytest.raises(LockLost), distributed_lock("a"):
            lose_and_write()
        assert (balances(), len(connection.execute_wrappers)) == ([], 1)


@pytest.mark.usefixtures("autocommit_off")
class TestAutocommitOff:
    @pytest.mark.parametrize("block", [contextlib.nullcontext, transaction.atomic])
    @pytest.mark.parametrize("end", ["commit", "rollback", "close"])
    def test_the_lock_lasts_until_the_end(self, block, end):
        Account.objects.update(balance=1)  # SQLite begins its transaction only with a write
        with block(), distributed_lock("a"):
            Account.objects.create()
        assert taken() == ["a"]
        getattr(connection, end)()
        assert (taken(), len(balances())) == ([], end == "commit")

    def test_a_lost_holders_commit_rolls_back(self):
        with distributed_lock("a") as lease:
            Account.objects.create()
        lose_lease(lease)
        with pytest.raises(LockLost):
            transaction.commit()
        transaction.commit()
        assert balances() == []

    @only_on("sqlite", "mariadb")
    def test_so_does_the_commit_that_turning_autocommit_on_implies(self):
        with pytest.raises(LockLost), distributed_lock("a"):
            Account.objects.create()
            lose_lease()
            transaction.set_autocommit(True)
        assert balances() == []


def test_the_async_orm_is_covered(database):
    @distributed_lock("a")
    async def job():
        await Account.objects.acreate(balance=1)
        with contextlib.suppress(asyncio.CancelledError):
            lose_lease()
            await asyncio.Event().wait()
        await Account.objects.acreate(balance=2)

    with pytest.raises(LockLost):
        async_to_sync(job)()
    assert balances() == [1]


def stream_of(job):
    async def chunks():
        yield await job()

    async def read():
        response = distributed_lock("a")(lambda: StreamingHttpResponse(chunks()))()
        try:
            await anext(aiter(response))
        finally:
            await sync_to_async(response.close)()

    return read


@pytest.mark.parametrize("locked", [distributed_lock("a"), stream_of])
def test_work_that_outlives_its_cancelled_scope_is_refused(database, locked):
    cancelled = threading.Event()

    def work():
        lose_lease()
        assert cancelled.wait(30)
        Account.objects.create()

    async def job():
        try:
            await sync_to_async(work)()
        finally:
            asyncio.get_running_loop().call_later(0.01, cancelled.set)

    with pytest.raises(LockLost):
        async_to_sync(locked(job))()
    assert balances() == []


def test_a_view_that_catches_its_own_timeout_holds_the_lock_until_the_work_ends(database):
    working, may_finish = threading.Event(), threading.Event()

    def work():
        working.set()
        assert may_finish.wait(30)
        Account.objects.create()

    @distributed_lock("a")
    async def view(returned):
        task = asyncio.ensure_future(sync_to_async(work)())
        await await_until(working.is_set)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(task, 0.001)
        returned.set()

    async def main():
        request = asyncio.create_task(view(returned := asyncio.Event()))
        await returned.wait()
        try:
            with pytest.raises(LockBusy):
                await distributed_lock("a", wait=0.1).aacquire()
        finally:
            may_finish.set()
        await request

    async_to_sync(main)()
    assert (balances(), taken()) == ([0], [])


def test_a_scope_that_left_no_work_behind_does_not_wait_for_the_orm_thread():
    may_finish = threading.Event()

    async def main():
        unrelated = asyncio.create_task(sync_to_async(may_finish.wait)(10))
        async with distributed_lock("a"), distributed_lock("b"):
            await asyncio.sleep(0)
        may_finish.set()
        return await unrelated

    assert asyncio.run(main())


@only_on("sqlite")
def test_streams_tasks_and_commands_are_covered(database):
    @distributed_lock("a")
    class Command(BaseCommand):
        requires_system_checks = ()

        def handle(self, *args, **options):
            lose_and_write()

    task = Celery(set_as_current=False, fixups=[]).task(distributed_lock("a")(lose_and_write))
    view = distributed_lock("a")(lambda: StreamingHttpResponse(lose_and_write() for _ in "x"))
    with pytest.raises(LockLost):
        call_command(Command(), stdout=io.StringIO())
    assert isinstance(task.apply().result, LockLost)
    with pytest.raises(LockLost):
        list(view())
    assert balances() == []


class TestDoubt:
    @pytest.fixture
    def doubt(self, monkeypatch):
        """Call it to put holds in doubt, with what is to happen once they are asked."""
        outcomes = []

        async def confirm(state, port):
            if outcomes:
                await port.call(outcomes.pop(), *state.holds)

        monkeypatch.setattr(
            LeaseState, "sure", property(lambda state: not (state.lost or outcomes))
        )
        monkeypatch.setattr(LeaseState, "confirm", confirm)
        return outcomes.append

    def test_a_write_waits_for_the_answer_and_a_read_does_not(self, database, doubt):
        seen = []
        with distributed_lock("a"):
            doubt(lambda hold: seen.append(balances()))
            balances()
            assert seen == []
            Account.objects.create()
        assert (seen, balances()) == ([[]], [0])

    def test_a_commit_waits_too(self, database, doubt):
        with pytest.raises(LockLost), transaction.atomic():
            with distributed_lock("a"):
                Account.objects.create()
            doubt(Hold.lose)
        assert balances() == []

    def test_check_waits(self, doubt):
        with distributed_lock("a", on_lost="log") as lease:
            doubt(Hold.lose)
            assert not lease.lost
            with pytest.raises(LockLost):
                lease.check()

    def test_on_a_loop_only_acheck_waits(self, doubt):
        async def main():
            async with distributed_lock("a", on_lost="log") as lease:
                doubt(Hold.lose)
                lease.check()
                with pytest.raises(LockLost):
                    await lease.acheck()

        asyncio.run(main())


@only_on("sqlite")
class TestOnLostLog:
    lock = distributed_lock("a", on_lost="log")

    def test_the_loss_is_logged_and_signalled_and_only_check_raises(
        self, database, caplog, cleanup
    ):
        heard = []

        def hear(name, **details):
            heard.append(name)

        signals.lock_lost.connect(hear)
        cleanup.callback(signals.lock_lost.disconnect, hear)
        with transaction.atomic(), self.lock as lease:
            lose_and_write()
            with self.lock, pytest.raises(LockLost):
                lease.check()
        assert (balances(), heard) == ([0], ["a"])
        assert "Lock 'a' was lost" in caplog.text

    def test_nothing_is_cancelled_or_cut_short(self, database):
        @self.lock
        async def job():
            lose_lease()
            await Account.objects.acreate()

        async_to_sync(job)()
        view = self.lock(lambda: StreamingHttpResponse(lose_and_write() or x for x in "xy"))
        assert list(view()) == [b"x", b"y"]
        lose_lease(lease := self.lock.acquire())
        lease.release()
        assert balances() == [0, 0, 0]


def write_when_told(parent, database, in_transaction):
    block = transaction.atomic if in_transaction else contextlib.nullcontext
    with default_database(database), pytest.raises(LockLost), distributed_lock("a", ttl=SHORT_TTL):
        with block():
            if in_transaction:
                Account.objects.create()
            parent.send("holding")
            parent.recv()
            if not in_transaction:
                Account.objects.create()


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_process_that_was_frozen_past_its_lease(database, server, spawn, in_transaction):
    frozen = spawn(write_when_told, database, in_transaction)
    assert frozen.recv() == "holding"
    frozen.freeze()
    with distributed_lock("a", wait=30):
        frozen.send()
        frozen.thaw()
        frozen.recv()
    assert balances() == []


def write_in_a_forked_child(parent, database):
    with default_database(database), distributed_lock("a"):
        if not (child := os.fork()):
            try:
                Account.objects.create(balance=current_lease().lost)
            finally:
                os._exit(0)
        os.waitpid(child, 0)


@only_on("sqlite")
def test_a_forked_worker_may_write(database, server, spawn):
    spawn(write_in_a_forked_child, database).recv()
    assert balances() == [1]


def end_the_transaction_in_a_forked_child(parent, database):
    with default_database(database), transaction.atomic():
        with distributed_lock("a"):
            pass
        if not (child := os.fork()):
            try:
                connections.close_all()  # as a child must, before it uses the database
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return distributed_lock("a").locked()


@only_on("sqlite")
def test_a_forked_child_does_not_free_what_its_parents_transaction_keeps(database, server, spawn):
    assert spawn(end_the_transaction_in_a_forked_child, database).recv()


class TestUnderTestCase(TestCase):
    databases = {"default", "other"}

    def test_a_write_to_any_database_is_refused(self):
        for alias in self.databases:
            with pytest.raises(LockLost), transaction.atomic(alias), distributed_lock("a"):
                lose_lease()
                with pytest.raises(LockLost):
                    Account.objects.using(alias).create()

    def test_the_outermost_block_stands_in_for_the_commit(self):
        with pytest.raises(LockLost), distributed_lock("a"), transaction.atomic():
            Account.objects.create()
            lose_lease()
        with pytest.raises(LockLost), transaction.atomic():
            with distributed_lock("a") as lease:
                Account.objects.create()
            lose_lease(lease)
        assert balances() == []

    def test_a_refused_write_leaves_the_test_able_to_look(self):
        with pytest.raises(LockLost), distributed_lock("a"):
            lose_and_write()
        assert balances() == []

    def test_a_block_without_a_savepoint_keeps_the_lock_too(self):
        with transaction.atomic(savepoint=False):
            with distributed_lock("a"):
                pass
            assert taken() == ["a"]
        assert taken() == []
