"""Late requests, waiters that fail, and outages leave nothing in anyone's way."""

import asyncio
import itertools
import math
import time

import pytest

from django_redislock import LockUnavailable, distributed_lock, force_release, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import GRACE, OFFER_LEASE

from ..support.jobs import hold, stall, start_holder
from ..support.locks import SHORT_TTL, calls, is_free, leftovers, wait_until_held_for, waiters
from ..support.proxy import Proxy
from ..support.servers import cache_settings
from ..support.waiting import wait_until


def test_an_acquire_that_lands_after_its_retry_was_released_leaves_nothing(
    proxy, server, use_redis, lock
):
    use_redis(proxy.url, SOCKET_TIMEOUT=0.5)
    with lock():
        pass
    delayed = proxy.delay_request(scripts.ACQUIRE.sha)
    with lock():
        assert delayed.is_caught()
    before = calls(server.client, "evalsha")
    delayed.deliver()
    wait_until(lambda: calls(server.client, "evalsha") > before)
    wait_until(lambda: leftovers(server.client) == [], 3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "killed", "killed before Redis knows"])
def test_a_waiter_that_fails_just_before_its_turn_does_not_stop_the_queue(server, spawn, fault):
    with distributed_lock("a"):
        doomed = spawn(hold, "a", {"wait": 60})
        wait_until(waiters)
        doomed.kill() if fault == "killed" else doomed.freeze()
    if fault != "frozen":
        doomed.kill()
    distributed_lock("a", wait=4.9).acquire().release()


def test_a_live_waiter_starts_work_with_no_further_round_trip(server, spawn, cleanup):
    proxy = cleanup.enter_context(Proxy(server.port))
    with distributed_lock("a"):
        waiter = spawn(hold, "a", {"wait": 60}, CACHES=proxy.caches)
        wait_until(lambda: waiters() and get_lock("a").queue[0].waiting_for > 0.5)
        for _ in range(20):
            proxy.delay_request(b"EVAL")  # it can still hear, but not be heard
    assert waiter.recv(OFFER_LEASE)["id"] == server.client.get("lock:a").decode()


def wait_and_stall(parent, style):
    async def on_a_loop():
        async with distributed_lock("a", wait=60):
            stall(parent)

    if style == "async":
        asyncio.run(on_a_loop())
    else:
        with distributed_lock("a", wait=60):
            stall(parent)
    return "released"


@pytest.mark.slow
@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_waiter_that_stalls_as_soon_as_it_is_handed_the_lock_keeps_it(server, spawn, style):
    with distributed_lock("a"):
        server.client.script_flush()  # as on a server where nobody has had to renew yet
        waiter = spawn(wait_and_stall, style)
        wait_until(waiters)
    assert waiter.recv() == "stalled"
    successor = spawn(hold, "a", {"wait": 60})
    wait_until(lambda: successor.has_sent() or get_lock("a").holders[0].held_for > OFFER_LEASE + 1)
    assert not successor.has_sent()
    assert waiter.ask() == "released"


@pytest.mark.slow
def test_in_a_long_outage_a_process_backs_off_and_is_still_back_within_the_grace(
    proxy, server, spawn
):
    holder = start_holder(spawn)
    proxy.cut()
    time.sleep(2)  # for the pauses to grow
    proxy.connected_at.clear()
    started = time.monotonic()
    time.sleep(3)
    attempts = [started, *proxy.connected_at, time.monotonic()]
    proxy.mend()
    assert len(attempts) - 2 <= 4 * 3 + 2  # two connections, each twice a second at most
    assert max(b - a for a, b in itertools.pairwise(attempts)) < GRACE
    wait_until(server.client.pubsub_channels, GRACE)
    assert holder.ask() == "released"


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_caller_that_waits_for_ever_rides_out_an_outage_at_its_start(proxy, threads, style):
    async def on_a_loop():
        async with distributed_lock("a", wait=math.inf) as lease:
            return lease.fence

    def on_a_thread():
        with distributed_lock("a", wait=math.inf) as lease:
            return lease.fence

    proxy.cut()
    taking = threads.submit(on_a_thread if style == "sync" else lambda: asyncio.run(on_a_loop()))
    wait_until(lambda: taking.done() or len(proxy.connected_at) > 2)
    proxy.mend()
    assert taking.result(10) > 0
    assert is_free()


@pytest.mark.slow
def test_an_alias_that_hangs_stalls_no_other(server, start_redis, settings):
    hung = start_redis()
    settings.CACHES = {**server.caches, "hung": cache_settings(hung.url)["default"]}
    settings.REDISLOCK = {"default": {}, "hung": {"CACHE": "hung"}}

    async def main():
        doomed = [
            await distributed_lock(f"held:{n}", using="hung", ttl=SHORT_TTL).aacquire()
            for n in range(100)
        ]
        async with distributed_lock("held", ttl=SHORT_TTL):
            hung.freeze()
            takers = [distributed_lock(f"task:{n}", using="hung").aacquire() for n in range(200)]
            stuck = [asyncio.create_task(taker) for taker in takers]
            for _ in range(50):
                async with distributed_lock("a"):
                    pass
            assert not any(task.done() for task in stuck)
            await asyncio.to_thread(wait_until_held_for, 3 * SHORT_TTL, "held")
        assert all(lease.lost for lease in doomed)
        hung.kill()
        errors = await asyncio.gather(*stuck, return_exceptions=True)
        assert {type(error) for error in errors} == {LockUnavailable}

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["min_hold", "hand-over", "forced release"])
def test_an_acquire_that_lands_after_its_lock_has_rested_leaves_nothing(
    proxy, server, use_redis, ending
):
    use_redis(proxy.url, SOCKET_TIMEOUT=0.5)
    assert is_free()
    late = proxy.delay_request(scripts.ACQUIRE.sha)
    lease = distributed_lock("a", min_hold=60 if ending == "forced release" else 1).acquire()
    if ending == "hand-over":
        lease.hand_over(within=1)
    lease.release()
    if ending == "forced release":
        assert force_release("a")
    wait_until(lambda: server.client.hexists("lock:", f"left {lease.id}"), 10)
    before = calls(server.client, "evalsha")
    late.deliver()
    wait_until(lambda: calls(server.client, "evalsha") > before)
    wait_until(lambda: leftovers(server.client) == [], 3)
    assert not lease.lost


def test_a_release_through_a_closed_backend_waits_for_no_subscription(server, monkeypatch):
    """As after a change of settings. Each release waited 2 s for a listener that had gone."""
    lease = distributed_lock("a").acquire()
    [listener] = get_backend()._listeners.values()
    get_backend().close()
    monkeypatch.setattr(listener.link, "needs_no_wait", lambda: pytest.fail("it would wait"))
    lease.release()
