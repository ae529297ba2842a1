"""Locks keep to the real clock in a user's test that freezes time."""

import asyncio
import functools
import time
from datetime import datetime, timezone

import fakeredis
import freezegun
import pytest
import time_machine

from django_redislock import LockBusy, distributed_lock
from django_redislock.testing import fake_locks, held_elsewhere
from django_redislock.utils.clock import monotonic

from ..support.web import taken

pytestmark = [pytest.mark.timeout(30), pytest.mark.usefixtures("redislock")]

PAST, FUTURE = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (2001, 2061))


@pytest.fixture(
    params=[freezegun.freeze_time, functools.partial(time_machine.travel, tick=False)],
    ids=["freezegun", "time-machine"],
)
def freeze(request):
    return request.param


def test_the_clock_runs_on(freeze):
    before = monotonic()
    with freeze(FUTURE):
        time.sleep(0.02)
        assert 0.01 < monotonic() - before < 3600


def test_a_free_lock_is_granted_with_a_rising_fence(freeze):
    fences = []
    for moment in (FUTURE, PAST):
        with freeze(moment), distributed_lock("a") as lease:
            assert taken() == ["a"]
            fences.append(lease.fence)
    assert fences[0] < fences[1]
    assert taken() == []


def test_a_free_lock_is_granted_to_a_task(freeze):
    async def work():
        async with distributed_lock("a"):
            return taken()

    with freeze(PAST):
        assert asyncio.run(work()) == ["a"]


def test_a_wait_runs_out(freeze):
    with freeze(PAST), fake_locks(), held_elsewhere("a"):
        for wait in (0, 0.05):
            with pytest.raises(LockBusy):
                distributed_lock("a", wait=wait).acquire()


def test_a_tasks_wait_runs_out():
    with freezegun.freeze_time(PAST, real_asyncio=True), held_elsewhere("a"):
        with pytest.raises(LockBusy):
            asyncio.run(distributed_lock("a", wait=0.05).aacquire())


def test_a_jump_in_time_costs_no_lease(freeze):
    with distributed_lock("a") as lease:
        for moment in (PAST, FUTURE):
            with freeze(moment):
                assert taken() == ["a"]
                lease.check()


def test_min_hold_ends_by_the_real_clock(freeze):
    with freeze(PAST):
        distributed_lock("a", min_hold=0.2).acquire().release()
        with distributed_lock("a", wait=20):
            assert taken() == ["a"]


def test_the_users_own_fakeredis_still_follows_the_frozen_clock(freeze):
    with freeze(PAST), distributed_lock("a"):
        assert fakeredis.FakeRedis().time()[0] == PAST.timestamp()
