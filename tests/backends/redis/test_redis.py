"""What holds on Redis beyond the contract: its keys, its scripts, and other programs' locks."""

import asyncio
import gc
import random
import select
import socket
import time

import pytest

from django_redislock import LockBusy, LockLost, distributed_lock, get_lock
from django_redislock.backends.redis import scripts
from django_redislock.leases.lease import state_of

from ...support.jobs import hold
from ...support.locks import is_free, leftovers, waiters
from ...support.waiting import await_until, wait_until


def test_the_key_is_the_classic_one(server):
    with distributed_lock("a", ttl=20) as lease:
        assert server.client.get("lock:a") == lease.id.encode()
        assert 0 < server.client.pttl("lock:a") <= 20_000
    assert leftovers(server.client) == []


def test_other_programs_exclude_us_and_are_excluded(server, lock, threads):
    theirs = server.client.lock("lock:a", timeout=30, blocking=False)
    with lock():
        assert not theirs.acquire()
    assert theirs.acquire()
    with pytest.raises(LockBusy, match="another program"):
        lock(wait=0).acquire()
    waiting = threads.submit(lock().acquire)
    wait_until(waiters)
    theirs.release()
    waiting.result().release()


def test_a_foreign_key_of_another_type_is_left_alone(server):
    server.client.hset("lock:a", "owner", "them")
    assert not is_free()
    assert server.client.hgetall("lock:a") == {b"owner": b"them"}


def test_a_late_release_leaves_the_next_holders_key_alone(server, spawn):
    a = spawn(hold, "a")
    a.recv()
    a.freeze()  # so that its release is what finds out
    server.client.delete("lock:a")
    with distributed_lock("a", wait=0) as b:
        a.send()
        a.thaw()
        assert a.recv() == "lost"
        assert server.client.get("lock:a") == b.id.encode()


def test_release_compares_the_key_before_it_deletes(server):
    lease = distributed_lock("a").acquire()
    server.client.set("lock:a", "theirs")
    with pytest.raises(LockLost):
        lease.release()
    assert server.client.get("lock:a") == b"theirs"


def test_a_deleted_key_is_noticed_by_the_next_renewal(server, lock):
    with pytest.raises(LockLost), lock(ttl=6) as lease:
        server.client.delete("lock:a")
        wait_until(lambda: lease.lost, 5)
    assert leftovers(server.client) == []


def test_a_wait_may_be_longer_than_the_socket_timeout(server, use_redis):
    use_redis(server.url, SOCKET_TIMEOUT=0.5)
    server.client.set("lock:a", "theirs", px=1500)
    distributed_lock("a").acquire().release()


def test_scripts_are_called_by_sha_and_survive_a_script_flush(server):
    with distributed_lock("a"):
        server.client.script_flush()
    assert is_free()
    assert server.client.script_exists(scripts.UNLOCK.sha) == [True]
    server.client.config_resetstat()
    assert is_free()
    stats = server.client.info("commandstats")
    assert (stats["cmdstat_evalsha"]["calls"], "cmdstat_eval" in stats) == (2, False)


def test_nesting_makes_no_call(server):
    with distributed_lock("a"):
        server.client.config_resetstat()
        with distributed_lock("a"):
            pass
        assert "cmdstat_evalsha" not in server.client.info("commandstats")


def test_records_of_the_dead_are_swept_away(server):
    for n in range(300):
        with distributed_lock(f"short-lived:{n}", min_hold=0.05):
            pass
    wait_until(lambda: is_free() and leftovers(server.client) == [])


def test_a_registry_of_a_later_format_is_refused(server):
    server.client.hset("lock:", "format", "2")
    with pytest.raises(Exception, match="has format 2"):
        is_free()


