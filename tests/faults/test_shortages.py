"""A healthy holder keeps its lock, though its process lacks threads, connections or time."""

import asyncio
import contextlib
import logging.handlers
import signal
import threading

import pytest

from django_redislock import LockUnavailable, distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.contract.messages import OFFER_LEASE
from django_redislock.core import callers
from django_redislock.core.ports import BLOCKING
from django_redislock.leases.lease import state_of
from django_redislock.utils.coroutines import run_blocking

from ..support.jobs import no_new_threads, stall, start_newcomer
from ..support.locks import SHORT_TTL, is_free, wait_until_held_for, waiters
from ..support.proxy import Proxy
from ..support.waiting import await_until, wait_until


def wait_among_busy_threads(parent):
    def keep_locking(name):
        while True:
            distributed_lock(name).acquire().release()

    assert is_free("first")
    for n in range(12):
        threading.Thread(target=keep_locking, args=[f"other:{n}"], daemon=True).start()
    with distributed_lock("a", wait=60):
        stall(parent)


@pytest.mark.slow
def test_a_waiter_has_its_whole_lease_though_every_connection_is_in_use(server, spawn, cleanup):
    far = cleanup.enter_context(Proxy(server.port, delay=0.01))
    with distributed_lock("a"):
        waiter = spawn(wait_among_busy_threads, CACHES=far.caches)
        wait_until(lambda: waiters() and server.client.exists("lock:other:11"))
    assert waiter.recv() == "stalled"
    wait_until(lambda: server.client.pttl("lock:a") > OFFER_LEASE * 1e3, seconds=OFFER_LEASE)


def hold_and_run_out_of_threads(parent):
    log = logging.handlers.BufferingHandler(capacity=10_000)
    logging.getLogger("django_redislock").addHandler(log)
    with distributed_lock("a", ttl=SHORT_TTL), no_new_threads():
        parent.send("holding")
        parent.recv()
    return [record.getMessage() for record in log.buffer]


@pytest.mark.slow
def test_a_holder_needs_no_new_thread(server, spawn):
    assert is_free()  # or the holder would start a thread to answer the first roll call
    holder = spawn(hold_and_run_out_of_threads)
    holder.recv()
    wait_until_held_for(SHORT_TTL + 0.5)
    assert holder.ask() == []
    assert is_free()


def fail_on_a_loop_without_threads(parent):
    async def main():
        with pytest.raises(ValueError, match="its own"), contextlib.ExitStack() as stack:
            async with distributed_lock("a"):
                stack.enter_context(no_new_threads())
                raise ValueError("its own")
        parent.send("failed")
        parent.recv()

    asyncio.run(main())


def test_async_work_that_fails_needs_no_new_thread_to_free_its_lock(server, spawn):
    assert spawn(fail_on_a_loop_without_threads).recv() == "failed"
    assert is_free()


def lock_with_few_threads(parent, on_loop):
    """Each time, one more thread can be started. Returns what each try gave."""
    start, left, outcomes = threading.Thread.start, [], []

    def start_if_any_is_left(thread):
        if left:
            left.pop()
            return start(thread)
        with no_new_threads():
            return start(thread)

    async def take_on_loop():
        async with distributed_lock("a"):
            pass

    threading.Thread.start = start_if_any_is_left
    while "granted" not in outcomes and len(outcomes) < 10:
        try:
            asyncio.run(take_on_loop()) if on_loop else distributed_lock("a").acquire().release()
            outcomes.append("granted")
        except LockUnavailable as error:
            outcomes.append((error.name, "thread" in str(error)))
        left.append(True)
    return outcomes


@pytest.mark.parametrize("on_loop", [False, True], ids=["sync", "async"])
def test_no_lock_is_granted_without_the_threads_to_renew_it(server, spawn, on_loop):
    *refusals, last = spawn(lock_with_few_threads, on_loop).recv()
    assert set(refusals) == {("a", True)}
    assert len(refusals) >= 3  # one to renew, the keeper and the listener
    assert last == "granted"


@pytest.mark.versions
@pytest.mark.slow
def test_a_cancelled_acquire_leaves_a_holder_its_connection_to_a_full_server(proxy, server, spawn):
    # Another process begins the first roll call, whose answer could open a second connection here.
    start_newcomer(spawn, CACHES=server.caches).ask("a")

    async def main():
        async with distributed_lock("a", ttl=SHORT_TTL) as lease:
            server.client.config_set("maxclients", 1)
            request = proxy.delay_request(b"lock:other")
            other = asyncio.create_task(distributed_lock("other").aacquire())
            await await_until(request.is_caught)
            other.cancel()
            await asyncio.sleep(0)  # in which the task gives its connection back
            request.deliver()
            await asyncio.wait([other])
            await asyncio.sleep(SHORT_TTL + 0.5)
            assert server.client.get("lock:a") == lease.id.encode()

    asyncio.run(main())
    wait_until(lambda: not server.client.exists("lock:a", "lock:other"))


class Interrupted(Exception):
    """As a task's soft time limit is."""


@pytest.mark.parametrize("in_mid_reply", [False, True])
def test_a_connection_finds_its_next_reply_after_an_interruption(server, cleanup, in_mid_reply):
    def interrupt(*args):
        raise Interrupted

    [primary] = get_backend().topology.by_server()
    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
    commands = [(b"ECHO", b"stale")] * in_mid_reply + [(b"BLPOP", b"list", b"0")]
    here = threading.get_ident()

    def interrupt_when_blocked():
        wait_until(lambda: server.client.info("clients")["blocked_clients"])
        signal.pthread_kill(here, signal.SIGUSR1)

    with pytest.raises(Interrupted), primary.borrow() as first:
        threading.Thread(target=interrupt_when_blocked).start()
        run_blocking(first.call(commands, 20))
    server.client.rpush("list", "stale")
    with primary.borrow() as second:
        assert second is first
        assert [second.run((b"ECHO", b"%d" % n)) for n in range(2)] == [b"0", b"1"]


def test_a_renewal_goes_before_callers_at_a_full_server(server, threads):
    [primary] = get_backend().topology.by_server()
    with primary.borrow() as only:
        server.client.config_set("maxclients", 1)
        renewal = threads.submit(primary.borrow, 20, urgent=True)
        wait_until(lambda: primary.pool.is_reserved)
        caller = threads.submit(primary.borrow)
        wait_until(lambda: primary.pool.someone_waits)
    assert renewal.result(20) is only
    assert isinstance(caller.exception(20), LockUnavailable)


@pytest.mark.parametrize("mode", [{}, {"shared": True}], ids=["exclusive", "shared"])
def test_a_lease_that_is_cut_short_is_lost_and_ends_as_a_dead_holders_does(server, mode):
    lease = distributed_lock("a", ttl=600, **mode).acquire()
    [hold] = state_of(lease).holds
    run_blocking(callers.cut_short(hold.keeper, [hold.ticket], 60, BLOCKING))
    [holder] = get_lock("a").holders
    assert lease.lost
    assert (holder.ttl, holder.resting) == (60, False)
    assert holder.expires_in <= 60
