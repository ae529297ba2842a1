"""Processes of the previous release and of this one, on one server."""

import itertools
import random
import time

import pytest

from django_redislock import distributed_lock

from ..support.children import OtherRelease
from ..support.contention import Contention, assert_one_at_a_time
from ..support.jobs import hold, list_when_told, listing, start_holder, start_newcomer
from ..support.locks import is_free, is_granting, leftovers, waiters
from ..support.releases import release
from ..support.waiting import wait_until

FLUSHES = 30


@pytest.fixture
def spawn_old(cleanup):
    def spawn_old(function, *args):
        child = OtherRelease(release("0.2"), function, *args)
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
    assert ours == theirs
    assert ours.keys() == {"old", "new", "read", "pool", "old resting", "new resting"}
    assert (ours["old"][3][0][0], ours["old"][4]) == (old.grant["id"], [new_waiter.pid])
    assert (ours["new"][3][0][0], ours["new"][4]) == (new.id, [old_waiter.pid])
    assert {holder[0] for holder in ours["read"][3]} == {old_reader.grant["id"], new_reader.id}
