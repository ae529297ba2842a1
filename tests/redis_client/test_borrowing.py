"""Our own pool of connections to a server."""

import contextlib

import pytest

from django_redislock.backends import get_backend
from django_redislock.contract.messages import Down, Slow, TimedOut
from django_redislock.redis_client import pool

from ..support.waiting import wait_until


@pytest.fixture
def primary(server):
    [primary] = get_backend().topology.by_server()
    return primary


def ping(primary, timeout=2):
    with primary.borrow() as connection:
        return connection.run((b"PING",), timeout)


def test_a_ninth_caller_waits_for_a_connection_and_an_urgent_request_does_not(primary, threads):
    with contextlib.ExitStack() as stack:
        eight = [stack.enter_context(primary.borrow()) for _ in range(8)]
        ninth = threads.submit(primary.borrow)
        wait_until(lambda: primary.pool.someone_waits)
        urgent = primary.borrow(urgent=True)
        assert not ninth.done()
    assert ninth.result(20) in eight
    assert urgent not in eight


def test_a_connection_that_is_dropped_gives_up_its_place(primary):
    """As when a signal's exception comes between borrowing it and giving it back."""
    for _ in range(8):
        primary.borrow()
    assert not primary.pool.members


def test_busy_threads_starve_nobody(primary, threads):
    served = [0] * 24

    def keep_asking(n):
        while min(served) < 20 and served[n] < 20_000:
            ping(primary)
            served[n] += 1

    list(threads.map(keep_asking, range(24)))
    assert min(served) >= 20
    assert len(primary.pool.members) <= 8


def test_those_in_line_share_a_timeout_and_the_next_caller_tries_afresh(primary, server, threads):
    eight = [primary.borrow() for _ in range(8)]
    server.freeze()
    in_line = threads.submit(ping, primary)
    wait_until(lambda: primary.pool.someone_waits)
    with pytest.raises(TimedOut), eight[0]:
        eight[0].run((b"PING",), 0.05)
    assert type(in_line.exception(20)) is Slow
    server.thaw()
    assert ping(primary) == b"PONG"


def test_a_refused_connection_is_not_slowness(primary, server, threads):
    server.kill()
    pings = [threads.submit(ping, primary) for _ in range(30)]
    assert {type(one.exception(20)) for one in pings} == {Down}


def test_connections_that_never_come_back_are_written_off(primary, monkeypatch):
    monkeypatch.setattr(pool, "_WRITE_OFF_AFTER", 0.05)
    lost = [primary.borrow() for _ in range(8)]
    assert ping(primary) == b"PONG"
    lost[0].give_back()
    assert not lost[0].is_open
