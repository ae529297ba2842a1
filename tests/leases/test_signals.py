"""What a Django program's receivers and log handlers get."""

import asyncio
import gc
import logging
import sys

import pytest
from django.db import transaction

from django_redislock import (
    LockBusy,
    LockLost,
    LockUnavailable,
    distributed_lock,
    force_release,
    signals,
)
from django_redislock.testing import held_elsewhere, lose_lease

from ..app.models import Account
from ..support.servers import free_port
from ..support.waiting import wait_until
from ..support.web import taken

pytestmark = pytest.mark.usefixtures("redislock")


@pytest.fixture
def connect(cleanup):
    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        cleanup.callback(signal.disconnect, receiver)

    return connect


@distributed_lock("a")
async def async_job():
    return "done"


def test_a_receiver_that_raises_harms_neither_the_work_nor_the_lock(connect):
    for signal in (signals.lock_acquired, signals.lock_released):
        connect(signal, lambda **details: 1 / 0)
    assert distributed_lock("a")(taken)() == ["a"]
    assert asyncio.run(async_job()) == "done"
    assert taken() == []


@pytest.mark.django_db(transaction=True)
def test_receivers_of_an_async_scope_may_use_the_orm_or_be_async(connect):
    async def async_receiver(**details):
        await Account.objects.acreate(balance=2)

    connect(signals.lock_acquired, lambda fence, **details: Account.objects.create(balance=1))
    connect(signals.lock_released, async_receiver)
    asyncio.run(async_job())
    assert sorted(Account.objects.values_list("balance", flat=True)) == [1, 2]


@pytest.mark.django_db(transaction=True)
def test_released_is_sent_once_after_the_commit(connect):
    heard = []
    connect(signals.lock_released, lambda name, **details: heard.append(name))
    with transaction.atomic():
        for _ in range(2):
            distributed_lock("a").acquire().release()
        assert heard == []
    assert heard == ["a"]


@pytest.mark.django_db(transaction=True)
def test_a_loss_between_the_block_and_the_commit_is_signalled(connect):
    heard = []
    connect(signals.lock_lost, lambda name, **details: heard.append(name))
    with pytest.raises(LockLost), transaction.atomic():
        with distributed_lock("a") as lease:
            pass
        lose_lease(lease)
    assert heard == ["a"]


def test_a_receiver_that_exits_does_not_silence_later_losses(connect):
    heard = []
    connect(signals.lock_lost, lambda name, **details: heard.append(name) or sys.exit())
    for name in "ab":
        with pytest.raises(LockLost), distributed_lock(name):
            force_release(name)
            wait_until(lambda name=name: name in heard, 10)


@pytest.mark.parametrize("lost_before", [False, True])
def test_a_lease_that_is_dropped_has_one_end(connect, lost_before):
    heard = []
    for signal in (signals.lock_released, signals.lock_lost):
        connect(signal, lambda signal, name, **details: heard.append((signal, name)))
    lease = distributed_lock("a").acquire()
    if lost_before:
        lose_lease(lease)
    del lease
    gc.collect()
    wait_until(lambda: heard, 10)  # another thread may be the last to let go of it
    distributed_lock("b").acquire()
    gc.collect()
    wait_until(lambda: len(heard) > 1, 10)
    assert heard == [(signals.lock_lost, "a"), (signals.lock_lost, "b")]


def test_each_event_is_logged_on_one_line(caplog):
    caplog.set_level(logging.DEBUG, "django_redislock")
    lock = distributed_lock("a\nb", wait=0)
    lock.acquire().release()
    with held_elsewhere("a\nb"), pytest.raises(LockBusy):
        lock.acquire()
    with pytest.raises(LockLost), lock:
        lose_lease()
    records = [record for record in caplog.records if r"'a\nb'" in record.getMessage()]
    assert {record.name for record in records} == {"django_redislock"}
    assert [record.levelname for record in records] == ["DEBUG", "DEBUG", "INFO", "DEBUG", "ERROR"]


def test_busy_has_a_key_that_does_not_vary_with_the_name(connect):
    def view(pk):
        pass

    def in_a_block(pk):
        with distributed_lock(f"order:{pk}", wait=0):
            pass

    keys = []
    connect(signals.lock_busy, lambda key, **details: keys.append(key))
    locks = ["order:{pk}", "order:7", lambda pk: f"order:{pk}"]
    with held_elsewhere("order:7"):
        for job in [*(distributed_lock(key, wait=0)(view) for key in locks), in_a_block]:
            with pytest.raises(LockBusy):
                job(7)
    path = f"{__name__}.{view.__qualname__}"
    assert keys == ["order:{pk}", path, path, f"{__name__}.in_a_block"]


@pytest.mark.parametrize("job", [distributed_lock("a")(taken), lambda: asyncio.run(async_job())])
def test_an_outage_is_signalled(connect, use_redis, job):
    heard = []
    connect(signals.lock_unavailable, lambda signal, sender, **details: heard.append(details))
    use_redis(f"redis://127.0.0.1:{free_port()}/0")
    with pytest.raises(LockUnavailable) as caught:
        job()
    [details] = heard
    assert sorted(details) == ["error", "key", "label", "name", "using", "waited"]
    assert (details["name"], details["using"], details["error"]) == ("a", "default", caught.value)
