"""Processes of an earlier release and of this one, on one server."""

import itertools
import random
import time

import pytest

from django_redislock import distributed_lock, force_release, get_lock
from django_redislock.backends.redis.history import HISTORY_NAMES

from ..support.children import OtherRelease
from ..support.contention import Contention, assert_one_at_a_time
from ..support.jobs import GO_ON, STALL, hold, list_when_told, listing, start_holder, start_newcomer
from ..support.locks import counted_processes, is_free, is_granting, leftovers, waiters
from ..support.releases import release
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow

FLUSHES = 30


@pytest.fixture(params=["0.2", "0.3"])
def spawn_old(request, cleanup):
    def spawn_old(function, *args):
        child = OtherRelease(release(request.param), function, *args)
        cleanup.callback(child.kill)
        return child

    return spawn_old


def test_both_contend_in_every_mode_through_flushes(server, spawn, spawn_old):
    modes = [
        {"key": "a"},
        {"key": ["b", "a"]},
        {"key": "a", "limit": 1},
        {"key": "a", "shared": True},
    ]
    new, old, chance = Contention(spawn, *modes), Contention(spawn_old, *modes), random.Random(1)
    for _ in range(FLUSHES):
        server.client.flushall()
        wait_until(lambda: is_granting(server.client))
        time.sleep(chance.random() * 0.05)  # spreads the flushes over every phase of a turn
    *new_writers, new_reader = new.finish()
    *old_writers, old_reader = old.finish()
    for reader in (new_reader, old_reader):
        assert_one_at_a_time(reader, *new_writers, *old_writers)
    assert min(map(len, itertools.chain(new_writers, old_writers))) > FLUSHES / 3
    assert leftovers(server.client) == []


@pytest.mark.parametrize("finder", ["old", "new"])
def test_idle_holders_of_both_outlive_a_flush_whoever_finds_it(server, spawn, spawn_old, finder):
    newcomer = start_newcomer(spawn_old if finder == "old" else spawn)
    holders = [
        start_holder(start, name, options)
        for start, name in [(spawn_old, "old"), (spawn, "new")]
        for name, options in [(name, {}), ("read", {"shared": True}), ("pool", {"limit": 2})]
    ]
    for _ in range(3):
        server.client.flushall()
        assert [newcomer.ask(name) for name in ("old", "new", "read", "pool")] == ["busy"] * 4
        assert sum(len(lock[3]) for lock in listing().values()) == len(holders)
    assert {holder.ask() for holder in holders} == {"released"}
    assert leftovers(server.client) == []


@pytest.mark.parametrize("stalled", ["old", "new"])
def test_each_waits_for_a_stalled_holder_of_the_other(server, spawn, spawn_old, stalled):
    """Beside a process that answers the roll call and then goes idle, which changes the count."""
    holder = start_holder(spawn_old if stalled == "old" else spawn)
    newcomer = start_newcomer(spawn if stalled == "old" else spawn_old)
    with distributed_lock("ours"):
        holder.ask(STALL)
        server.client.flushall()
        newcomer.send("a")
        wait_until(lambda: server.client.hexists("lock:", "lock lock:ours"))
        wait_until(lambda: server.client.hget("lock:", "roll").count(b",") == 3)
    wait_until(lambda: counted_processes(server.client) == 2)
    called_at = server.client.hget("lock:", "called_at")
    wait_until(lambda: server.client.hget("lock:", "called_at") != called_at)
    holder.send(GO_ON)
    assert newcomer.recv() == "busy"
    assert holder.ask() == "released"


def test_what_the_first_release_stored_still_opens(server, cleanup):
    """Its processes have gone: one died with its lock, and one left a `min_hold`."""
    children = []

    def spawn_first(function, *args):
        children.append(OtherRelease(release("0.1"), function, *args))
        cleanup.callback(children[-1].kill)
        return children[-1]

    dead = start_holder(spawn_first, "dead")
    assert start_holder(spawn_first, "resting", {"min_hold": 60}).ask() == "released"
    for child in children:
        child.kill()
    assert listing().keys() == {"dead", "resting"}
    assert [is_free(name) for name in ("dead", "resting", "other")] == [False, False, True]
    assert (get_lock("dead").holders[0].pid, get_lock("resting").resting) == (dead.pid, True)
    assert force_release("dead", holder=dead.grant["id"])
    with distributed_lock("dead", wait=0) as lease:
        assert lease.fence > dead.grant["fence"]


def test_each_lists_the_locks_of_the_other(server, spawn, spawn_old):
    assert is_free()
    lister = spawn_old(list_when_told)
    old, old_reader = (
        start_holder(spawn_old, "old"),
        start_holder(spawn_old, "read", {"shared": True}),
    )
    assert start_holder(spawn_old, "old resting", {"min_hold": 60}).ask() == "released"
    distributed_lock("new resting", min_hold=60).acquire().release()
    with (
        distributed_lock("new", stuck_after=5) as new,
        distributed_lock("read", shared=True) as new_reader,
        distributed_lock("pool", limit=3),
    ):
        old_waiter = spawn_old(hold, "new", {"wait": 60})
        new_waiter = spawn(hold, "old", {"wait": 60})
        wait_until(lambda: waiters("new") and waiters("old"))
        ours, theirs = listing(), lister.ask("list")
    # 0.2 takes the history's keys for another program's.
    assert ours == {name: one for name, one in theirs.items() if not name.startswith(HISTORY_NAMES)}
    assert ours.keys() == {"old", "new", "read", "pool", "old resting", "new resting"}
    assert (ours["old"][3][0][0], ours["old"][4]) == (old.grant["id"], [new_waiter.pid])
    assert (ours["new"][3][0][0], ours["new"][4]) == (new.id, [old_waiter.pid])
    assert {holder[0] for holder in ours["read"][3]} == {old_reader.grant["id"], new_reader.id}
