"""A generator is locked until it ends or is closed, and guarded in each of its steps."""

import asyncio
import contextlib
import functools
import gc
import inspect

import pytest
from asgiref.sync import async_to_sync, sync_to_async

from django_redislock import InvalidLock, LockBusy, LockLost, current_lease, distributed_lock
from django_redislock.testing import held_elsewhere, lose_lease

from ..app.models import Account
from ..support.waiting import await_until
from ..support.web import taken

pytestmark = pytest.mark.usefixtures("redislock")

lock = distributed_lock("a", wait=0)


def returning(function):
    return lambda *args: function(*args)


@pytest.fixture(params=["a generator function", "a function that returns one"])
def locked(request):
    return lock if request.param == "a generator function" else lambda f: lock(returning(f))


def names():
    for _ in range(2):
        yield current_lease().name


async def async_names():
    for name in names():
        await asyncio.sleep(0)
        yield name


async def listed(generator):
    return [item async for item in generator]


def test_a_generator_function_stays_one_and_takes_the_lock_at_its_first_step():
    assert inspect.isgeneratorfunction(lock(names))
    assert inspect.isasyncgenfunction(lock(async_names))
    generator = lock(names)()
    assert taken() == []
    with held_elsewhere("a"), pytest.raises(LockBusy):
        next(generator)


def test_a_returned_one_has_the_lock_from_the_call():
    generator = lock(lambda: (row for row in range(2)))()
    assert (inspect.isgenerator(generator), taken()) == (True, ["a"])
    generator.close()
    assert taken() == []


def test_a_returned_async_one_that_is_closed_before_its_first_step():
    async def main():
        generator = lock(returning(async_names))()
        assert taken() == ["a"]
        await generator.aclose()
        await await_until(lambda: taken() == [])

    asyncio.run(main())


def test_any_thread_may_run_a_step_and_the_consumer_is_outside(locked, threads):
    generator = locked(names)()
    assert threads.submit(next, generator).result() == "a"
    assert (next(generator), current_lease(), taken()) == ("a", None, ["a"])
    assert (list(generator), taken()) == ([], [])


def test_values_and_exceptions_go_in_and_the_result_comes_out(locked):
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        return "result"

    generator = locked(echo)()
    seen = [next(generator), generator.send("sent"), generator.throw(KeyError())]
    with pytest.raises(StopIteration, match="result"):
        next(generator)
    assert (seen, taken()) == (["first", "sent", "caught"], [])


def test_values_and_exceptions_go_into_an_async_one(locked):
    async def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"

    async def main():
        generator = locked(echo)()
        seen = [await anext(generator), await generator.asend("sent")]
        return [*seen, await generator.athrow(KeyError()), await listed(generator)]

    assert (asyncio.run(main()), taken()) == (["first", "sent", "caught", []], [])


def test_a_step_reenters_and_its_own_blocks_go_along(locked, threads):
    def nested():
        with distributed_lock("b"):
            yield
            with lock:
                pass
            yield current_lease().name

    generator = locked(nested)()
    next(generator)
    assert current_lease() is None
    assert threads.submit(list, generator).result() == ["b"]
    assert taken() == []


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("fenced", [False, True])
def test_steps_in_tasks_of_their_own_cannot_write_after_a_loss(fenced):
    @distributed_lock("a", fenced=fenced)
    async def rows():
        try:
            await Account.objects.acreate(balance=1)
            yield current_lease()
            await Account.objects.acreate(balance=2)
            yield
        finally:
            await Account.objects.acreate(balance=3)

    async def keep_alive():
        generator = rows()
        lose_lease(await asyncio.ensure_future(anext(generator)))
        with pytest.raises(LockLost):
            await asyncio.ensure_future(anext(generator))
        await Account.objects.acreate(balance=4)

    async_to_sync(keep_alive)()
    assert [account.balance for account in Account.objects.order_by("pk")] == [1, 4]


@pytest.mark.django_db(transaction=True)
def test_a_task_that_a_step_has_started_belongs_to_the_generator():
    async def write(may_write):
        await may_write.wait()
        await Account.objects.acreate()

    @lock
    async def rows(may_write):
        yield asyncio.create_task(write(may_write)), current_lease()

    async def main():
        generator = rows(may_write := asyncio.Event())
        task, lease = await anext(generator)
        lose_lease(lease)
        await generator.aclose()
        may_write.set()
        await task

    with pytest.raises(LockLost):
        async_to_sync(main)()


def test_a_step_that_waits_is_stopped_by_a_loss(locked):
    async def rows():
        lose_lease()
        yield await asyncio.Event().wait()

    with pytest.raises(LockLost):
        asyncio.run(asyncio.wait_for(listed(locked(rows)()), 20))


def test_the_clean_up_of_one_that_is_dropped_runs_inside_the_scope(locked):
    seen = []

    def rows():
        try:
            yield
        finally:
            seen.append((lock.owned(), taken()))

    next(locked(rows)())
    assert (seen, taken()) == ([(True, ["a"])], [])


@pytest.mark.parametrize("dropped", [True, False])
def test_so_does_that_of_an_async_one_also_as_the_loop_shuts_down(locked, dropped, caplog):
    seen, kept = [], []

    async def rows():
        try:
            yield
        finally:
            await sync_to_async(gc.isenabled)()
            seen.append((lock.owned(), taken()))

    async def main():
        kept.append(locked(rows)())
        await anext(kept[0])
        if dropped:
            kept.clear()
            await await_until(lambda: taken() == [])

    asyncio.run(main())
    assert (seen, taken(), caplog.messages) == ([(True, ["a"])], [], [])


@pytest.mark.parametrize(("on_busy", "items"), [("skip", []), (lambda busy: ["busy"], ["busy"])])
def test_on_busy_supplies_the_items(on_busy, items):
    turning_away = distributed_lock("a", on_busy=on_busy)
    with held_elsewhere("a"):
        assert list(turning_away(names)()) == items
        assert asyncio.run(listed(turning_away(async_names)())) == items


def test_behind_a_plain_decorator_an_async_one_waits_without_blocking_the_loop():
    rows = distributed_lock("a")(functools.wraps(async_names)(returning(async_names)))

    async def main():
        return await asyncio.gather(listed(rows()), listed(rows()))

    assert asyncio.run(main()) == [["a", "a"], ["a", "a"]]


def test_under_contextmanager_it_is_refused(locked):
    async def enter():
        async with contextlib.asynccontextmanager(locked(async_names))():
            pytest.fail("the block ran")

    with pytest.raises(InvalidLock, match="Write `with distributed_lock"):
        contextlib.contextmanager(locked(names))().__enter__()
    with pytest.raises(InvalidLock, match="Write `with distributed_lock"):
        asyncio.run(enter())
    assert taken() == []


def test_a_context_manager_may_read_one(locked):
    @contextlib.contextmanager
    def prepared():
        yield [*locked(names)()]

    with prepared() as found:
        assert found == ["a", "a"]


def test_a_task_cannot_be_a_generator():
    with pytest.raises(InvalidLock, match="a task queue would never run its body"):
        distributed_lock("a", on_busy="retry")(names)
