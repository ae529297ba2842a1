"""`on_unavailable="run"`: work that only saves work goes ahead when Redis is down."""

import asyncio
import math

import pytest

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    current_lease,
    distributed_lock,
    signals,
)
from django_redislock.testing import held_elsewhere

from ..app.models import Account
from ..support.servers import free_port
from ..support.web import taken


@pytest.fixture
def outage(use_redis):
    use_redis(f"redis://127.0.0.1:{free_port()}/0")


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("wait", [0, 60, math.inf])
def test_the_work_and_its_writes_go_ahead_on_a_lost_lease(outage, lock, wait, caplog):
    with lock(on_unavailable="run", wait=wait) as lease:
        assert (lease.lost, lease.fence, current_lease()) == (True, 0, lease)
        assert "a" in lease.names
        Account.objects.create()
        with pytest.raises(LockLost):
            lease.check()
    assert Account.objects.count() == 1
    assert "goes ahead without its lock" in caplog.text


def test_every_interface_has_it(outage):
    lock = distributed_lock("a", on_unavailable="run")
    assert lock(lambda: "ran")() == asyncio.run(lock(asyncio.sleep)(0, "ran")) == "ran"
    with lock, lock.attempt() as inner, lock.try_acquire() as bare:
        assert (inner.lost, bare.lost) == (True, True)


def test_only_the_outage_is_signalled(outage, cleanup):
    heard = []
    for name in ("lock_acquired", "lock_released", "lock_lost", "lock_unavailable"):
        signal = getattr(signals, name)
        signal.connect(receiver := lambda _name=name, **details: heard.append(_name))
        cleanup.callback(signal.disconnect, receiver)
    with distributed_lock("a", on_unavailable="run"):
        pass
    assert heard == ["lock_unavailable"]


@pytest.mark.slow
def test_a_server_that_hangs_does_not_keep_it_for_its_whole_wait(server):
    server.freeze()
    with distributed_lock("a", on_unavailable="run", wait=math.inf) as lease:
        assert lease.lost


def test_while_redis_is_up_it_is_a_lock_like_any_other(redislock):
    lock = distributed_lock("a", on_unavailable="run", wait=0)
    with lock as lease:
        assert (lease.lost, taken()) == (False, ["a"])
    with held_elsewhere("a"), pytest.raises(LockBusy):
        lock.acquire()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"on_unavailable": "skip"}, "'raise' or 'run'"),
        ({"on_unavailable": "run", "fenced": True}, "fenced needs the lock"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(InvalidLock, match=text):
        distributed_lock("a", **options)
