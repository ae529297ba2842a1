"""Redis forgets or goes back in time, while a holder is healthy, stalled or cut off."""

import sys
import time

import pytest
from django.core.cache import cache

from django_redislock import LockLost, distributed_lock, get_lock
from django_redislock.contract.messages import GRACE

from ..support.jobs import GO_ON, STALL, hold, stall, start_holder, start_newcomer
from ..support.locks import is_free, is_granting, leftovers, waiters
from ..support.proxy import Proxy
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_holders_keep_their_locks_through_a_restart_from_an_older_snapshot(server, spawn):
    with distributed_lock("handed on"):
        server.client.save()
    names = ["wanted", "lone", "handed on"]
    holders = [start_holder(spawn, name) for name in names]
    waiter = spawn(hold, "wanted", {"wait": 60})
    wait_until(lambda: waiters("wanted"))
    server.restart()
    assert is_free("other")
    for name, holder in zip(names, holders, strict=True):
        assert not is_free(name)
        assert [one.id for one in get_lock(name).holders] == [holder.grant["id"]]
    assert not waiter.has_sent()
    assert [holder.ask() for holder in holders] == ["released"] * 3
    assert waiter.recv()["fence"] > holders[0].grant["fence"]


def test_a_writer_keeps_its_lock_when_a_snapshot_brings_back_a_crowd_of_readers(server):
    readers = [distributed_lock("a", shared=True).acquire() for _ in range(700)]
    server.client.save()
    for reader in readers:
        reader.release()
    with distributed_lock("a") as writer:
        server.restart()
        wait_until(lambda: writer.lost or server.client.get("lock:a") == writer.id.encode())
    assert leftovers(server.client) == []


def test_a_released_lock_that_a_snapshot_brings_back_is_soon_free(server, spawn):
    exited = start_holder(spawn, "theirs")
    with distributed_lock("ours"), distributed_lock("read", shared=True):
        server.client.save()
    assert exited.ask() == "released"
    exited.kill()
    server.restart()
    assert server.client.exists("lock:ours", "lock:read", "lock:theirs") == 3
    distributed_lock(["ours", "read", "theirs"], wait=2 * GRACE).acquire().release()
    assert leftovers(server.client) == []


def test_a_fresh_process_that_asks_first_after_an_empty_restart_waits(server, spawn):
    holder, newcomer = start_holder(spawn), start_newcomer(spawn)
    holder.ask(STALL)
    server.restart()
    newcomer.send("a")
    time.sleep(0.5)  # the stall
    holder.send(GO_ON)
    assert newcomer.recv() == "busy"
    assert holder.ask() == "released"


@pytest.mark.parametrize("snapshot", [False, True], ids=["empty", "snapshot"])
def test_a_healthy_holder_keeps_its_lock_through_seconds_of_downtime(server, spawn, snapshot):
    holder, newcomer = start_holder(spawn), start_newcomer(spawn)
    if snapshot:
        server.client.save()
    server.kill()
    time.sleep(2 * GRACE)  # the downtime
    assert server.start()
    assert newcomer.ask("a") == "busy"
    assert holder.ask() == "released"


def test_a_holder_keeps_its_lock_through_a_flush_in_a_long_stall(server, spawn):
    holder = start_holder(spawn)
    holder.ask(STALL)
    cache.clear()
    waiter = spawn(hold, "a", {"wait": 60})
    time.sleep(7)  # the stall
    assert not waiter.has_sent()
    holder.send(GO_ON)
    wait_until(lambda: is_granting(server.client))
    assert get_lock("a").holders[0].id == holder.grant["id"]
    assert holder.ask() == "released"
    assert waiter.recv()["fence"] > holder.grant["fence"]


def test_a_holder_that_is_cut_off_a_while_after_a_flush_keeps_its_lock(server, spawn, cleanup):
    proxy = cleanup.enter_context(Proxy(server.port))
    holder, newcomer = start_holder(spawn, CACHES=proxy.caches), start_newcomer(spawn)
    server.client.flushall()
    time.sleep(2)  # in which nobody else comes by
    proxy.cut()
    wait_until(lambda: not server.client.pubsub_channels())
    assert newcomer.ask("a") == "busy"
    proxy.mend()
    assert holder.ask() == "released"


def test_a_holder_that_missed_a_roll_call_is_not_put_back_by_the_next(server, use_redis, spawn):
    use_redis(server.url, {"TTL": 1})  # for so long is a silent process waited for
    holder, newcomer = start_holder(spawn, "a", {"ttl": 60}), start_newcomer(spawn)
    holder.ask(STALL)
    cache.clear()
    assert newcomer.ask("a") > holder.grant["fence"]
    cache.clear()
    newcomer.send("a")
    wait_until(lambda: server.client.hget("lock:", "roll"))
    holder.send(GO_ON)
    answer = newcomer.recv()
    assert holder.ask() == "lost"
    assert answer != "busy"


def release_straight_after_a_stall(parent):
    sys.setswitchinterval(60)  # so that no thread of the library runs before the unlock
    try:
        with distributed_lock("a"):
            stall(parent)
    except LockLost:
        return "lost"
    return "released"


@pytest.mark.parametrize("snapshot", [False, True], ids=["empty", "snapshot"])
def test_an_unlock_that_meets_a_dead_socket_still_finds_the_loss(server, spawn, snapshot):
    assert is_free()
    if snapshot:
        server.client.save()
    holder = spawn(release_straight_after_a_stall)
    holder.recv()
    server.restart()
    assert is_free()
    assert holder.ask() == "lost"


def test_a_holder_that_a_snapshot_has_as_a_waiter_keeps_its_lock(server, spawn):
    with distributed_lock("a"):
        holder = spawn(hold, "a", {"wait": 60})
        wait_until(waiters)
        server.client.save()
    holder.recv()
    server.restart()
    assert not is_free()
    assert holder.ask() == "released"
