"""What every mode of lock promises, sync and async, on fakeredis and on real servers."""

import asyncio
import contextlib
import gc
import math
import pickle
import time

import pytest

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    current_lease,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
    signals,
)

from ..support.locks import SHORT_TTL, in_each_mode, is_free, wait_until_held_for, waiters
from ..support.waiting import await_until, wait_until

pytestmark = pytest.mark.usefixtures("any_backend")


def test_with_block_excludes_then_frees(lock):
    with lock() as lease:
        assert not is_free()
        assert current_lease() is lease
        assert not lease.lost
        lease.check()
    assert current_lease() is None
    assert list_locks() == []


def test_async_with_block_excludes_then_frees(lock):
    async def main():
        async with lock() as lease:
            assert current_lease() is lease
            with pytest.raises(LockBusy):
                await distributed_lock("a", wait=0).aacquire()

    asyncio.run(main())
    assert list_locks() == []


def test_decorator_excludes_then_frees(lock):
    @lock()
    def job():
        return is_free()

    @lock()
    async def async_job():
        return await asyncio.to_thread(is_free)

    assert (job(), asyncio.run(async_job())) == (False, False)
    assert list_locks() == []


def test_an_exception_frees_the_lock(lock):
    with pytest.raises(KeyError), lock():
        raise KeyError
    assert is_free()


def test_release_works_from_another_thread_and_twice(lock, threads):
    lease = lock().acquire()
    threads.submit(lease.release).result()
    successor = distributed_lock("a", wait=0).acquire()
    lease.release()
    asyncio.run(lease.arelease())
    assert not lease.lost
    with pytest.raises(LockLost, match="already been released"):
        lease.check()
    successor.release()


def test_fences_rise_and_ids_differ(lock):
    leases = []
    for _ in range(20):
        with lock() as lease:
            leases.append(lease)
    fences = [lease.fence for lease in leases]
    assert fences == sorted(set(fences))
    assert len({lease.id for lease in leases}) == 20


def test_the_body_never_runs_when_the_wait_runs_out(lock):
    holder = distributed_lock("a").acquire()
    started = time.monotonic()
    with pytest.raises(LockBusy, match="test_the_body_never_runs") as caught, lock(wait=0.2):
        pytest.fail("the body ran")
    assert time.monotonic() - started >= 0.2
    assert [(info.name, info.waiters) for info in list_locks()] == [("a", 0)]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.name, copy.holder.id) == (str(caught.value), "a", holder.id)
    holder.release()


def test_a_waiter_is_handed_the_lock(lock, threads):
    holder = distributed_lock("a").acquire()
    waiting = threads.submit(lock(wait=math.inf).acquire)
    wait_until(waiters)
    holder.release()
    assert not is_free(), "a newcomer jumped the queue"
    lease = waiting.result()
    assert lease.fence > holder.fence
    lease.release()


def test_the_lease_is_renewed(cleanup):
    locks = in_each_mode(ttl=SHORT_TTL)
    leases = {name: cleanup.enter_context(lock) for name, lock in locks.items()}
    for name, lease in leases.items():
        wait_until_held_for(2.5 * SHORT_TTL, name)
        assert not is_free(name)
        assert not lease.lost


def test_a_dropped_lease_expires():
    locks = in_each_mode(ttl=SHORT_TTL)
    for lock in locks.values():
        lock.acquire()
    gc.collect()
    wait_until(lambda: all(map(is_free, locks)), pause=0.1)


def test_max_hold_ends_the_lease_before_another_gets_it(threads):
    def outstay(name, lock):
        started = time.monotonic()
        with pytest.raises(LockLost), lock as lease:
            successor = distributed_lock(name).acquire()
            assert lease.lost
            assert time.monotonic() - started > SHORT_TTL * 0.9
        successor.release()

    locks = in_each_mode(max_hold=SHORT_TTL)
    list(threads.map(outstay, locks, locks.values()))


def test_min_hold_keeps_the_lock_after_success_only(lock):
    with pytest.raises(KeyError), lock(min_hold=60):
        raise KeyError
    assert is_free()
    started = time.monotonic()
    with lock(min_hold=1):
        pass
    with distributed_lock("a"):
        assert time.monotonic() - started >= 0.99
    with lock(min_hold=60):
        pass
    assert get_lock("a").resting


