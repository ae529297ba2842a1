"""A lock passes to a waiter in the releasing process, with its whole lease in the reply."""

import asyncio
import threading

import pytest

from django_redislock import distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.messages import OFFER_LEASE
from django_redislock.backends.redis import scripts
from django_redislock.core.process import keeper_of
from django_redislock.core.ticket import QUEUED

from ..support.jobs import hold, stall
from ..support.locks import calls, is_free, leftovers
from ..support.waiting import await_until, wait_until


def a_waiter_sleeps():
    """Once the keeper has checked it in, no news of the first roll call is left to wake it."""
    tickets = list(keeper_of(get_backend()).table.tickets.values())
    is_asleep = any(ticket.state == QUEUED and ticket.alarms for ticket in tickets)
    return is_asleep and get_lock("a").queue[0].waiting_for > 0.3


@pytest.fixture
def claims(server, monkeypatch):
    assert is_free()
    server.client.config_resetstat()
    monkeypatch.setattr(get_backend(), "post", (posted := []).append)
    return posted


def test_a_thread_needs_no_message_and_no_claim(server, threads, claims):
    with distributed_lock("a") as first:
        taking = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(a_waiter_sleeps)
        server.client.config_resetstat()
    second = taking.result(20)
    assert server.client.pttl("lock:a") > OFFER_LEASE * 1e3
    assert (calls(server.client, "publish"), claims) == (0, [])
    assert second.fence > first.fence
    second.release()


def test_nor_does_a_task_on_the_same_loop(server, claims):
    async def main():
        first = await distributed_lock("a").aacquire()
        taking = asyncio.create_task(distributed_lock("a", wait=60).aacquire())
        await await_until(a_waiter_sleeps)
        server.client.config_resetstat()
        await first.arelease()
        second = await taking
        assert server.client.pttl("lock:a") > OFFER_LEASE * 1e3
        await second.arelease()

    asyncio.run(main())
    assert (calls(server.client, "publish"), claims) == (0, [])


@pytest.mark.parametrize("releaser", ["thread", "another loop"])
def test_a_task_on_a_blocked_loop_gets_only_an_offer(server, threads, cleanup, releaser):
    blocked, go_on = threading.Event(), threading.Event()
    cleanup.callback(go_on.set)

    async def wait_and_block_the_loop():
        taking = asyncio.create_task(distributed_lock("a", wait=60).aacquire())
        await await_until(a_waiter_sleeps)
        blocked.set()
        go_on.wait(60)
        await (await taking).arelease()

    first = distributed_lock("a").acquire()
    waiter = threads.submit(asyncio.run, wait_and_block_the_loop())
    assert blocked.wait(20)
    first.release() if releaser == "thread" else asyncio.run(first.arelease())
    assert server.client.pttl("lock:a") <= OFFER_LEASE * 1e3
    go_on.set()
    waiter.result(20)


def test_a_grant_whose_reply_is_lost_is_found_at_the_next_check_in(
    proxy, server, use_redis, threads
):
    use_redis(proxy.url)
    with distributed_lock("a") as first:
        first.check()
        taking = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(a_waiter_sleeps)
        server.client.script_load(scripts.UNLOCK.source)
        proxy.lose_reply_to(b"awake")
    second = taking.result(20)
    assert proxy.replies_lost == 1
    assert server.client.get("lock:a").decode() == second.id
    second.release()
    wait_until(lambda: leftovers(server.client) == [])


def take_from_own_thread_and_stall(parent):
    first = distributed_lock("a").acquire()
    threading.Thread(target=lambda: (wait_until(a_waiter_sleeps), first.release())).start()
    with distributed_lock("a", wait=60):
        stall(parent)
    return "released"


@pytest.mark.slow
def test_it_keeps_the_lock_though_it_stalls_at_once(server, spawn):
    waiter = spawn(take_from_own_thread_and_stall)
    assert waiter.recv() == "stalled"
    successor = spawn(hold, "a", {"wait": 60})
    wait_until(lambda: successor.has_sent() or get_lock("a").holders[0].held_for > OFFER_LEASE + 1)
    assert not successor.has_sent()
    assert waiter.ask() == "released"
