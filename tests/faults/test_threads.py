"""What a thread, or the garbage collector, meets in the middle of another's work."""

import asyncio
import contextlib
import gc
import logging
import sys
import threading
import time

import pytest

from django_redislock import LockLost, LockUnavailable, distributed_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import link
from django_redislock.contract.messages import Message
from django_redislock.core import table
from django_redislock.core.ticket import Ticket
from django_redislock.leases.lease import state_of
from django_redislock.redis_client.subscriber import Subscriber

from ..support.locks import is_free, waiters
from ..support.waiting import await_until, wait_until


@contextlib.contextmanager
def at_each_line_of(module, look):
    def trace(frame, event, argument):
        if frame.f_globals is vars(module):
            look()
            return trace
        return None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("kind", ["roll", "gap"])
def test_a_look_in_the_middle_of_bad_news_does_not_keep_a_holder_sure(server, kind):
    with distributed_lock("a") as lease:
        holds = state_of(lease).holds
        keeper, tracker = holds[0].keeper, holds[0].ticket.tracker
        subscription = wait_until(lambda: tracker.session.subscription)
        with keeper.mutex:
            subscription.open = kind != "gap"
            with at_each_line_of(table, lambda: state_of(lease).sure):
                keeper.hear(Message(kind, subscription, tracker.shard))
            assert not state_of(lease).sure


def test_a_release_sees_a_loss_that_another_thread_is_still_filing(server, monkeypatch):
    lease = distributed_lock("a").acquire()
    monkeypatch.setattr(table.TicketTable, "file", lambda table, ticket: None)
    monkeypatch.setattr(Ticket, "unlocked", lambda ticket, *_: (ticket.lose(), ticket.finish()))
    with pytest.raises(LockLost):
        lease.release()


def drop_in_a_cycle(generator):
    next(generator)
    cycle = [generator]
    cycle.append(cycle)


def rows_in_a_scope():
    with distributed_lock("a"):
        yield


def rows_under_a_lease():
    lease = distributed_lock("a").acquire()
    try:
        yield
    finally:
        lease.release()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [rows_in_a_scope, rows_under_a_lease])
def test_a_generator_collected_in_the_middle_of_a_request_is_released(
    server, cleanup, monkeypatch, rows
):
    """With every connection in use, its release could wait for the request that it interrupts."""
    monkeypatch.setattr("django_redislock.redis_client.pool._CALLER_CONNECTIONS", 1)
    gc.disable()
    cleanup.callback(gc.enable)
    drop_in_a_cycle(rows())
    [ours] = get_backend().topology.by_server()
    borrow = ours.borrow

    def interrupted(timeout, urgent):
        connection = borrow(timeout, urgent)
        if not urgent:
            gc.collect()
        return connection

    monkeypatch.setattr(ours, "borrow", interrupted)
    caller = threading.Thread(target=is_free, args=["b"], daemon=True)
    caller.start()
    caller.join(10)
    assert not caller.is_alive()
    wait_until(is_free)


def test_a_finalizer_can_release_in_the_middle_of_a_request(server, monkeypatch):
    """So can a signal's handler. With every connection in use, it waited for its own thread."""
    monkeypatch.setattr("django_redislock.redis_client.pool._CALLER_CONNECTIONS", 1)
    leases = [distributed_lock("a").acquire()]
    [ours] = get_backend().topology.by_server()
    borrow = ours.borrow

    def interrupted(timeout, urgent):
        connection = borrow(timeout, urgent)
        if leases and not urgent:
            leases.pop().release()
        return connection

    monkeypatch.setattr(ours, "borrow", interrupted)
    caller = threading.Thread(target=is_free, args=["b"], daemon=True)
    caller.start()
    caller.join(10)
    assert not caller.is_alive()
    assert not server.client.exists("lock:a")


@pytest.mark.slow
def test_a_waiter_whose_loop_is_closed_under_it_leaves_the_queue(server):
    with distributed_lock("a"):
        loop = asyncio.new_event_loop()
        loop.create_task(distributed_lock("a", wait=600).aacquire())  # noqa: RUF006
        loop.run_until_complete(await_until(waiters))
        loop.close()
        wait_until(lambda: (gc.collect(), waiters())[1] == 0, seconds=10, pause=0.1)


def test_a_log_handler_that_waits_does_not_stop_renewals(proxy, cleanup):
    """One that writes to the database waits for a holder in doubt, and so for the keeper."""
    entered, may_return = threading.Event(), threading.Event()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: (entered.set(), may_return.wait(30))
    logging.getLogger("django_redislock").addHandler(handler)
    cleanup.callback(logging.getLogger("django_redislock").removeHandler, handler)
    with distributed_lock("a") as lease:
        try:
            proxy.cut()
            assert entered.wait(20)
            proxy.mend()
            wait_until(lambda: state_of(lease).sure, seconds=10)
        finally:
            may_return.set()


def test_a_request_that_is_being_built_keeps_a_later_pause(server, monkeypatch):
    assert is_free()
    [ours] = [listener.link for listener in get_backend()._listeners.values()]
    context, pauses = link.protocol.context, []

    def resubscribe_meanwhile(seconds, *rest):
        if not pauses:
            ours._was_cut_off = True
            ours.subscribed(ours.identity)
        pauses.append(seconds > 0)
        return context(seconds, *rest)

    monkeypatch.setattr(link.protocol, "context", resubscribe_meanwhile)
    ours._undercount_until = 0  # so that the next request builds its context anew
    for _ in range(2):
        ours.commands([], ours.identity)
    assert pauses[:2] == [False, True]


@pytest.mark.slow
def test_a_subscription_that_always_breaks_at_once_is_retried_with_pauses(server, monkeypatch):
    attempts = []

    def read(subscription, seconds):
        attempts.append(time.monotonic())
        raise LockUnavailable("closed")

    monkeypatch.setattr(Subscriber, "read", read)
    with contextlib.suppress(LockUnavailable):
        is_free()
    wait_until(lambda: len(attempts) >= 7)
    assert attempts[6] - attempts[0] > 0.3


def test_the_keeper_sends_no_second_unlock_for_a_renewal_that_was_overtaken(server, monkeypatch):
    """After a stall, both wake at once. The second unlock's "not held" could pass for a loss."""
    lease, kinds = distributed_lock("a").acquire(), []
    [hold] = state_of(lease).holds
    keeper, backend = hold.keeper, hold.keeper.backend
    now = keeper.clock()
    monkeypatch.setattr(keeper, "clock", lambda: now)
    exchange, [schedule] = backend.exchange, keeper.table.schedules.values()
    with keeper.mutex:
        schedule.review_all()
        schedule.review(now + hold.ticket.ttl / 2)

    def serve_meanwhile(requests, timeout):
        with keeper.mutex:
            kinds.extend(request.kind for request in keeper._gather(now, [schedule])[0])
        return exchange(requests, timeout)

    monkeypatch.setattr(backend, "exchange", serve_meanwhile)
    lease.release()
    assert "unlock" not in kinds
    assert not server.client.exists("lock:a")