def test_loss_is_raised_on_leaving_but_never_hides_the_bodys_error(lock):
    with pytest.raises(LockLost), lock() as lease:
        force_release("a")
        wait_until(lambda: lease.lost)
    with pytest.raises(KeyError), lock():
        force_release("a")
        raise KeyError
    assert list_locks() == []


def test_an_async_body_is_cancelled_when_the_lease_is_lost(lock):
    async def main():
        with pytest.raises(LockLost):
            async with lock():
                await asyncio.to_thread(force_release, "a")
                await asyncio.Event().wait()
        await asyncio.sleep(0)  # no cancellation is left pending

    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_nested_scope_reenters(lock):
    with lock() as outer:
        with lock(wait=0) as inner:
            assert (inner.id, inner.fence) == (outer.id, outer.fence)
        assert current_lease() is outer
        assert not is_free()
    assert is_free()


def test_threads_and_tasks_inside_a_scope_contend(threads):
    lock = distributed_lock("a", wait=0)

    def enter():
        with lock:
            pass

    async def aenter():
        async with lock:
            pass

    async def main():
        async with lock:
            for contender in (asyncio.create_task(aenter()), asyncio.to_thread(enter)):
                with pytest.raises(LockBusy):
                    await contender
            await aenter()

    asyncio.run(main())
    with lock:
        assert isinstance(threads.submit(enter).exception(), LockBusy)


def test_scopes_may_end_out_of_order():
    def inside():
        with distributed_lock("a"):
            yield

    outer, inner = inside(), inside()
    next(outer), next(inner)
    outer.close()
    assert not is_free()
    inner.close()
    assert is_free()


@pytest.mark.slow
def test_one_description_serves_many_threads(threads):
    lock, total = distributed_lock("a", wait=60), [0]

    def add(_):
        with lock:
            before = total[0]
            time.sleep(0.0005)
            total[0] = before + 1

    list(threads.map(add, range(100)))
    assert total == [100]


def test_cancelling_a_waiter_leaves_the_queue(lock):
    async def main():
        async with distributed_lock("a"):
            waiting = asyncio.create_task(lock().aacquire())
            await await_until(waiters)
            waiting.cancel()
            await asyncio.wait([waiting])
            assert waiters() == 0

    asyncio.run(main())
    assert list_locks() == []


@pytest.mark.parametrize(
    "name", ["é 世界 🔒", " a b ", "{x}", "}", "*?[a]\\", "a\r\nb", "\0", "\ud83d", "n" * 1024]
)
def test_any_name_works(name):
    with distributed_lock(name):
        assert not is_free(name)
        assert is_free(name[:-1] + "o")
        assert len(list_locks()) == 1
    assert is_free(name)


def test_signals_carry_the_times(cleanup):
    seen = []

    def record(signal, name, **details):
        seen.append((signal, name, sorted({"waited", "held"} & set(details))))

    for signal in (
        signals.lock_acquired,
        signals.lock_released,
        signals.lock_busy,
        signals.lock_lost,
    ):
        signal.connect(record)
        cleanup.callback(signal.disconnect, record)
    with distributed_lock("a"):
        assert not is_free()
    with contextlib.suppress(LockLost), distributed_lock("b"):
        force_release("b")
    wait_until(lambda: len(seen) == 5)
    assert seen == [
        (signals.lock_acquired, "a", ["waited"]),
        (signals.lock_busy, "a", ["waited"]),
        (signals.lock_released, "a", ["held", "waited"]),
        (signals.lock_acquired, "b", ["waited"]),
        (signals.lock_lost, "b", ["held", "waited"]),
    ]


