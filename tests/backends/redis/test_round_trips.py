"""What a process sends that takes a lock now and then, or once."""

import asyncio
import re
import socket
import threading

import pytest

from django_redislock import distributed_lock
from django_redislock.backends.redis import presence

from ...support.jobs import start_newcomer
from ...support.locks import calls, counted_processes, is_free
from ...support.waiting import wait_until

JOIN = LEAVE = ["SUBSCRIBE", "UNSUBSCRIBE"]


def commands_in(data):
    return [name.decode() for name in re.findall(rb"\*\d+\r\n\$\d+\r\n([A-Z]+)\r\n", data)]


def block():
    with distributed_lock("a"):
        pass


async def async_block():
    async with distributed_lock("a"):
        pass


@pytest.fixture
def writes(server, monkeypatch):
    """The commands in each write but those of the background, without the occasional INFO."""
    assert is_free()
    sent, send = [], socket.socket.sendall

    def note(connection, data):
        in_background = re.match("redislock-(renew|listener|hist)", threading.current_thread().name)
        if not in_background and (names := [one for one in commands_in(data) if one != "INFO"]):
            sent.append(names)
        send(connection, data)

    monkeypatch.setattr(socket.socket, "sendall", note)
    return sent


@pytest.mark.parametrize("take", [block, lambda: asyncio.run(async_block())], ids=["sync", "async"])
def test_a_lock_now_and_then_joins_with_its_ask_and_leaves_with_its_release(writes, take):
    tries = []
    for _ in range(4):  # an ask may overtake its join, and is then sent again
        writes.clear()
        take()
        tries.append(list(writes))
    assert [JOIN, ["EVALSHA"], ["EVALSHA"], LEAVE] in tries


def test_an_ask_does_not_wait_for_its_join_and_does_nothing_before_it(proxy, server, threads):
    assert is_free()
    wait_until(lambda: counted_processes(server.client) == 0)
    connections, scripts = len(proxy.connected_at), calls(server.client, "evalsha")
    join = proxy.delay_request(b"SUBSCRIBE")
    caller = threads.submit(distributed_lock("a", wait=60).acquire)
    wait_until(lambda: calls(server.client, "evalsha") > scripts)
    assert not server.client.exists("lock:a")
    join.deliver()
    lease = caller.result(20)
    assert counted_processes(server.client) == 1
    assert len(proxy.connected_at) == connections
    lease.release()


def test_locks_in_quick_succession_stay_joined(writes, monkeypatch):
    monkeypatch.setattr(presence, "LINGER_FOR", 60)
    for _ in range(presence.QUICK_RETURNS + 1):
        block()
    writes.clear()
    block()
    assert writes == [["EVALSHA"], ["EVALSHA"]]


def test_a_first_lock_opens_both_connections_at_once_and_greets_each_in_one_batch(
    proxy, server, spawn
):
    assert start_newcomer(spawn, CACHES=server.caches).ask("a")  # it loads the scripts
    newcomer, proxy.writes = start_newcomer(spawn), []
    greetings = [proxy.delay_request(b"replication") for _ in range(2)]
    newcomer.send("a")
    wait_until(lambda: greetings[0].is_caught() and greetings[1].is_caught())
    for greeting in greetings:
        greeting.deliver()
    newcomer.recv()
    sent = [names for names in map(commands_in, proxy.writes) if set(names) != {"CLIENT"}]
    assert sorted(sent[:2]) == [["INFO", "INFO"], ["INFO", "INFO", "TIME"]]
    # The first ask finds the epoch, and the second gets the lock.
    assert sent[2:6] == [["SUBSCRIBE"], ["INFO", "EVALSHA"], ["EVALSHA"], ["EVALSHA"]]
