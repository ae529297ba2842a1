"""A lock passes to a waiter in the releasing process by an offer in the unlock's reply."""

import asyncio
import threading

import pytest

from django_redislock import distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import OFFER_LEASE
from django_redislock.core.process import keeper_of
from django_redislock.core.ticket import HOLDING

from ..support.locks import calls, leftovers, waiters
from ..support.waiting import await_until, wait_until


def has_waited():
    return waiters() and get_lock("a").queue[0].waiting_for > 0.3


def test_it_needs_no_message(server, threads):
    with distributed_lock("a"):
        taking = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(has_waited)
        tickets = list(keeper_of(get_backend()).table.tickets.values())
        [ticket] = [one for one in tickets if one.state != HOLDING]
        server.client.config_resetstat()
    assert ticket.offer[0] > 0
    taking.result(20).release()
    assert calls(server.client, "publish") == 0


def test_a_releaser_that_blocks_the_waiters_loop_holds_others_up_only_briefly(server):
    async def main():
        first = await distributed_lock("a").aacquire()
        taking = asyncio.create_task(distributed_lock("a", wait=60).aacquire())
        await await_until(has_waited)
        await first.arelease()
        assert 0 < server.client.pttl("lock:a") <= OFFER_LEASE * 1e3
        await (await taking).arelease()

    asyncio.run(main())


@pytest.mark.parametrize("releaser", ["thread", "another loop"])
def test_so_does_a_waiter_whose_loop_is_blocked_already(server, threads, cleanup, releaser):
    blocked, go_on = threading.Event(), threading.Event()
    cleanup.callback(go_on.set)

    async def wait_and_block_the_loop():
        taking = asyncio.create_task(distributed_lock("a", wait=60).aacquire())
        await await_until(has_waited)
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


def test_an_offer_whose_reply_is_lost_is_found_at_the_next_check_in(proxy, server, threads):
    with distributed_lock("a"):
        taking = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(has_waited)
        server.client.script_load(scripts.UNLOCK.source)
        proxy.lose_reply_to(scripts.UNLOCK.sha)
    second = taking.result(20)
    assert proxy.replies_lost == 1
    assert server.client.get("lock:a").decode() == second.id
    second.release()
    wait_until(lambda: leftovers(server.client) == [])
