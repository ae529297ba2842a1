"""What a type checker must see. mypy checks this file, and nothing runs it.

Strict mypy reports an ignore that is not needed, so each one asserts an error.
"""

import math
from contextlib import AsyncExitStack, ExitStack
from datetime import timedelta

from django.core.management import BaseCommand
from django.db.models import Model
from typing_extensions import assert_type

from django_redislock import Lease, aresume, current_lease, distributed_lock, lock_name, resume
from django_redislock.tasks import aenqueue_once, enqueue_once, unique


@distributed_lock("order:{pk}", ttl=timedelta(minutes=1), wait=0.5)
def function(pk: int, *, note: str = "") -> bytes:
    return note.encode() * pk


@distributed_lock(lambda pk: [f"order:{pk}", "stock"])
async def coroutine(pk: int) -> str:
    return str(pk)


@distributed_lock("nightly")
class Command(BaseCommand):
    @distributed_lock("step:{number}")
    def step(self, number: int) -> float:
        return number / 2


async def callers() -> None:
    assert_type(function(1, note="x"), bytes)
    assert_type(await coroutine(1), str)
    assert_type(Command().step(1), float)
    function("1")  # type: ignore[arg-type]
    await coroutine()  # type: ignore[call-arg]
    Command().step("1")  # type: ignore[arg-type]
    distributed_lock("a", on_busy="ignore")  # type: ignore[call-overload]

    with distributed_lock("a") as lease:
        assert_type(lease, Lease)
    async with distributed_lock("a") as lease:
        assert_type(lease.fence, int)
    assert_type(distributed_lock("a").acquire(), Lease)
    assert_type(await distributed_lock("a").aacquire(), Lease)
    assert_type(current_lease(), Lease | None)


@distributed_lock("order:{pk}", on_busy="skip", min_hold=60)
def may_skip(pk: int) -> str:
    return str(pk)


@distributed_lock("order:{pk}", on_busy="skip")
async def coroutine_may_skip(pk: int) -> str:
    return str(pk)


@distributed_lock("nightly", on_busy="skip")
class SkippingCommand(BaseCommand):
    @distributed_lock("step:{number}", on_busy="skip")
    def step(self, number: int) -> float:
        return number / 2


async def callers_that_may_be_skipped() -> None:
    assert_type(may_skip(1), str | None)
    assert_type(await coroutine_may_skip(1), str | None)
    assert_type(SkippingCommand().step(1), float | None)
    may_skip("1")  # type: ignore[arg-type]
    assert_type(distributed_lock("a", on_busy="skip").locked(), bool)
    assert_type(distributed_lock("a", methods=["POST"], replica_reads=True).owned(), bool)
    assert_type(await distributed_lock("a").aowned(), bool)


async def idioms(order: Model) -> None:
    lock = distributed_lock(order, on_lost="log", stuck_after=math.inf)
    distributed_lock([order, lock_name("order:{pk}", pk=7)], fenced=True)
    distributed_lock("a", fenced="replica")
    distributed_lock("a", on_lost="ignore")  # type: ignore[call-overload]

    with lock.attempt() as maybe:
        assert_type(maybe, Lease | None)
        maybe.check()  # type: ignore[union-attr]
    async with lock.attempt() as maybe:
        assert_type(maybe, Lease | None)
    assert_type(lock.try_acquire(), Lease | None)
    assert_type(await lock.atry_acquire(), Lease | None)
    with lock.acquire() as lease:
        assert_type(lease, Lease)
    async with await lock.aacquire() as lease:
        await lease.acheck()
    assert_type(lock.locked(), bool)
    assert_type(await lock.alocked(), bool)
    assert_type(ExitStack().enter_context(lock), Lease)
    assert_type(await AsyncExitStack().enter_async_context(lock), Lease)


@unique("reindex:{pk}", delay=timedelta(seconds=5), expires=60, min_hold=1)
def reindex(pk: int) -> str:
    return str(pk)


async def background_work(lease: Lease, task: object) -> None:
    assert_type(lease.hand_over(within=timedelta(minutes=10)), str)
    assert_type(await lease.ahand_over(within=600), str)
    lease.hand_over()  # type: ignore[call-arg]
    with resume("token") as resumed:
        assert_type(resumed, Lease)
    assert_type(await aresume("token"), Lease)

    assert_type(reindex(1), str)
    reindex("1")  # type: ignore[arg-type]
    unique("a", on_busy="skip")  # type: ignore[call-arg]
    enqueue_once(task, 7, task="an argument of its own")
    await aenqueue_once(task, pk=7)
