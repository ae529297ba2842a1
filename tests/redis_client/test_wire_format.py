"""Our own reading and writing of Redis's wire format, and the socket that it needs."""

import asyncio
import contextlib
import socket

import pytest
import redis

from django_redislock import distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.redis_client import resp
from django_redislock.redis_client.stream import Stream
from django_redislock.redis_client.subscriber import Subscriber

REPLIES = b":7\r\n$4\r\na\r\nb\r\n$-1\r\n*-1\r\n+OK\r\n$2\r\nhi\r\n*2\r\n:-1\r\n*0\r\n"


def test_replies_are_whole_or_incomplete_wherever_they_are_cut():
    expected = [7, b"a\r\nb", None, None, b"OK", b"hi", [-1, []]]
    assert resp.parse(REPLIES, 7) == (expected, len(REPLIES))
    for end in range(len(REPLIES)):
        with pytest.raises(resp.Incomplete):
            resp.parse(REPLIES[:end], 7)


def test_errors_are_those_of_redis_py():
    [error], _ = resp.parse(b"-NOSCRIPT No matching script.\r\n", 1)
    assert isinstance(error, redis.exceptions.NoScriptError)
    with pytest.raises(redis.InvalidResponse):
        resp.parse(b"HTTP/1.1 400 Bad Request\r\n", 1)


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_real_connection_gives_us_its_socket(server, use_redis, protocol):
    use_redis(server.url, CONNECTION_POOL_KWARGS={"protocol": protocol})
    [primary] = get_backend().topology.by_server()
    with primary.borrow() as connection:
        assert connection.suits_a_loop
    large = bytes(range(256)) * 2000
    assert primary.command("ECHO", large) == large
    assert primary.command("INFO", "server").startswith(b"# Server")


def test_any_bytes_are_packed_as_they_are():
    packed = resp.pack([(b"ECHO", b"%b %d\r\n"), (b"ECHO", b"")])
    assert packed == b"*2\r\n$4\r\nECHO\r\n$7\r\n%b %d\r\n\r\n*2\r\n$4\r\nECHO\r\n$0\r\n\r\n"


def test_a_label_with_percent_signs_stays_text(server):
    def work():
        return get_lock("a").holders[0].label

    work.__qualname__ = "100%d %b %%"
    assert distributed_lock("a")(work)() == f"{__name__}.100%d %b %%"


def test_a_full_server_is_out_of_reach_and_has_refused_nothing():
    with pytest.raises(redis.ConnectionError):
        resp.parse_pushed(b"-ERR max number of clients reached\r\n")


def test_a_subscription_reads_long_messages_and_bursts_in_order(server):
    [primary] = get_backend().topology.by_server()
    texts = [b"first", bytes(range(256)) * 2000, *(b"%d" % n for n in range(500))]
    with contextlib.closing(Subscriber(primary.connect(), b"one", b"two")) as subscription:
        assert subscription.read(0) is None
        for text in texts:
            server.client.publish("two", text)
        assert [subscription.read(20) for _ in texts] == texts
        assert subscription.read(0.01) is None


@pytest.mark.parametrize("answers_at_once", [True, False])
def test_a_loop_gets_a_reply_that_comes_in_pieces(answers_at_once):
    async def main(ours, theirs):
        stream = Stream(ours)
        for _ in range(25):  # through looking, watching, and looking again
            call = asyncio.create_task(stream.call(b"?", 2, 20, on_loop=True))
            for piece in (b"$2\r", b"\nhi\r\n:", b"7\r\n"):
                for _ in range(0 if answers_at_once else 10):
                    await asyncio.sleep(0)
                theirs.sendall(piece)
            assert await call == [b"hi", 7]
        with pytest.raises(TimeoutError):
            await stream.call(b"?", 1, 0.01, on_loop=True)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(main(ours, theirs))
