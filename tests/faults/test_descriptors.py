"""Other code closes a descriptor of ours, and its number goes to another connection."""

import asyncio
import gc
import os
import socket

import pytest
import redis

from django_redislock import distributed_lock
from django_redislock.backends import get_backend
from django_redislock.redis_client.stream import Stream

from ..beat.programs import Site
from ..support.jobs import start_holder
from ..support.locks import is_free
from ..support.waiting import wait_until


def descriptors_to(server):
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        try:
            with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
                if copy.getpeername() == ("127.0.0.1", server.port):
                    found.add(number)
        except OSError:
            pass
    return found


def give_to_another_database(server, numbers, cleanup):
    """As if each was closed, and then opened by a broker that uses database 1."""
    for number in numbers:
        with socket.create_connection(("127.0.0.1", server.port)) as theirs:
            theirs.sendall(b"SELECT 1\r\n")
            assert theirs.recv(100) == b"+OK\r\n"
            os.dup2(theirs.fileno(), number)
        yield cleanup.enter_context(socket.socket(fileno=number))


def still_works(connection):
    connection.settimeout(20)
    connection.sendall(b"PING\r\n")
    return connection.recv(100) == b"+PONG\r\n"


async def is_free_for_a_task():
    lease = await distributed_lock("b", wait=0).aacquire()
    await lease.arelease()


@pytest.mark.parametrize("first", ["thread", "loop"])
def test_no_lock_is_taken_through_the_connection_that_got_our_number(server, spawn, cleanup, first):
    start_holder(spawn)
    before = descriptors_to(server)
    assert not is_free()
    wait_until(get_backend().history.flush)  # or its request could read the next owner's reply
    theirs = list(give_to_another_database(server, descriptors_to(server) - before, cleanup))
    assert len(theirs) >= 2  # one for requests, and the subscription
    if first == "loop":
        asyncio.run(is_free_for_a_task())
    assert not is_free()
    assert "db1" not in server.client.info("keyspace")
    get_backend().close()
    assert all(map(still_works, theirs))


@pytest.mark.slow
def test_a_connection_that_is_collected_closes_no_number_that_has_moved_on(server, cleanup):
    [primary] = get_backend().topology.by_server()
    before = descriptors_to(server)
    connection = primary.connect()
    [theirs] = give_to_another_database(server, descriptors_to(server) - before, cleanup)
    del connection
    gc.collect()
    assert still_works(theirs)


@pytest.mark.parametrize("next_owner", ["a file", "another stream"])
def test_a_stream_neither_writes_to_nor_closes_what_got_its_number(next_owner, tmp_path):
    (ours, peer), (other, other_peer) = socket.socketpair(), socket.socketpair()
    with peer, other, other_peer, (tmp_path / "file").open("w") as file:
        stream, number, _ = Stream(ours), ours.fileno(), Stream(other)
        os.dup2((file if next_owner == "a file" else other).fileno(), number)
        with pytest.raises((redis.ConnectionError, OSError)):
            stream.send(b"?")
        stream.detach_if_closed()
        ours.close()
        os.close(number)  # which fails if it is closed already


def test_a_reply_that_comes_after_the_number_has_moved_on_is_not_believed():
    async def main():
        call = asyncio.create_task(Stream(ours).call(b"?", 1, 20, on_loop=True))
        await asyncio.sleep(0)
        assert peer.recv(1) == b"?"
        other_peer.sendall(b":1\r\n")
        os.dup2(other.fileno(), ours.fileno())
        await call

    (ours, peer), (other, other_peer) = socket.socketpair(), socket.socketpair()
    with ours, peer, other, other_peer, pytest.raises(redis.ConnectionError, match="Other code"):
        asyncio.run(main())


def test_a_subscription_that_is_waiting_takes_no_reply_from_the_next_owner():
    class PassedOnWhileItWaits(socket.socket):
        def recv(self, *args):
            other_peer.sendall(b"+PONG\r\n")
            os.dup2(other.fileno(), self.fileno())
            return super().recv(*args)

    (ours, peer), (other, other_peer) = socket.socketpair(), socket.socketpair()
    with PassedOnWhileItWaits(fileno=ours.detach()) as ours, peer, other, other_peer:
        with pytest.raises(redis.ConnectionError, match="Other code"):
            Stream(ours).listen(20)
        assert other.recv(100, socket.MSG_DONTWAIT) == b"+PONG\r\n"


@pytest.mark.slow
def test_two_workers_with_a_beat_each_send_each_tick_once(server, tmp_path, cleanup):
    url = server.url.removesuffix("0") + "1"
    broker = cleanup.enter_context(redis.Redis.from_url(url))
    site = Site(server, tmp_path, cleanup)
    for name in "ab":
        arguments = ("worker", "-B", "-P", "threads", "-s", name, "-n", name)
        site.start(*arguments, project="tests.faults.embedded_beat", CELERY_BROKER_URL=url)
    everyone = "lock:0:beat shop"
    wait_until(
        lambda: server.client.pubsub_numsub(everyone)[0][1] == 2 or broker.keys("redislock*"), 90
    )
    goal = broker.llen("sent 3") + 10
    wait_until(lambda: broker.llen("sent 3") >= goal, 90, pause=0.1)
    for n in range(4):
        times = sorted(map(float, broker.lrange(f"sent {n}", 0, -1)))
        assert len(times) <= times[-1] - times[0] + 2
    assert broker.keys("redislock*") == []
