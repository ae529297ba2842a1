"""Trying a lock, asking about it, and other ways in which projects write their lock code."""

import asyncio
import contextlib
import math
import sys
import time

import dramatiq
import pytest
from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from celery import Celery
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from dramatiq.brokers.stub import StubBroker
from huey import MemoryHuey

from django_redislock import (
    InvalidLock,
    Lease,
    LockBusy,
    LockLost,
    LockUnavailable,
    current_lease,
    distributed_lock,
    force_release,
    get_lock,
    lock_name,
)
from django_redislock.leases.lease import state_of
from django_redislock.testing import fake_locks, held_elsewhere, lose_lease

from ..app.models import Account
from ..support.servers import free_port
from ..support.web import taken

pytestmark = pytest.mark.usefixtures("redislock")


def attempt(lock, body):
    with lock.attempt() as lease:
        assert current_lease() is lease
        return lease and body()


async def async_attempt(lock, body):
    async with lock.attempt() as lease:
        assert current_lease() is lease
        return lease and body()


def try_acquire(lock, body):
    if lease := lock.try_acquire():
        with lease:
            return body()


async def atry_acquire(lock, body):
    if lease := await lock.atry_acquire():
        async with lease:
            return body()


@pytest.mark.parametrize(
    "try_it", [attempt, try_acquire, async_to_sync(async_attempt), async_to_sync(atry_acquire)]
)
class TestTrying:
    def test_a_free_lock_is_taken_and_freed(self, try_it, lock):
        assert "a" in try_it(lock(), taken)
        assert taken() == []

    def test_a_busy_lock_gives_none_without_waiting(self, try_it, lock):
        with fake_locks(WAIT=math.inf), held_elsewhere("a"):
            assert try_it(lock(), pytest.fail) is None
            assert taken() == ["a"]

    def test_a_given_wait_counts(self, try_it):
        with distributed_lock("a", min_hold=0.1):
            pass
        assert try_it(distributed_lock("a", wait=30), taken) == ["a"]

    def test_it_answers_for_neither_the_body_nor_an_outage(self, try_it, use_redis):
        with held_elsewhere("b"), pytest.raises(LockBusy):
            try_it(distributed_lock("a"), distributed_lock("b", wait=0).acquire)
        use_redis(f"redis://127.0.0.1:{free_port()}/0")
        with pytest.raises(LockUnavailable):
            try_it(distributed_lock("a"), pytest.fail)

    def test_a_loss_is_raised(self, try_it):
        with pytest.raises(LockLost):
            try_it(distributed_lock("a"), lose_lease)

    def test_the_holder_is_labelled_with_the_caller(self, try_it):
        label = try_it(distributed_lock("a"), lambda: get_lock("a").holders[0].label)
        assert label.startswith(f"{__name__}.")


def test_an_attempt_reenters_and_try_acquire_contends():
    lock = distributed_lock("a")
    with lock as outer, lock.attempt() as inner:
        assert inner.id == outer.id
        assert lock.try_acquire() is None


def test_a_lease_opens_a_scope_once():
    with distributed_lock("a").acquire() as lease, distributed_lock("a", wait=0):
        assert taken() == ["a"]
    assert taken() == []
    with pytest.raises(LockLost, match="already been released"), lease:
        pytest.fail("the body ran")


class TestALeaseInsideItsOwnScope:
    @pytest.mark.parametrize("bare", [False, True])
    def test_it_reenters(self, lock, bare):
        with lock().acquire() if bare else lock() as lease:
            with lease as inner:
                assert inner is lease is current_lease()
            assert taken() == list(lease.names)
            lease.check()
        assert taken() == []

    def test_async_too(self):
        async def main():
            async with distributed_lock("a") as lease:
                async with lease:
                    pass
                return taken()

        assert (asyncio.run(main()), taken()) == (["a"], [])

    def test_a_failure_there_leaves_the_min_hold(self):
        with distributed_lock("a", min_hold=5) as lease, contextlib.suppress(KeyError), lease:
            raise KeyError
        assert get_lock("a").resting

    def test_a_loss_is_raised_by_both(self):
        with pytest.raises(LockLost), distributed_lock("a") as lease:
            with pytest.raises(LockLost), lease:
                lose_lease()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tasks don't count their cancellations")
def test_a_scope_leaves_a_cancellation_that_is_not_its_own_counted():
    async def main():
        with contextlib.suppress(asyncio.CancelledError):
            async with distributed_lock("a"):
                asyncio.current_task().cancel()
                await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("held", ["a", "b"])
def test_a_list_reenters_the_names_that_are_held_and_takes_the_others(held):
    with distributed_lock(held):
        with distributed_lock(["a", "b"]):
            assert taken() == ["a", "b"]
        assert taken() == [held]


def test_a_lease_is_lost_by_the_clock_while_the_keeper_hangs(monkeypatch):
    with pytest.raises(LockLost), distributed_lock("a", ttl=60) as lease:
        keeper = state_of(lease).keeper
        with keeper.mutex, monkeypatch.context() as patch:
            assert not lease.lost
            patch.setattr(keeper, "clock", lambda: time.monotonic() + 61)
            seen = lease.lost
    assert seen


def test_an_async_body_is_cancelled_as_soon_as_it_is_lost_and_not_at_its_deadline():
    @distributed_lock("a", ttl=3600)
    async def job():
        force_release("a")
        await asyncio.Event().wait()

    with pytest.raises(LockLost):
        asyncio.run(asyncio.wait_for(job(), 20))


def test_names_in_two_modes_cannot_be_handed_over():
    with distributed_lock("a"), distributed_lock(["a", "b"], shared=True) as lease:
        with pytest.raises(InvalidLock, match="in another mode"):
            lease.hand_over(within=60)


