"""What we give to users' own tests."""

import asyncio
import subprocess
import sys
from concurrent import futures

import pytest
from django.test import SimpleTestCase

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    LockMisconfigured,
    distributed_lock,
    get_lock,
    signals,
)
from django_redislock.redis_client import fake, resp
from django_redislock.testing import fake_locks, held_elsewhere, lose_lease

from ..support.waiting import wait_until
from ..support.web import taken


@pytest.fixture
def heard(cleanup):
    heard = []

    def receiver(signal, name, **details):
        heard.append((signal, name))

    for signal in (signals.lock_acquired, signals.lock_released, signals.lock_lost):
        signal.connect(receiver, weak=False)
        cleanup.callback(signal.disconnect, receiver)
    return heard


def test_fake_locks_replace_every_alias_and_keep_its_settings(settings):
    settings.REDISLOCK = {"default": {"REPLICAS": 1}, "jobs": {"CACHE": "missing", "WAIT": 0}}
    with fake_locks(), distributed_lock("a"), held_elsewhere("b", using="jobs"):
        with pytest.raises(LockBusy):
            distributed_lock("b", using="jobs").acquire()
    with pytest.raises(LockMisconfigured):
        distributed_lock("a").acquire()


def test_each_use_starts_empty():
    for _ in range(2):
        with fake_locks(WAIT=0):
            distributed_lock("a", min_hold=60).acquire().release()
            assert taken() == ["a"]


def test_it_decorates_async_tests(settings):
    settings.REDISLOCK = {}

    @fake_locks()
    async def test():
        async with distributed_lock("a"):
            return taken()

    assert asyncio.run(test()) == ["a"]


@fake_locks(WAIT=0, TTL=77)
class TestDecoratedClass(SimpleTestCase):
    def test_the_settings_apply(self):
        with distributed_lock("a"):
            assert get_lock("a").holders[0].ttl == 77


def test_a_fake_connection_can_be_closed_while_another_thread_sends(monkeypatch, threads):
    def close_meanwhile():
        futures.wait([threads.submit(connection.disconnect)], timeout=0.1)
        return [b"0", b"0"]

    monkeypatch.setattr(fake, "_time_command", close_meanwhile)
    connection = fake.fake_pool().make_connection()
    connection.send_packed_command([resp.pack([(b"TIME",), (b"PING",)])])
    wait_until(lambda: connection._sock is None)


@pytest.mark.parametrize("missing", ["fakeredis", "lupa"])
def test_the_missing_extra_is_named(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with fake_locks(), pytest.raises(LockMisconfigured, match=r"fakeredis\[lua\]"):
        distributed_lock("a").acquire()


@pytest.mark.usefixtures("any_backend")
class TestOnAnyBackend:
    def test_held_elsewhere_is_not_reentered_and_sends_no_signal(self, heard):
        with held_elsewhere(["a", "b"]):
            assert taken() == ["a", "b"]
            with pytest.raises(LockBusy), distributed_lock("b", wait=0):
                pass
        assert (taken(), heard) == ([], [])

    @pytest.mark.parametrize("mode", [{"shared": True}, {"limit": 2}])
    def test_held_elsewhere_has_modes(self, mode):
        with held_elsewhere("a", **mode), distributed_lock("a", wait=0, **mode):
            assert len(get_lock("a").holders) == 2

    def test_held_elsewhere_takes_all_names_or_none(self):
        with distributed_lock("b"):
            with pytest.raises(LockBusy), held_elsewhere(["a", "b"]):
                pass
            assert taken() == ["b"]

    def test_lose_lease_takes_effect_at_once(self, lock, heard):
        with pytest.raises(LockLost), lock() as lease:
            heard.clear()
            lose_lease()
            assert (lease.lost, taken()) == (True, [])
            assert heard == [(signals.lock_lost, name) for name in lease.names]
        assert len(heard) == len(lease.names)

    def test_lose_lease_cancels_an_async_body(self):
        @distributed_lock("a")
        async def job():
            lose_lease()
            await asyncio.Event().wait()

        with pytest.raises(LockLost):
            asyncio.run(job())


def test_lose_lease_needs_a_lease():
    with pytest.raises(InvalidLock, match="no current lease"):
        lose_lease()
    with pytest.raises(InvalidLock, match="takes a Lease"):
        lose_lease("a")


USERS_TEST = """
import pytest
from django.conf import settings
from django_redislock import LockBusy, distributed_lock

settings.configure()

@pytest.mark.parametrize("run", [1, 2])
def test_it(redislock, run):
    with redislock.held_elsewhere("a"), pytest.raises(LockBusy):
        distributed_lock("a", wait=0).acquire()
    distributed_lock("a", min_hold=60).acquire().release()
"""


@pytest.mark.slow
def test_pytest_finds_the_fixture_in_another_project(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env={}, capture_output=True, text=True
    )
    assert "2 passed" in run.stdout, run.stdout + run.stderr
