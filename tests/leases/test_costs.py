"""What keeps locks quick, as counts. The benchmark has the times."""

import asyncio
import gc
import itertools
import socket
import threading

import pytest
from django.db import transaction

from django_redislock import LockBusy, distributed_lock, list_locks, resume
from django_redislock.core.ticket import Ticket
from django_redislock.tasks import enqueue_once, unique

from ..support.broker import Queue
from ..support.locks import calls, is_free, leftovers

BACKGROUND = tuple(f"redislock-{job}" for job in ("renew", "listener", "history"))


@pytest.fixture
def warm(server):
    assert is_free()
    server.client.config_resetstat()
    return server


@pytest.fixture
def writes(monkeypatch):
    """What this thread sends."""
    sent, send, here = [], socket.socket.sendall, threading.current_thread()

    def note(connection, data):
        if threading.current_thread() is here and b"EVALSHA" in data:
            sent.append(data)
        send(connection, data)

    monkeypatch.setattr(socket.socket, "sendall", note)
    return sent


def block(name="a", **options):
    with distributed_lock(name, **options):
        pass


async def async_block(name="a"):
    async with distributed_lock(name):
        pass


def attempt(name):
    with distributed_lock(name).attempt():
        pass


def refused():
    with pytest.raises(LockBusy):
        block("busy", wait=0)


def reentry():
    with distributed_lock("a") as lease, distributed_lock("a"), lease:
        lease.check()


@transaction.atomic
def with_a_hook():
    block()
    transaction.on_commit(lambda: None)


def hand_over():
    resume(distributed_lock("a").acquire().hand_over(within=60)).release()


async def async_lease():
    await (await distributed_lock("a").aacquire()).arelease()


def decorated(name, **options):
    return distributed_lock(name, **options)(lambda: None)


serials = itertools.count()

ROUND_TRIPS = {
    "with": (2, block),
    "a decorator": (2, decorated("a")),
    "acquire": (2, lambda: distributed_lock("a").acquire().release()),
    "attempt": (2, lambda: attempt("a")),
    "a reader": (2, lambda: block(shared=True)),
    "a semaphore": (2, lambda: block(limit=3)),
    "several names": (2, lambda: block(["a", "b", "c"])),
    "re-entry and check": (2, reentry),
    "min_hold": (2, lambda: block(f"rests:{next(serials)}", min_hold=60)),
    "max_hold": (2, lambda: block(max_hold=60)),
    "on_unavailable": (2, lambda: block(on_unavailable="run")),
    "async with": (2, lambda: asyncio.run(async_block())),
    "aacquire": (2, lambda: asyncio.run(async_lease())),
    "in a transaction": (3, transaction.atomic(block)),
    "three in a transaction": (7, transaction.atomic(lambda: [block(name) for name in "abc"])),
    "in a transaction with a hook": (4, with_a_hook),
    "in a transaction, not until its commit": (
        2,
        transaction.atomic(lambda: block(until_commit=False)),
    ),
    "a transaction without a lock": (0, transaction.atomic(lambda: None)),
    "busy: wait=0": (1, refused),
    "busy: try_acquire": (1, lambda: distributed_lock("busy").try_acquire()),
    "busy: attempt": (1, lambda: attempt("busy")),
    "busy: a callable": (1, decorated("busy", on_busy=lambda busy: None)),
    "busy: skip": (1, decorated("busy", on_busy="skip")),
    "busy: skip for a min_hold": (1, decorated("done", on_busy="skip", min_hold=60)),
    "locked: yes": (1, lambda: distributed_lock("busy").locked()),
    "locked: no": (1, lambda: distributed_lock("a").locked()),
    "locked: several names": (1, lambda: distributed_lock(["a", "busy"]).locked()),
    "alocked": (1, lambda: asyncio.run(distributed_lock("busy").alocked())),
    "hand over and resume": (5, hand_over),
}


