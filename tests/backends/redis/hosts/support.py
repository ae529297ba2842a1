"""What the tests of restricted servers share."""

import asyncio
import io
import re

from django.core.cache import cache
from django.core.management import CommandError, call_command

from django_redislock import distributed_lock, force_release, get_lock, list_locks
from django_redislock.beat.ticks import list_ticks

from ....support.children import ROOT
from ....support.locks import MODES, is_free, waiters
from ....support.waiting import wait_until

BACKENDS_PAGE = (ROOT / "docs" / "backends.md").read_text()


def add_user(server, line):
    """From a line of redis.conf. It is written there too, so that it outlives a restart."""
    server.client.execute_command("ACL", "SETUSER", *line.split()[1:])
    server.config = (*server.config, line)


def as_user(url, password="secret"):
    return url.replace("//", f"//app:{password}@")


def doctor():
    """The exit status, and each finding that is not ok, as {subject: "<level> <text>"}."""
    out, status = io.StringIO(), 0
    try:
        call_command("redislock", "doctor", stdout=out)
    except CommandError as error:
        status = error.returncode
    assert " lock " in out.getvalue()
    found = re.findall(r"^  (warning|FAILED) +(\S+) +(.*)", out.getvalue(), re.MULTILINE)
    return status, {subject: f"{level} {text}" for level, subject, text in found}


def use_locks(threads):
    """Every mode, a waiter, an event loop, a rest and an operator."""
    for options in MODES.values():
        with distributed_lock(**options) as lease:
            assert not is_free()
            assert get_lock("a").holders[0].id == lease.id
            waiting = threads.submit(asyncio.run, _take_and_free())
            wait_until(waiters)
        assert waiting.result() > lease.fence
    with distributed_lock("a", min_hold=60):
        pass
    assert [(lock.name, lock.resting) for lock in list_locks()] == [("a", True)]
    assert force_release("a")
    assert list_locks() == []


async def _take_and_free():
    async with distributed_lock("a", wait=30) as lease:
        return lease.fence


def use_beat(world, flush=None):
    """Two beats send each tick once, through a flush."""
    world.start_beats(2, {"job": 10})
    world.run(20, step=5)
    (flush or cache.clear)()
    world.settle()
    world.run(20, step=5)
    assert world.sent() == [10, 20, 30, 40]
    assert [tick.last_tick for tick in list_ticks()] == [world.at(40)]