def test_the_loss_of_a_long_list_is_told_in_one_line():
    lease = distributed_lock([f"n{n:03}" for n in range(150)]).acquire()
    force_release("n149")
    with pytest.raises(LockLost, match=r"^Lock 'n000, .*, n009' \(and 140 more\) was") as caught:
        lease.release()
    assert caught.value.name == lease.name


def test_a_lease_has_only_its_documented_members():
    with distributed_lock("a") as lease:
        assert isinstance(lease, Lease)
        members = {name for name in dir(lease) if not name.startswith("_")}
    assert members >= {"acheck", "arelease", "check", "fence", "id", "lost", "names", "release"}
    assert not members & {"end", "holds", "state"}


@pytest.mark.parametrize("ask", ["locked", "alocked"])
def test_locked(lock, ask):
    def locked():
        method = getattr(lock(), ask)
        return method() if ask == "locked" else asyncio.run(method())

    with fake_locks(NAMESPACE=lambda: "acme"):
        assert locked() is False
        with held_elsewhere("a"):
            assert (locked(), taken()) == (True, ["acme:a"])


def test_model_instances_and_lock_name_are_keys():
    account = Account(pk=7)
    with distributed_lock([account, lock_name("owner:{account}", account=account)]):
        assert taken() == ["app.Account:7", "owner:app.Account:7"]


def test_stuck_after_reaches_the_core():
    with distributed_lock("a", stuck_after=math.inf) as lease:
        assert state_of(lease).holds[0].ticket.terms.stuck_after == math.inf


@pytest.mark.django_db(transaction=True)
class TestMinHoldInsideATransaction:
    def test_it_turns_later_calls_away(self):
        job = distributed_lock("a", on_busy="skip", min_hold=600)(lambda: "ran")
        with transaction.atomic():
            assert [job(), job(), job()] == ["ran", None, None]
        assert job() is None

    def test_a_run_that_was_rolled_back_does_not_count(self):
        job = distributed_lock("a", on_busy="skip", min_hold=600)(lambda: "ran")
        with transaction.atomic():
            with transaction.atomic():
                job()
                transaction.set_rollback(True)
            assert job() == "ran"

    def test_a_caller_that_waits_is_served_when_it_is_over(self):
        started = time.monotonic()
        with transaction.atomic():
            for _ in range(2):
                with distributed_lock("a", min_hold=0.2):
                    pass
            assert time.monotonic() - started >= 0.2
        with distributed_lock("a"):
            assert time.monotonic() - started >= 0.39


@pytest.mark.parametrize("kind", [HttpResponse, StreamingHttpResponse])
@pytest.mark.parametrize(("status", "left"), [(200, ["a"]), (302, ["a"]), (400, []), (503, [])])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_response_of_400_or_more_gets_no_min_hold(kind, status, left, is_async):
    def view():
        return kind("x", status=status)

    async def async_view():
        return view()

    lock = distributed_lock("a", min_hold=600)
    response = async_to_sync(lock(async_view))() if is_async else lock(view)()
    response.getvalue()
    if response.streaming:
        response._resource_closers[-1]()  # close() would also look after the database
    assert taken() == left


class TestInsideAnUnrelatedExceptBlock:
    def run(self, work):
        try:
            raise KeyError
        except KeyError:
            lease = distributed_lock("a", min_hold=600).acquire()
            try:
                work(lease)
            finally:
                lease.release()

    def test_min_hold_applies(self):
        self.run(Lease.check)
        assert taken() == ["a"]

    def test_a_loss_is_raised(self):
        with pytest.raises(LockLost):
            self.run(lose_lease)

    def test_the_works_own_exception_counts(self):
        with pytest.raises(ZeroDivisionError):
            self.run(lambda lease: 1 / 0)
        assert taken() == []

    def test_async_too(self):
        async def main():
            try:
                raise KeyError
            except KeyError:
                await (await distributed_lock("a", min_hold=600).aacquire()).arelease()

        asyncio.run(main())
        assert taken() == ["a"]


@pytest.mark.parametrize(
    ("queue", "make_task"),
    [
        (
            "Celery",
            lambda function: Celery(set_as_current=False, fixups=[]).task(function, shared=False),
        ),
        ("Huey", lambda function: MemoryHuey().task()(function)),
        ("Dramatiq", lambda function: dramatiq.actor(function, broker=StubBroker())),
    ],
)
def test_the_decorator_goes_below_a_task_decorator(queue, make_task):
    with pytest.raises(InvalidLock, match=f"below {queue}'s task decorator"):
        distributed_lock("a")(make_task(taken))
    make_task(distributed_lock("a")(taken))


class TestSyncCodeUnderAnAsyncScope:
    job = staticmethod(sync_to_async(distributed_lock("a", wait=0.05)(lambda: current_lease().id)))

    def test_a_function_that_the_scope_awaits_reenters(self):
        async def main():
            if not await sync_to_async(hasattr)(SyncToAsync.threadlocal, "current_task"):
                pytest.skip("this asgiref doesn't say which task is waiting")
            async with distributed_lock("a") as lease:
                assert await self.job() == lease.id
                assert taken() == ["a"]

        asyncio.run(main())
        assert taken() == []

    def test_one_that_may_run_beside_it_is_told_that_it_waits_for_itself(self):
        async def main():
            async with distributed_lock("a"):
                await asyncio.gather(self.job())

        with pytest.raises(LockBusy, match="waits for itself"):
            asyncio.run(main())


def test_a_deep_stack_of_scopes_finds_each_name():
    with contextlib.ExitStack() as stack:
        leases = [stack.enter_context(distributed_lock(f"n{n}")) for n in range(30)]
        for lease in leases:
            with distributed_lock(lease.name, wait=0) as inner:
                assert inner.id == lease.id
    assert taken() == []