def test_format_1_is_understood(server):
    """A holder as format 1 stores it. Every later release must respect it."""
    now = server.client.time()[0] * 1000
    until, fence = now + 60_000, (now + 10**9) * 1000
    about = '["web-1",41,"shop.views.checkout",null,false]'
    server.client.set("lock:a", "f00d-1", pxat=until)
    registry = {
        "format": "1",
        "fence": fence,
        "sweep_at": now,
        "sweep_cursor": 0,
        "lock lock:a": f"f00d-1 - f00d-1 1 0 {until} {until}",
        "ticket f00d-1": f"holding exclusive {until} 60000 {now} {now} {fence} 1 - - {about}",
    }
    server.client.hset("lock:", mapping=registry)
    assert not is_free()
    holder = get_lock("a").holders[0]
    assert (holder.id, holder.host, holder.pid, holder.fence) == ("f00d-1", "web-1", 41, fence)
    with distributed_lock("b") as lease:
        assert lease.fence == fence + 1


@pytest.mark.parametrize("contended", [False, True])
def test_cancelling_at_any_point_leaves_nothing(server, lock, contended):
    chance = random.Random(1)

    async def job():
        async with lock():
            await asyncio.sleep(0)
        lease = await lock().aacquire()
        await lease.arelease()

    async def main():
        for _ in range(100):
            tasks = [asyncio.create_task(job()) for _ in range(1 + 2 * contended)]
            cancel_at = time.monotonic() + chance.random() * 0.003
            while time.monotonic() < cancel_at:
                await asyncio.sleep(0)
            for _ in range(chance.randint(1, 4)):
                for task in tasks:
                    task.cancel()
                await asyncio.sleep(0)
            await asyncio.wait(tasks)
            assert all(task.cancelled() or not task.exception() for task in tasks)
            await await_until(lambda: leftovers(server.client) == [], 5)

    asyncio.run(main())


def test_the_event_loop_runs_while_redis_hangs(server):
    async def main():
        server.freeze()
        taking = asyncio.create_task(distributed_lock("a").aacquire())
        for _ in range(20):
            await asyncio.sleep(0.005)
        assert not taking.done()
        server.thaw()
        await (await taking).arelease()

    asyncio.run(main())


@pytest.mark.parametrize("script", [scripts.ACQUIRE, scripts.UNLOCK], ids=["acquire", "unlock"])
def test_an_interrupt_just_after_the_write_leaves_nothing(server, monkeypatch, script):
    assert is_free()
    send = socket.socket.sendall

    def send_then_interrupt(connection, data):
        send(connection, data)
        if script.sha in data:
            monkeypatch.undo()
            select.select([connection], [], [], 5)
            raise KeyboardInterrupt

    monkeypatch.setattr(socket.socket, "sendall", send_then_interrupt)
    with pytest.raises(KeyboardInterrupt), distributed_lock("a"):
        pass
    wait_until(lambda: leftovers(server.client) == [], 5)
    assert is_free()


def test_a_lost_name_does_not_gain_the_fence_of_a_later_one(server):
    with pytest.raises(LockLost), distributed_lock("a") as overtaken:
        fence = overtaken.fence
        server.client.set("lock:a", "theirs")
        with distributed_lock(["a", "b"]):
            pytest.fail("the body ran")
    assert overtaken.fence == fence


def test_the_lock_of_a_task_on_a_closed_loop_is_freed(server):
    async def abandoned():
        async with distributed_lock("a"):
            loop.stop()
            await asyncio.Event().wait()

    loop = asyncio.new_event_loop()
    task = loop.create_task(abandoned())
    loop.run_forever()
    loop.close()
    del task
    wait_until(lambda: gc.collect() >= 0 and is_free())


def test_a_release_frees_the_lock_that_the_keeper_has_found_dropped(server, caplog):
    """The collector may report a lease as dropped before it runs the finalizer that releases."""
    lease = distributed_lock("a").acquire()
    [hold] = state_of(lease).holds
    hold.keeper.drop(hold.ticket, free=False)
    wait_until(lambda: "dropped unreleased" in caplog.text)
    lease.release()
    assert is_free()
