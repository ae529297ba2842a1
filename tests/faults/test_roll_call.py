"""Whom a roll call waits for, and for how long."""

import asyncio
import socket
import time

import pytest
from django.core.cache import cache

from django_redislock import LockLost, LockUnavailable, distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import GRACE

from ..support.jobs import start_holder
from ..support.locks import counted_processes, is_free, is_granting
from ..support.proxy import Proxy
from ..support.scripts import Scripts, intent_text
from ..support.waiting import wait_until


def lasts_less_than_the_grace(server, name="free"):
    """Flush, and take a lock. The server's own clock says how long the roll call took."""
    cache.clear()
    with distributed_lock(name, wait=0) as lease:
        began = int(server.client.hget("lock:", "epoch").split()[0])
        return lease.fence - began < GRACE * 1e6


def hold_when_told(parent, on_loop=False):
    """Takes "a" at each message and frees it at the next, and says how that ended."""

    def work():
        parent.send("holding")
        parent.recv()

    async def work_on_loop():
        work()

    hold = distributed_lock("a")(work_on_loop if on_loop else work)
    while parent.recv():
        try:
            asyncio.run(hold()) if on_loop else hold()
        except LockLost:
            parent.send("lost")
        else:
            parent.send("released")


def assert_is_waited_for(server, threads, holder):
    holder.ask("take")
    holder.freeze()
    cache.clear()
    contender = threads.submit(is_free)
    wait_until(lambda: contender.done() or server.client.hget("lock:", "awaited"))
    holder.thaw()
    assert contender.result() is False
    assert holder.ask("free") == "released"


@pytest.mark.slow
@pytest.mark.parametrize("on_loop", [False, True], ids=["sync", "async"])
def test_a_process_that_was_idle_is_waited_for_once_it_holds_a_lock(
    server, spawn, threads, on_loop
):
    holder = spawn(hold_when_told, on_loop)
    holder.ask("take")
    holder.ask("free")
    wait_until(lambda: counted_processes(server.client) == 0)
    assert_is_waited_for(server, threads, holder)


@pytest.mark.slow
def test_a_process_with_a_resting_lock_is_not_idle(server):
    distributed_lock("a", min_hold=60).acquire().release()
    deadlines = set()
    wait_until(lambda: deadlines.update(server.client.pubsub_channels("* *")) or len(deadlines) > 1)
    cache.clear()
    assert not is_free()


@pytest.mark.slow
def test_a_process_that_missed_a_roll_call_is_waited_for_again_only_once_it_is_back(
    server, use_redis, spawn, threads
):
    use_redis(server.url, {"TTL": 5})
    frozen = spawn(hold_when_told)
    frozen.ask("take")
    frozen.freeze()
    cache.clear()
    assert start_holder(spawn, "other").ask() == "released"
    wait_until(lambda: counted_processes(server.client) == 1)
    assert lasts_less_than_the_grace(server, "a")  # though this process knows nothing of the first
    frozen.thaw()
    assert frozen.ask("free") == "lost"
    assert_is_waited_for(server, threads, frozen)


@pytest.mark.slow
def test_the_error_says_who_is_awaited(server, spawn):
    holder = start_holder(spawn)
    holder.freeze()
    cache.clear()
    with pytest.raises(LockUnavailable) as raised:
        is_free("other")
    assert f"{socket.gethostname()} (pid {holder.pid})" in str(raised.value)


@pytest.mark.slow
def test_a_slow_holder_keeps_its_lock_and_holds_the_others_up_briefly(
    server, spawn, cleanup, threads
):
    proxy = cleanup.enter_context(Proxy(server.port, delay=0.1))
    holder = start_holder(spawn, "slow", CACHES=proxy.caches)
    first, others = threads.submit(lasts_less_than_the_grace, server), []
    while not first.done():
        others.append(threads.submit(is_free, f"other {len(others)}"))
        time.sleep(0.03)  # so that the roll call is announced as often as it can be
    assert first.result()
    assert all(other.result() for other in others)
    assert get_lock("slow").holders[0].id == holder.grant["id"]
    assert holder.ask() == "released"


def test_a_late_subscriber_does_not_stand_in_for_one_that_has_gone(server, cleanup):
    def subscribe(process):
        pubsub = cleanup.enter_context(server.client.pubsub())
        pubsub.subscribe("channel:all", f"channel:{process}")
        wait_until(lambda: server.client.pubsub_channels(f"channel:{process}"))
        return pubsub

    lua, gone, _ = Scripts(server.client), subscribe("gone"), subscribe("p")
    server.client.flushall()
    lua.begin_epoch()
    gone.close()
    wait_until(lambda: not server.client.pubsub_channels("channel:gone"))
    subscribe("late")
    for process in ("late", "p"):
        lua.process = process
        lua.run(scripts.RENEW, [], "0 1")
    assert not is_granting(server.client)
    lua.seconds += 3
    assert isinstance(lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1")), int)


def test_a_roll_call_goes_on_while_tickets_are_being_put_back(server, cleanup):
    cleanup.enter_context(server.client.pubsub()).subscribe("channel:all", "channel:p")
    wait_until(server.client.pubsub_channels)
    lua = Scripts(server.client)
    server.client.flushall()
    lua.begin_epoch()
    for name in "abcd":
        lua.seconds += 2
        ticket = intent_text(f"p-{name}", "holding", fence=1, restore=True)
        assert lua.run(scripts.RENEW, name, "0 0", ticket) == b"1"
    lua.seconds += 3
    assert isinstance(lua.run(scripts.ACQUIRE, "e", "try", intent_text("p-e")), int)


def test_the_fake_backend_too_subscribes_again_after_idleness(settings):
    settings.REDISLOCK = {"default": {"BACKEND": "django_redislock.testing.FakeBackend"}}
    assert is_free()
    [listener] = get_backend()._listeners.values()
    wait_until(lambda: listener.link.presence.has_left)
    with distributed_lock("a"):
        assert get_lock("a").holders[0].alive


@pytest.mark.timing
def test_a_subscription_that_hangs_costs_no_holder_its_short_lease(proxy, use_redis):
    use_redis(proxy.url, {"TTL": 2})
    with distributed_lock("a") as lease:
        [listener] = get_backend()._listeners.values()
        first = listener.link.subscription
        proxy.delay_request(b"UNSUBSCRIBE")
        wait_until(lambda: listener.link.subscription not in (first, None))
        assert not lease.lost
