"""The contract between real processes, on every backend that several can share."""

import os

import pytest

from django_redislock import LockBusy, distributed_lock, force_release, get_lock, list_locks

from ..support.databases import stores
from ..support.jobs import hold, start_holder
from ..support.locks import SHORT_TTL, is_free, leftovers, waiters
from ..support.waiting import wait_until


@pytest.fixture(params=["redis", *stores()], autouse=True)
def backend(request):
    """Gives what is left in the store that should not be."""
    if request.param == "redis":
        client = request.getfixturevalue("server").client
        return lambda: leftovers(client)
    request.getfixturevalue("use_database")(request.param)
    return list_locks


def count(counter, times):
    for _ in range(times):
        with distributed_lock("counter", wait=60):
            counter.write_text(str(int(counter.read_text()) + 1))


def count_when_told(parent, counter):
    parent.send("ready")
    parent.recv()
    count(counter, 100)


@pytest.fixture
def counter(tmp_path):
    (path := tmp_path / "counter").write_text("0")
    return path


@pytest.mark.parametrize("processes", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_processes_lose_no_increment(backend, spawn, counter, processes):
    children = [spawn(count_when_told, counter) for _ in range(processes)]
    for step in ("recv", "send"):
        for child in children:
            getattr(child, step)()
    for child in children:
        child.recv(170)
    assert int(counter.read_text()) == 100 * processes
    assert backend() == []


@pytest.mark.slow
def test_a_job_of_five_leases_stays_exclusive(spawn):
    holder = start_holder(spawn, "a", {"ttl": SHORT_TTL})
    with pytest.raises(LockBusy):
        distributed_lock("a", wait=5 * SHORT_TTL).acquire()
    assert holder.ask() == "released"


def test_a_killed_holder_blocks_for_one_lease(spawn):
    start_holder(spawn, "a", {"ttl": SHORT_TTL}).kill()
    distributed_lock("a", wait=1.5 * SHORT_TTL).acquire().release()


def test_a_frozen_holder_is_overtaken_and_told(spawn):
    frozen = start_holder(spawn, "a", {"ttl": SHORT_TTL})
    # It may be frozen in a write, and on SQLite that holds everyone up until it goes on.
    wait_until(lambda: 0.02 < get_lock("a").holders[0].renewed_ago < 0.15 * SHORT_TTL)
    frozen.freeze()
    with distributed_lock("a") as lease:
        assert lease.fence > frozen.grant["fence"]
        frozen.thaw()
        assert frozen.ask() == "lost"
        assert [holder.id for holder in get_lock("a").holders] == [lease.id]


def wait_for_the_loss(parent):
    with distributed_lock("a", ttl=600, on_lost="log") as lease:
        parent.send("holding")
        return wait_until(lambda: lease.lost)


def test_a_forced_release_reaches_the_holder_long_before_its_next_renewal(spawn):
    holder = spawn(wait_for_the_loss)
    holder.recv()
    assert [lost.pid for lost in force_release("a")] == [holder.pid]
    assert holder.recv() is True


def test_waiters_are_served_in_order_of_arrival(spawn):
    children = []
    with distributed_lock("a"):
        for place in range(1, 7):
            children.append(spawn(hold, "a", {"wait": 60}))
            children[-1].send()
            wait_until(lambda: waiters() == place)  # noqa: B023
    fences = [child.recv()["fence"] for child in children]
    assert fences == sorted(fences)


@pytest.mark.timing
def test_ten_killed_waiters_drop_out_together(backend, spawn):
    with distributed_lock("a"):
        doomed = [spawn(hold, "a", {"wait": 60}) for _ in range(10)]
        wait_until(lambda: waiters() == 10)
        for child in doomed:
            child.kill()
    distributed_lock("a", wait=2.9).acquire().release()
    assert backend() == []


def fork_and_count(parent, counter):
    with distributed_lock("a") as lease:
        for _ in range(2):
            if not os.fork():
                try:
                    assert not is_free("a")
                    count(counter, 50)
                finally:
                    os._exit(0)
        count(counter, 50)
        os.wait(), os.wait()
        return lease.lost


def test_forked_children_and_their_parent_exclude_each_other(spawn, counter):
    assert spawn(fork_and_count, counter).recv() is False
    assert counter.read_text() == "150"
