"""`cache.clear()` among healthy processes, and many locks. HELD_LOCKS=100000 is full size."""

import logging
import os
import time

import pytest
from django.core.cache import cache

from django_redislock import distributed_lock
from django_redislock.contract.messages import GRACE
from django_redislock.core.ticket import Ticket

from ..support.jobs import start_holder, start_newcomer
from ..support.locks import is_free, is_granting
from ..support.waiting import wait_until

HELD_LOCKS = int(os.environ.get("HELD_LOCKS", 10_000))


@pytest.mark.timing
def test_the_pause_ends_with_the_last_answer(server, spawn):
    holders = [start_holder(spawn, f"held:{n}") for n in range(4)]
    idle = start_newcomer(spawn)
    idle.ask("other")
    for _ in range(10):
        cache.clear()
        with distributed_lock("a", wait=0) as lease:
            # Both are the server's time in microseconds. Only answers end a pause before the grace.
            began = int(server.client.hget("lock:", "epoch").split()[0])
            assert lease.fence - began < GRACE * 1e6 * 0.9
            assert server.client.exists(*(f"lock:held:{n}" for n in range(4))) == 4
    assert {holder.ask() for holder in holders} == {"released"}


def hold_many(parent, count):
    leases = [distributed_lock(f"held:{n}").acquire() for n in range(count)]
    parent.send("holding")
    parent.recv()
    for lease in leases:
        lease.check()
    parent.send(len(leases))
    parent.recv()


@pytest.mark.slow
def test_a_great_many_locks_of_one_process_survive(server, spawn):
    holder = spawn(hold_many, HELD_LOCKS)
    holder.recv(120)
    cache.clear()
    started = time.monotonic()
    distributed_lock("other", wait=60).acquire().release()
    print(f"{HELD_LOCKS} locks were put back in {time.monotonic() - started:.1f} s")
    assert is_granting(server.client)
    assert len(server.client.keys("lock:held:*")) == HELD_LOCKS
    assert not is_free(f"held:{HELD_LOCKS - 1}")
    assert holder.ask() == HELD_LOCKS


def count_walked_tickets(parent):
    """For each second, from when the server hangs until all are lost."""
    logging.disable()
    # Taken one by one, the last would have to compete with many renewals of the first.
    groups = [[f"held:{group}:{n}" for n in range(100)] for group in range(30)]
    leases = [distributed_lock(names, ttl=3).acquire() for names in groups]
    over_at, walked = Ticket.over_at, []
    parent.send("holding")
    parent.recv()
    Ticket.over_at, started = lambda ticket: walked.append(1) or over_at(ticket), time.monotonic()
    wait_until(lambda: all(lease.lost for lease in leases), pause=0.05)
    parent.send(sum(walked) / (time.monotonic() - started))
    parent.recv()


@pytest.mark.slow
def test_many_locks_are_not_walked_over_and_over_while_their_renewal_is_out(server, spawn):
    """With 100,000, those walks would leave the renewals no time."""
    holder = spawn(count_walked_tickets)
    holder.recv()
    server.freeze()
    assert holder.ask() < 70_000


def count_looks_at_tickets(parent, resting, fresh):
    def rest(name, seconds):
        with distributed_lock(name, min_hold=seconds):
            pass

    def rest_briefly(count):
        for n in range(count):
            rest(f"fresh:{n}", 0.05)
            wait_until(lambda n=n: is_free(f"fresh:{n}"), pause=0.02)

    with distributed_lock([f"resting:{n}" for n in range(resting)], min_hold=600):
        pass
    rest_briefly(5)  # meanwhile the keeper sees to those
    over_at, looks = Ticket.over_at, []
    Ticket.over_at = lambda ticket: looks.append(1) or over_at(ticket)
    rest_briefly(fresh)
    return len(looks)


@pytest.mark.slow
def test_locks_that_rest_add_nothing_to_the_cost_of_a_new_one(server, spawn):
    assert spawn(count_looks_at_tickets, 1000, 10).recv() < 1000