class TestReaders:
    def test_neighbours_enter_together_and_a_writer_is_not_starved(self, threads):
        reader, writer = distributed_lock("a", shared=True), distributed_lock("a")
        first = reader.acquire()
        queue = []
        for lock in (writer, reader, reader, writer, reader):
            queue.append(threads.submit(lock.acquire))
            wait_until(lambda: waiters() == len(queue))
        first.release()
        for turn in ([0], [1, 2], [3], [4]):
            leases = [queue[place].result() for place in turn]
            assert {holder.id for holder in get_lock("a").holders} == {x.id for x in leases}
            for lease in leases:
                lease.release()

    def test_a_writer_that_gives_up_lets_the_readers_behind_it_in(self, threads):
        with distributed_lock("a", shared=True):
            writer = threads.submit(distributed_lock("a", wait=SHORT_TTL).acquire)
            wait_until(waiters)
            distributed_lock("a", shared=True).acquire().release()
            assert isinstance(writer.exception(), LockBusy)

    def test_going_from_shared_to_exclusive_is_refused(self):
        with distributed_lock("a", shared=True):
            with pytest.raises(InvalidLock, match="wait for itself"), distributed_lock("a"):
                pass
        with distributed_lock("a"), distributed_lock("a", shared=True, wait=0):
            assert get_lock("a").mode == "exclusive"


@pytest.mark.parametrize("mode", [{"shared": True}, {"limit": 2}])
def test_a_dead_member_of_a_group_expires_while_the_others_renew(mode):
    with distributed_lock("a", ttl=SHORT_TTL, **mode) as alive:
        distributed_lock("a", ttl=SHORT_TTL / 2, **mode).acquire()
        wait_until(lambda: [one.id for one in get_lock("a").holders] == [alive.id], pause=0.05)
        distributed_lock("a", wait=0, **mode).acquire().release()


class TestSemaphores:
    def test_at_most_the_limit_hold(self, threads):
        permit = distributed_lock("a", limit=3)
        leases = [permit.acquire() for _ in range(3)]
        waiting = threads.submit(permit.acquire)
        wait_until(waiters)
        leases.pop(1).release()
        leases.append(waiting.result())
        assert (get_lock("a").limit, len(get_lock("a").holders)) == (3, 3)
        for lease in leases:
            lease.release()
        assert list_locks() == []

    def test_callers_with_another_limit_wait_their_turn(self, threads):
        with distributed_lock("a", limit=2):
            with pytest.raises(LockBusy):
                distributed_lock("a", limit=3, wait=0).acquire()
            waiting = [threads.submit(distributed_lock("a", limit=3).acquire) for _ in range(3)]
            wait_until(lambda: waiters() == 3)
        leases = [one.result() for one in waiting]
        assert (get_lock("a").limit, len(get_lock("a").holders)) == (3, 3)
        for lease in leases:
            lease.release()


class TestSeveralKeys:
    def test_all_or_none(self):
        with distributed_lock("b"):
            with pytest.raises(LockBusy, match="'b'"):
                distributed_lock(["a", "b", "c"], wait=0.1).acquire()
            assert [info.name for info in list_locks()] == ["b"]

    def test_opposite_transfers_never_deadlock(self, threads):
        @distributed_lock(["account:{source}", "account:{target}"], wait=60)
        def transfer(source, target):
            return current_lease().names

        names = set(threads.map(transfer, [1, 2] * 30, [2, 1] * 30))
        assert names == {("account:1", "account:2")}

    @pytest.mark.parametrize(("outer", "inner"), [(["a", "b"], "a"), ("a", ["a", "b"])])
    def test_nested_scopes_have_one_fence(self, outer, inner):
        with distributed_lock(outer) as outer_lease, distributed_lock(inner) as inner_lease:
            assert outer_lease.fence == inner_lease.fence == get_lock("a").holders[0].fence

    def test_max_hold_counts_from_the_last_grant(self, threads):
        with distributed_lock("b"):
            both = distributed_lock(["a", "b"], wait=math.inf, max_hold=SHORT_TTL)
            taking = threads.submit(both.acquire)
            wait_until(lambda: waiters("b"))
            wait_until(lambda: get_lock("b").queue[0].waiting_for > 1.2 * SHORT_TTL, pause=0.05)
        lease = taking.result()
        assert not lease.lost
        wait_until(lambda: lease.lost)

    def test_a_nested_scope_takes_only_what_is_new(self):
        with distributed_lock("a"):
            with distributed_lock(["a", "b", "b"], wait=0):
                assert not is_free("b")
            assert (is_free("a"), is_free("b")) == (False, True)
