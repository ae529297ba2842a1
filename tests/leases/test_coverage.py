"""Work that began inside a scope belongs to it, and the code after the block is free."""

import asyncio
import contextlib
import contextvars
import gc

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from django_redislock import (
    InvalidLock,
    LockLost,
    current_lease,
    distributed_lock,
    force_release,
    lock_name,
)
from django_redislock.leases import tracer
from django_redislock.leases.scope import Scope
from django_redislock.testing import fake_locks, held_elsewhere, lose_lease

from ..app.models import Account
from ..support.databases import database, only_on  # noqa: F401
from ..support.web import taken

lock = distributed_lock("a")


def balances():
    return sorted(Account.objects.values_list("balance", flat=True))


def hold_until_told(parent):
    with distributed_lock("a"):
        parent.send("holding")
        parent.recv()


@pytest.mark.slow
@only_on("postgresql")
@pytest.mark.parametrize("fenced", [False, True])
def test_a_child_task_cannot_write_beside_the_next_holder(database, server, spawn, fenced):  # noqa: F811
    async def child(may_write):
        await may_write.wait()
        await Account.objects.acreate(balance=1)

    async def parent():
        may_write = asyncio.Event()
        try:
            async with distributed_lock("a", fenced=fenced):
                task = asyncio.create_task(child(may_write))
                force_release("a")
                await asyncio.wait([task])
        except LockLost:
            await Account.objects.acreate(balance=2)
        assert spawn(hold_until_told).recv() == "holding"
        may_write.set()
        await task

    with pytest.raises(LockLost):
        async_to_sync(parent)()
    assert balances() == [2]


@pytest.mark.usefixtures("redislock")
@pytest.mark.django_db(transaction=True)
class TestWorkThatOutlivesItsScope:
    def context_of_work(self):
        with pytest.raises(LockLost), lock:
            work = contextvars.copy_context()
            lose_lease()
        return work

    def test_after_a_loss_it_cannot_write_and_can_find_out(self):
        work = self.context_of_work()
        with pytest.raises(LockLost):
            work.run(Account.objects.create, balance=1)
        with pytest.raises(LockLost):
            work.run(current_lease).check()
        Account.objects.create(balance=2)
        assert (work.run(balances), current_lease()) == ([2], None)

    def test_a_loss_while_the_transaction_keeps_the_lock_counts(self):
        with pytest.raises(LockLost), transaction.atomic():
            with lock as lease:
                work = contextvars.copy_context()
            lose_lease(lease)
        with pytest.raises(LockLost):
            work.run(Account.objects.create)

    @pytest.mark.parametrize(("on_lost", "loses"), [("raise", False), ("log", True)])
    def test_it_is_free_after_a_good_end_or_where_a_loss_is_only_logged(self, on_lost, loses):
        with distributed_lock("a", on_lost=on_lost):
            work = contextvars.copy_context()
            if loses:
                lose_lease()
        work.run(Account.objects.create)
        assert (balances(), work.run(current_lease)) == ([0], None)

    def test_only_taking_that_very_lock_anew_lets_it_write(self):
        work = self.context_of_work()
        for other in (distributed_lock("b"), distributed_lock("a", shared=True)):
            with pytest.raises(LockLost):
                work.run(other(Account.objects.create))
        work.run(lock(Account.objects.create))
        assert balances() == [0]

    @pytest.mark.parametrize("ends_elsewhere", [False, True])
    def test_a_generators_lost_block_does_not_stay_with_its_consumer(self, threads, ends_elsewhere):
        def rows():
            with lock:
                yield lose_lease()

        next(generator := rows())
        with distributed_lock("b"):
            if ends_elsewhere:
                threads.submit(contextvars.copy_context().run, generator.close).result()
            generator.close()
            Account.objects.create()
        Account.objects.create()
        assert balances() == [0, 0]


@pytest.mark.usefixtures("redislock")
class TestABlockInsideAnAsyncGenerator:
    @staticmethod
    async def rows(step=lambda: asyncio.sleep(0)):
        async with lock as lease:
            for _ in range(3):
                yield lease
                await step()

    def test_a_loss_between_two_steps_is_no_bare_cancellation(self):
        async def consumer():
            async for lease in self.rows():
                if not lease.lost:
                    lose_lease(lease)
                for _ in range(5):  # the turns of the loop that a cancellation needs
                    await asyncio.sleep(0)

        with pytest.raises(LockLost):
            asyncio.run(consumer())

    @pytest.mark.parametrize("default", [(), (None,)])
    def test_the_next_step_that_waits_is_stopped(self, default):
        async def consumer():
            generator = self.rows(step=asyncio.Event().wait)
            lose_lease(await anext(generator))
            await asyncio.sleep(0.001)
            await anext(generator, *default)

        with pytest.raises(LockLost):
            asyncio.run(asyncio.wait_for(consumer(), 20))

    def test_the_block_of_a_context_manager_is_still_stopped(self):
        @contextlib.asynccontextmanager
        async def locked():
            async with lock:
                yield

        async def main():
            async with locked():
                lose_lease()
                await asyncio.Event().wait()

        with pytest.raises(LockLost):
            asyncio.run(asyncio.wait_for(main(), 20))


