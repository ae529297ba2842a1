"""What keeps locks quick, as counts. The benchmark has the times."""

import asyncio
import socket
import threading

import pytest

from django_redislock import LockBusy, distributed_lock, list_locks
from django_redislock.core.ticket import Ticket

from ..support.locks import calls, is_free, leftovers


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
