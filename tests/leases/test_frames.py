"""Two things read the call stack, and a move of our code could break either in silence."""

import asyncio
import contextlib

import pytest

from django_redislock import aresume, distributed_lock, get_lock, resume
from django_redislock.leases.runners import collector_has_interrupted_us

from ..support.children import ROOT


def label():
    return get_lock("a").holders[0].label


def by_with(lock):
    with lock:
        return label()


def by_attempt(lock):
    with lock.attempt():
        return label()


def by_exit_stack(lock):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock)
        return label()


def by_acquire(lock):
    with lock.acquire():
        return label()


def by_try_acquire(lock):
    with lock.try_acquire():
        return label()


def by_resume(lock):
    with resume(hand_over(lock)):
        return label()


async def by_async_with(lock):
    async with lock:
        return label()


async def by_async_attempt(lock):
    async with lock.attempt():
        return label()


async def by_async_exit_stack(lock):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(lock)
        return label()


async def by_aacquire(lock):
    async with await lock.aacquire():
        return label()


async def by_atry_acquire(lock):
    async with await lock.atry_acquire():
        return label()


async def by_aresume(lock):
    async with await aresume(await asyncio.to_thread(hand_over, lock)):
        return label()


def hand_over(lock):
    return lock.acquire().hand_over(within=60)


@pytest.mark.parametrize("take", [one for name, one in globals().items() if name.startswith("by_")])
def test_a_holder_is_labelled_with_the_function_that_took_the_lock(take):
    found = take(distributed_lock("a"))
    if asyncio.iscoroutine(found):
        found = asyncio.run(found)
    assert found == f"{__name__}.{take.__name__}"


def modules_with_a_mutex():
    for path in sorted((ROOT / "django_redislock").rglob("*.py")):
        if "= Mutex(" in path.read_text():
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts)


def is_noticed_inside(module):
    """Close a generator from a frame of that module, as the garbage collector may."""
    answers = []

    def generator():
        try:
            yield
        finally:
            answers.append(collector_has_interrupted_us())

    started = generator()
    next(started)
    exec("started.close()", {"__name__": module, "started": started})
    return answers.pop()


def test_the_collector_is_noticed_in_each_module_that_has_a_mutex():
    modules = list(modules_with_a_mutex())
    assert modules
    assert [module for module in modules if not is_noticed_inside(module)] == []
    assert not is_noticed_inside("shop.views")