@pytest.fixture
def round_trips(warm, monkeypatch):
    """Counts those of a call. The fewest of several, as some open connections or load scripts."""
    sent, send = [], socket.socket.sendall

    def note(connection, data):
        is_awaited = b"SUBSCRIBE" not in data  # nobody waits for the reply to a join or a leave
        if is_awaited and not threading.current_thread().name.startswith(BACKGROUND):
            sent.append(data)
        send(connection, data)

    def count(call):
        sent.clear()
        call()
        return len(sent)

    monkeypatch.setattr(socket.socket, "sendall", note)
    return lambda call: min(count(call) for _ in range(4))


@pytest.mark.django_db(transaction=True)
def test_the_round_trips_of_each_interface(round_trips, cleanup):
    cleanup.callback(distributed_lock("busy").acquire().release)
    counted = {title: round_trips(call) for title, (_, call) in ROUND_TRIPS.items()}
    assert counted == {title: expected for title, (expected, _) in ROUND_TRIPS.items()}


@pytest.mark.parametrize("options", [{}, {"delay": 60}])
def test_the_round_trips_of_a_unique_task(round_trips, options):
    queue = Queue()

    @queue.task()
    @unique("a", **options)
    def work():
        pass

    assert round_trips(lambda: (enqueue_once(work), queue.run_next())) == 6
    enqueue_once(work)
    assert round_trips(lambda: enqueue_once(work)) == 1


def test_a_refusal_leaves_nothing_to_the_garbage_collector(warm, cleanup):
    cleanup.callback(distributed_lock("a").acquire().release)
    cleanup.callback(gc.enable)
    gc.collect()
    gc.disable()
    assert distributed_lock("a").try_acquire() is None
    assert not [one for one in gc.get_objects() if type(one) is LockBusy]


@pytest.mark.parametrize("mode", [{}, {"shared": True}, {"limit": 2}])
def test_twenty_free_keys_take_two_round_trips_and_share_a_fence(warm, writes, mode):
    with distributed_lock([f"name:{n}" for n in range(20)], **mode) as lease:
        assert len(writes) == 1
        assert {lock.holders[0].fence for lock in list_locks()} == {lease.fence}
        writes.clear()
    assert len(writes) == 1
    assert leftovers(warm.client) == []


def test_a_foreign_key_among_several_leaves_the_others_untouched(warm):
    warm.client.set("lock:c", "theirs")
    with pytest.raises(LockBusy, match="'c'"):
        distributed_lock(["a", "b", "c", "d"], wait=0).acquire()
    assert leftovers(warm.client) == [b"lock:c"]


def test_tasks_send_from_their_own_loop_and_share_writes(warm, writes):
    async def turn(n):
        async with distributed_lock(f"name:{n}"):
            pass

    async def main():
        await asyncio.gather(*map(turn, range(50)))

    asyncio.run(main())
    assert calls(warm.client, "evalsha") >= 100
    assert 0 < len(writes) < 10


def test_locked_takes_one_round_trip_however_many_hold_the_lock(warm, writes):
    readers = [distributed_lock("a", shared=True).acquire() for _ in range(300)]
    assert distributed_lock("a").locked()  # this loads the script
    writes.clear()
    assert distributed_lock("a").locked()
    assert len(writes) == 1
    for reader in readers:
        reader.release()
    assert not distributed_lock("a").locked()


def test_questions_to_a_lease_do_not_walk_its_names(warm, monkeypatch):
    with distributed_lock([f"name:{n}" for n in range(1000)]) as lease:
        looks, sure_until = [], Ticket.sure_until.fget
        counting = property(lambda ticket: looks.append(1) or sure_until(ticket))
        monkeypatch.setattr(Ticket, "sure_until", counting)
        for name in lease.names:
            lease.check()
            with distributed_lock(name) as inner:
                assert (inner.fence, lease.lost) == (lease.fence, False)
        assert len(looks) < 20 * 1000


def test_reentering_names_that_came_to_share_a_fence_takes_no_round_trip(warm, writes):
    with distributed_lock("a"), distributed_lock(["a", "b"]):
        writes.clear()
        with distributed_lock(["a", "b"]):
            pass
        assert writes == []
