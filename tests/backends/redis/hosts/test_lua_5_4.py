"""Dragonfly runs Lua 5.4, where Redis runs 5.1. fakeredis can run either."""

import lupa.lua54
import pytest
from fakeredis.commands_mixins import scripting_mixin

from django_redislock import distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.redis_client.script import by_sha
from django_redislock.testing import fake_locks

from ....support.locks import is_free
from ....support.waiting import wait_until
from .support import use_beat, use_locks


@pytest.fixture
def fake(monkeypatch):
    # FAKEREDIS_LUA_VERSION sets the same, but only once for a process.
    monkeypatch.setattr(scripting_mixin, "LUA_MODULE", lupa.lua54)
    with fake_locks():
        [server] = get_backend().topology.by_server()
        # `//` is a syntax error before 5.3, and `<const>` before 5.4.
        assert server.command("EVAL", "local n <const> = 9 // 2; return n", 0) == 4
        yield server


def test_every_script_runs(fake, threads, simulation):
    def flush():
        fake.command("FLUSHDB")

    use_locks(threads)
    with distributed_lock("a", ttl=3.0005, max_hold=60.0005) as lease:
        flush()
        assert not is_free()
        wait_until(lambda: (holder := get_lock("a").holders[0]).renewed_ago < holder.held_for - 0.5)
        lease.check()
        assert distributed_lock("a").locked()
    fake.command("HSET", "lock:foreign", "a", 1)
    assert get_lock("foreign")
    use_beat(simulation, flush)
    # The history's scripts are run in the background.
    wait_until(lambda: fake.command("SCRIPT", "EXISTS", *by_sha) == [1] * len(by_sha))
