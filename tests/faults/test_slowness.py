"""A slow link, a stalled server or a short outage costs time, and nothing else."""

import asyncio
import os
import threading
import time

import pytest
from django.core.cache import cache

from django_redislock import LockUnavailable, distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import GRACE, OFFER_LEASE, TIMEOUT

from ..support.jobs import start_holder
from ..support.locks import is_free, leftovers, waiters
from ..support.proxy import Proxy
from ..support.waiting import wait_until


@pytest.mark.timing
def test_a_flush_waits_only_a_few_round_trips_for_a_slow_holder(server, spawn, cleanup, threads):
    slow_link = cleanup.enter_context(Proxy(server.port, delay=0.1))
    server.client.script_load(scripts.RENEW.source)
    holder = start_holder(spawn, CACHES=slow_link.caches)
    assert is_free("b")
    cache.clear()
    # Each request makes Redis announce the roll call again.
    asking = threading.Event()
    pestering = threads.submit(wait_until, lambda: (get_lock("a"), asking.is_set())[1], 60, 0.02)
    with distributed_lock("b", wait=60) as lease:
        asking.set()
        # Both are the server's time in microseconds.
        began = int(server.client.hget("lock:", "epoch").split()[0])
        assert lease.fence - began < GRACE * 1e6
    pestering.result()
    assert not is_free("a")
    assert holder.ask() == "released"


@pytest.mark.slow
def test_callers_ride_out_a_stall_while_their_wait_lasts(server, threads):
    def on_a_thread(n):
        with distributed_lock(f"name:{n}", wait=60) as lease:
            return lease.fence

    async def on_a_loop():
        async with distributed_lock("async", wait=60) as lease:
            return lease.fence

    assert is_free()
    server.freeze()
    callers = [threads.submit(on_a_thread, n) for n in range(12)]
    callers.append(threads.submit(asyncio.run, on_a_loop()))
    # This one has no time to wait. It has tried twice by the end, and so have the others.
    with pytest.raises(LockUnavailable):
        distributed_lock("hurried", wait=0).acquire()
    time.sleep(TIMEOUT / 4)
    server.thaw()
    assert all(caller.result(30) > 0 for caller in callers)
    wait_until(lambda: leftovers(server.client) == [])


def test_a_refused_connection_is_reported_whatever_the_wait(server, threads):
    assert is_free()
    server.kill()
    taking = threads.submit(distributed_lock("a", wait=600).acquire)
    assert isinstance(taking.exception(20), LockUnavailable)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [True, False], ids=["kept", "overtaken"])
def test_redis_decides_after_a_stall_that_follows_a_waiters_turn(
    proxy, server, spawn, threads, monkeypatch, kept
):
    backend, claims = get_backend(), []
    post = backend.post

    def post_and_stall(shard, make_requests):
        """A waiter claims its whole lease, and doesn't wait for the reply."""

        def make_claim():
            claims.extend(make_requests())
            return claims if kept else []

        post(shard, make_claim)
        if claims:
            wait_until(lambda: not kept or server.client.pttl("lock:a") > OFFER_LEASE * 1e3)
            proxy.stall()

    def start_on_an_offer():
        """None if it had to ask instead, as when its check-in crosses the offer."""
        holder = start_holder(spawn, CACHES=server.caches)
        taking = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(lambda: waiters() and get_lock("a").queue[0].waiting_for > 0.3)
        assert holder.ask() == "released"
        lease = taking.result(20)
        return lease if claims else lease.release()

    monkeypatch.setattr(backend, "post", post_and_stall)
    lease = wait_until(start_on_an_offer, 60)
    time.sleep(OFFER_LEASE + 1)
    assert not lease.lost
    if not kept:
        start_holder(spawn, CACHES=server.caches)
    proxy.mend()
    if kept:
        lease.check()
        lease.release()
    else:
        wait_until(lambda: lease.lost)


def run_a_job_and_exit(parent):
    with distributed_lock("a", min_hold=600):
        parent.send("working")
        parent.recv()
    os._exit(0)  # as a forked worker does, with no exit hooks


@pytest.mark.timing
def test_an_outage_as_a_job_ends_does_not_lose_its_min_hold(proxy, server, spawn):
    job = spawn(run_a_job_and_exit)
    job.recv()
    proxy.cut()
    job.send()
    job.process.join(1)
    proxy.mend()
    job.process.join(20)
    assert job.process.exitcode == 0
    assert server.client.pttl("lock:a") > 500_000
