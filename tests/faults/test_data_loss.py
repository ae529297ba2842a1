"""Flushes, eviction, full memory and restarts."""

import itertools
import time

import pytest
from django.core.cache import cache

from django_redislock import LockBusy, LockLost, LockUnavailable, distributed_lock, get_lock
from django_redislock.contract.messages import GRACE

from ..support.contention import Contention, assert_one_at_a_time
from ..support.jobs import hold
from ..support.locks import SHORT_TTL, is_free, leftovers, wait_until_held_for, waiters
from ..support.waiting import wait_until

EXCLUSIVE = {"key": "a"}


@pytest.mark.slow
def test_a_hundred_flushes_under_contention(server, spawn):
    others = [{"key": ["a", "b"]}, {"key": "a", "shared": True}, {"key": "a", "limit": 1}]
    contention = Contention(spawn, EXCLUSIVE, EXCLUSIVE, *others)
    for flush in itertools.islice(itertools.cycle([cache.clear, server.client.flushall]), 100):
        flush()
        wait_until(lambda: server.client.hget("lock:", "fence"))
        time.sleep(0.005)  # spreads the flushes over every phase of a turn
    assert len(assert_one_at_a_time(*contention.finish())) > 100
    assert leftovers(server.client) == []


def test_a_held_lock_outlives_a_flush(server, spawn, lock):
    with lock() as lease:
        cache.clear()
        contender = spawn(hold, "a", {"wait": 0})
        with pytest.raises(AssertionError, match="LockBusy"):
            contender.recv()
        assert get_lock("a").holders[0].id == lease.id


def test_a_release_just_after_a_flush_is_no_loss(server, lock):
    with lock():
        cache.clear()
    assert is_free()


def test_a_resting_lock_outlives_a_flush(server, lock):
    with lock(min_hold=60):
        pass
    cache.clear()
    assert not is_free()
    assert get_lock("a").resting


@pytest.mark.slow
def test_a_roll_call_waits_for_a_slow_holder(server, spawn, threads):
    holder = spawn(hold, "a")
    holder.recv()
    holder.freeze()
    cache.clear()
    contender = threads.submit(is_free)
    wait_until(lambda: server.client.hget("lock:", "roll"))
    holder.thaw()
    assert contender.result() is False


@pytest.mark.slow
def test_a_holder_that_sleeps_through_the_roll_call_is_told(server, use_redis, spawn):
    use_redis(server.url, {"TTL": 1})  # for so long is a silent process waited for
    holder = spawn(hold, "a", {"ttl": 30})
    fence = holder.recv()["fence"]
    holder.freeze()
    cache.clear()
    with distributed_lock("a", wait=0) as lease:
        assert lease.fence > fence
    holder.thaw()
    holder.send()
    assert holder.recv() == "lost"


@pytest.mark.timing
def test_a_new_server_does_not_wait_out_the_grace(server):
    started = time.monotonic()
    assert is_free()
    assert time.monotonic() - started < GRACE


def test_locks_in_another_database_take_no_part(server, spawn, use_redis):
    holder = spawn(hold, "a")
    holder.recv()
    holder.freeze()
    use_redis(server.url[:-1] + "1")
    test_a_new_server_does_not_wait_out_the_grace(server)


def fill(server, keys):
    """Write 20 KB values that can be evicted under any policy."""
    with server.client.pipeline(transaction=False) as pipe:
        for _ in range(keys):
            pipe.set(f"filler:{time.monotonic_ns()}", b"x" * 20_000, ex=600)
        pipe.execute(raise_on_error=False)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "allkeys-random"])
def test_eviction_lets_no_second_holder_in(start_redis, use_redis, spawn, policy):
    server = start_redis("maxmemory 4mb", f"maxmemory-policy {policy}")
    use_redis(server.url)
    idle = spawn(hold, "idle")
    idle.recv()
    contention = Contention(spawn, *[EXCLUSIVE] * 4)
    evictions = 0
    while evictions < 10:
        wait_until(lambda: fill(server, 50) or not server.client.exists("lock:idle"))
        evictions += 1
        assert not is_free("idle")
    assert_one_at_a_time(*contention.finish())
    idle.send()
    assert idle.recv() == "released"


def test_the_registry_alone_may_go_missing(server, lock):
    with lock():
        server.client.delete("lock:")
        assert not is_free()
    assert is_free()


@pytest.mark.slow
def test_with_memory_full_only_acquire_fails(server, lock, threads):
    with lock(ttl=SHORT_TTL) as lease:
        waiting = threads.submit(distributed_lock("a").acquire)
        wait_until(waiters)
        server.client.config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="maxmemory"):
            distributed_lock("other").acquire()
        wait_until_held_for(1.5 * SHORT_TTL)
        assert not lease.lost
    waiting.result().release()
    assert leftovers(server.client) == []


@pytest.mark.slow
def test_with_memory_full_waiters_keep_their_places(server, spawn):
    with distributed_lock("a"):
        spawn(hold, "a", {"wait": 60})
        wait_until(waiters)
        server.client.config_set("maxmemory", 1)
        wait_until(lambda: get_lock("a").queue[0].waiting_for > 3)


@pytest.mark.slow
def test_after_a_restart_a_process_waits_for_holders_that_are_not_back_yet(server, spawn, threads):
    assert is_free()
    holder = spawn(hold, "a")
    holder.recv()
    holder.freeze()
    server.restart_empty()
    wait_until(server.client.pubsub_channels)
    contender = threads.submit(is_free)
    wait_until(lambda: contender.done() or waiters_recorded(server))
    holder.thaw()
    assert contender.result() is False


def waiters_recorded(server):
    return b"waiting" in b" ".join(server.client.hvals("lock:"))


@pytest.mark.slow
def test_holders_restore_their_locks_after_an_empty_restart(server, spawn, lock):
    other = spawn(hold, "other")
    other.recv()
    with lock() as before:
        server.restart_empty()
        with pytest.raises(LockBusy):
            distributed_lock("other", wait=0).acquire()
        assert not is_free()
    other.send()
    assert other.recv() == "released"
    with lock() as after:
        assert after.fence > before.fence


@pytest.mark.slow
def test_a_holder_is_told_if_its_lock_went_to_another_after_a_restart(proxy, server, spawn):
    with pytest.raises(LockLost), distributed_lock("a") as lease:
        proxy.cut()
        server.restart_empty()
        newcomer = spawn(hold, "a", CACHES=server.caches)
        assert newcomer.recv()["fence"] > lease.fence
        newcomer.send()
        assert newcomer.recv() == "released"
        proxy.mend()
        wait_until(lambda: lease.lost)