@pytest.mark.usefixtures("redislock")
@pytest.mark.parametrize("overlap", [0, 3])
def test_tasks_that_start_each_other_leave_nothing_behind(overlap):
    def alive():
        gc.collect()
        return sum(issubclass(type(one), Scope | tracer._Dye) for one in gc.get_objects())

    async def main():
        turns = 60
        has_begun = [asyncio.Event() for _ in range(turns + overlap)]
        counted = asyncio.Future()
        running = set()

        async def turn(n):
            async with distributed_lock(f"turn:{n}" if overlap else "a"):
                has_begun[n].set()
                if n + 1 == turns:
                    counted.set_result(alive())
                    for event in has_begun:
                        event.set()
                    return
                running.add(task := asyncio.create_task(turn(n + 1)))
                task.add_done_callback(running.discard)
                await has_begun[n + overlap].wait()

        await turn(0)
        await counted
        await asyncio.gather(*running)
        return counted.result()

    before = alive()
    assert asyncio.run(main()) - before < 40


@pytest.mark.usefixtures("redislock")
@pytest.mark.parametrize(
    "owned", [lambda lock: lock.owned(), lambda lock: async_to_sync(lock.aowned)()]
)
class TestOwned:
    def test_inside_scopes_of_all_its_names(self, owned):
        both = distributed_lock(["a", "b"])
        with fake_locks(NAMESPACE=lambda: "acme"), lock:
            assert (owned(lock), owned(both)) == (True, False)
            with distributed_lock("b"):
                assert owned(both)
        assert not owned(lock)

    def test_not_for_another_holder_or_another_thread(self, owned, threads):
        with held_elsewhere("a"):
            assert not owned(lock)
        with lock:
            assert not threads.submit(owned, lock).result()

    def test_not_after_a_release_or_a_loss(self, owned):
        with lock as lease:
            lease.release()
            assert not owned(lock)
        with pytest.raises(LockLost), lock:
            lose_lease()
            after_the_loss = owned(lock)
        assert after_the_loss is False

    @pytest.mark.django_db(transaction=True)
    def test_while_its_transaction_keeps_it(self, owned, threads):
        seen = []
        with transaction.atomic():
            with lock:
                transaction.on_commit(lambda: seen.append(owned(lock)))
            seen += [owned(lock), threads.submit(owned, lock).result()]
        assert (seen, owned(lock)) == ([True, False, True], False)


def test_owned_follows_the_code_into_sync_to_async_and_makes_no_request(redislock, monkeypatch):
    async def main():
        async with lock as lease:
            with monkeypatch.context() as patch:
                for method in ("any_taken", "inspect"):
                    patch.setattr(lease._state.keeper.backend, method, None)
                return lock.owned(), await sync_to_async(lock.owned)()

    assert asyncio.run(main()) == (True, True)


@pytest.mark.usefixtures("redislock")
class TestMistakes:
    def test_an_attempt_is_no_condition(self):
        with pytest.raises(InvalidLock, match=r"with lock.attempt\(\) as lease"):
            if lock.attempt():
                pytest.fail("the body ran")

    @pytest.mark.parametrize("use", ["__enter__", "acquire", "locked", "owned"])
    def test_a_decorators_template_is_no_name(self, use):
        distributed_lock("parcel:{pk}")(lambda pk: None)
        with pytest.raises(InvalidLock, match=r"lock_name\('parcel:\{pk\}'"):
            getattr(distributed_lock(["other", "parcel:{pk}"]), use)()
        assert taken() == []

    def test_other_braces_stay_text(self):
        distributed_lock("parcel:{pk}")(lambda pk: None)
        with distributed_lock(["parcel:{id}", lock_name("parcel:{pk}", pk="{pk}")]):
            assert taken() == ["parcel:{id}", "parcel:{pk}"]

    def test_an_exit_that_was_looked_up_and_is_not_used(self):
        unused = lock.__exit__
        lock.__enter__()
        lock.__exit__(None, None, None)
        assert taken() == []
        with pytest.raises(RuntimeError, match="more often than it was entered"):
            unused(None, None, None)

    def test_a_release_inside_an_except_block_raises_the_loss(self):
        lease = lock.acquire()
        force_release("a")
        with pytest.raises(LockLost):
            try:
                raise Account.DoesNotExist
            except Account.DoesNotExist:
                lease.release()
