"""Lost replies, outages, hangs and pauses."""

import asyncio
import time

import pytest

from django_redislock import LockLost, LockUnavailable, distributed_lock
from django_redislock.backends.redis import scripts

from ..support.jobs import hold
from ..support.locks import SHORT_TTL, is_free, leftovers, wait_until_held_for, waiters
from ..support.waiting import wait_until


@pytest.fixture
def warm_proxy(proxy, server):
    """With the scripts loaded, so that a lost reply is that of a script that ran."""
    for script in (scripts.ACQUIRE, scripts.RENEW, scripts.UNLOCK):
        server.client.script_load(script.source)
    assert is_free()
    return proxy


@pytest.mark.slow
@pytest.mark.parametrize("silently", [False, True], ids=["reset", "silence"])
def test_lost_replies_change_nothing(warm_proxy, server, lock, silently):
    for script in (scripts.ACQUIRE, scripts.RENEW, scripts.UNLOCK):
        warm_proxy.lose_reply_to(script.sha, silently=silently)
    with lock(ttl=SHORT_TTL, wait=0) as lease:
        wait_until_held_for((2.7 if silently else 1.1) * SHORT_TTL)
        assert warm_proxy.replies_lost == 2
        assert not lease.lost
    # The keeper, on its way to renew, may send the unlock too, and be the one that gets no reply.
    wait_until(lambda: warm_proxy.replies_lost == 3)
    assert leftovers(server.client) == []


def test_an_acquire_that_never_hears_back_leaves_no_orphan(warm_proxy, server, lock):
    for _ in range(2):
        warm_proxy.lose_reply_to(scripts.ACQUIRE.sha)
    with pytest.raises(LockUnavailable), lock():
        pytest.fail("the body ran")
    assert leftovers(server.client) == []


def test_with_redis_down_the_body_never_runs(server, lock):
    server.kill()
    with pytest.raises(LockUnavailable, match=f"127.0.0.1:{server.port}"), lock():
        pytest.fail("the body ran")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_an_outage_shorter_than_the_lease(proxy, server, lock, threads, fault):
    with lock(ttl=7) as lease:
        waiting = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(waiters)
        getattr(proxy, fault)()
        wait_until(lambda: server.client.pttl("lock:a") < 4000)
        proxy.mend()
        wait_until(lambda: server.client.pttl("lock:a") > 5000)
        assert not lease.lost
        assert not waiting.done()
    waiting.result().release()


def test_a_failed_release_is_retried_and_fails_no_work(proxy, server, lock, caplog):
    with lock():
        proxy.cut()
    assert "will be retried" in caplog.text
    assert leftovers(server.client)
    proxy.mend()
    wait_until(lambda: leftovers(server.client) == [], 10)


def test_waiters_are_served_after_a_dropped_subscription(server, lock, threads):
    with lock():
        waiting = threads.submit(distributed_lock("a").acquire)
        wait_until(waiters)
        assert server.client.client_kill_filter(_type="pubsub") == 1
    waiting.result().release()
    wait_until(server.client.pubsub_channels)


def test_idle_connections_that_the_server_closed_do_no_harm(server):
    with distributed_lock("a"):
        server.client.client_kill_filter(_type="normal", skipme=True)
    server.client.client_kill_filter(_type="normal", skipme=True)
    assert is_free()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_lost_is_true_before_another_is_granted_the_lock(proxy, server, spawn, lock, fault):
    with pytest.raises(LockLost), lock(ttl=SHORT_TTL) as lease:
        successor = spawn(hold, "a", {"wait": 30}, CACHES=server.caches)
        wait_until(waiters)
        getattr(proxy, fault)()
        while (now := time.monotonic()) and not lease.lost:
            last_believed = now
            time.sleep(0.001)
        assert successor.recv()["at"] > last_believed
        proxy.mend()


def test_an_async_body_is_cancelled_while_the_keeper_hangs(proxy):
    async def main():
        async with distributed_lock("a", ttl=0.5):
            proxy.stall()
            try:
                await asyncio.sleep(30)
            finally:
                proxy.mend()

    with pytest.raises(LockLost):
        asyncio.run(asyncio.wait_for(main(), 20))


@pytest.mark.slow
def test_no_call_hangs_on_a_frozen_server(server, threads):
    async def crowd():
        await asyncio.gather(*(lease.arelease() for lease in leases))
        taking = [distributed_lock(f"task:{n}").aacquire() for n in range(100)]
        return await asyncio.gather(*taking, return_exceptions=True)

    lease, *leases = (distributed_lock(f"held:{n}").acquire() for n in range(100))
    server.freeze()
    takers = [threads.submit(distributed_lock(f"thread:{n}").acquire) for n in range(100)]
    tasks = threads.submit(asyncio.run, crowd())
    threads.submit(lease.release).result(30)
    assert {type(taker.exception(30)) for taker in takers} == {LockUnavailable}
    assert {type(error) for error in tasks.result(30)} == {LockUnavailable}
    server.thaw()
    wait_until(lambda: leftovers(server.client) == [])


@pytest.mark.slow
def test_a_holder_paused_past_its_lease_can_neither_renew_nor_release(server, spawn):
    paused = spawn(hold, "a", {"ttl": 0.5})
    fence = paused.recv()["fence"]
    paused.freeze()
    with distributed_lock("a") as lease:
        paused.thaw()
        paused.send()
        assert paused.recv() == "lost"
        assert server.client.get("lock:a") == lease.id.encode()
        assert lease.fence > fence


@pytest.mark.slow
def test_a_waiter_paused_past_its_turn_does_not_take_it(server, spawn):
    with distributed_lock("a"):
        paused = spawn(hold, "a", {"ttl": SHORT_TTL, "wait": 60})
        wait_until(waiters)
        paused.freeze()
    with distributed_lock("a") as lease:
        paused.thaw()
        wait_until(waiters)
        assert not paused.has_sent()
    assert paused.recv()["fence"] > lease.fence


def test_a_loss_that_only_the_retry_of_a_release_finds_is_logged(proxy, server, caplog):
    with distributed_lock("a"):
        proxy.cut()
        server.client.delete("lock:a")
    proxy.mend()
    wait_until(lambda: "may have been lost before it was released" in caplog.text)
