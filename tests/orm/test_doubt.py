"""A holder whose network is cut, as it writes, commits, ends, runs a program or streams."""

import asyncio
import contextlib
import subprocess
import sys
import threading

import pytest
from django.db import transaction
from django.http import StreamingHttpResponse

from django_redislock import LockLost, current_lease, distributed_lock
from django_redislock.core import callers
from django_redislock.leases.lease import state_of
from django_redislock.testing import lose_lease

from ..app.models import Account
from ..support.children import program_environment
from ..support.databases import only_on
from ..support.operations import COMMAND
from ..support.servers import cache_settings
from ..support.waiting import wait_until

pytestmark = only_on("sqlite")

LONG = 600  # a ttl that no test could sit out


class Network:
    def __init__(self, proxy, server):
        self.proxy, self.server = proxy, server
        self.waits = threading.Event()  # a caller waits for Redis's answer

    def cut(self, lease):
        self.proxy.cut()
        wait_until(lambda: not state_of(lease).sure)

    def cut_for_long(self, lease):
        """Until Redis could have forgotten the lock, and granted it again."""
        self.cut(lease)
        hold = state_of(lease).holds[0]
        wait_until(lambda: hold.keeper.clock() > hold.ticket.alone_until())

    def mend_once_awaited(self, *steps):
        def run():
            if self.waits.wait(20):
                for step in steps:
                    step()
            self.proxy.mend()

        self.waits.clear()
        threading.Thread(target=run, daemon=True).start()

    def overtake(self):
        self.server.client.set("lock:a", "another program")


@pytest.fixture
def network(database, proxy, server, monkeypatch):
    network, sleep = Network(proxy, server), callers._sleep

    def note_and_sleep(*args):
        network.waits.set()
        return sleep(*args)

    monkeypatch.setattr(callers, "_sleep", note_and_sleep)
    return network


def rows():
    return Account.objects.count()


def test_a_write_waits_for_the_network_and_a_read_does_not(network):
    with distributed_lock("a") as lease:
        network.cut(lease)
        network.mend_once_awaited()
        assert rows() == 0
        assert not network.waits.is_set()
        Account.objects.create()
        assert network.waits.is_set()
    assert rows() == 1


def test_a_write_is_refused_if_the_lock_was_taken_meanwhile(network):
    with pytest.raises(LockLost), distributed_lock("a") as lease:
        network.cut(lease)
        network.mend_once_awaited(network.overtake)
        Account.objects.create()
    assert rows() == 0


def test_a_write_is_refused_if_the_outage_outlasts_the_lease(network):
    with pytest.raises(LockLost), distributed_lock("a", ttl=1) as lease:
        network.cut(lease)
        Account.objects.create()
    assert rows() == 0


def test_an_async_write_is_refused_too(network):
    async def main():
        async with distributed_lock("a") as lease:
            await asyncio.to_thread(network.cut, lease)
            network.mend_once_awaited(network.overtake)
            await Account.objects.acreate()

    with pytest.raises(LockLost):
        asyncio.run(main())
    assert rows() == 0


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_commit_waits(network, overtaken):
    with pytest.raises(LockLost) if overtaken else contextlib.nullcontext(), transaction.atomic():
        with distributed_lock("a") as lease:
            Account.objects.create()
        network.cut(lease)
        network.mend_once_awaited(*[network.overtake] * overtaken)
    assert network.waits.is_set()
    assert rows() == (not overtaken)


@pytest.mark.parametrize("commits", [False, True])
def test_a_lock_that_is_lost_during_the_wait_for_another_counts(network, settings, commits):
    settings.CACHES = {**settings.CACHES, "near": cache_settings(network.server.url)["default"]}
    settings.REDISLOCK = {"default": {}, "near": {"CACHE": "near"}}
    with pytest.raises(LockLost), contextlib.ExitStack() as stack:
        far = stack.enter_context(distributed_lock("a"))
        near = stack.enter_context(distributed_lock("b", using="near"))
        if commits:
            stack.enter_context(transaction.atomic())
            Account.objects.create()
        network.cut(far)
        network.mend_once_awaited(lambda: lose_lease(near))
        if not commits:
            Account.objects.create()
    assert rows() == 0


@pytest.mark.slow
def test_work_that_ends_in_doubt_learns_of_its_loss(network):
    with pytest.raises(LockLost), distributed_lock("a") as lease:
        network.cut_for_long(lease)
        network.mend_once_awaited(network.overtake)


@pytest.mark.slow
def test_neither_a_failure_nor_a_rollback_waits_for_the_network(network):
    with pytest.raises(KeyError), distributed_lock("a", ttl=LONG) as outer, transaction.atomic():
        with distributed_lock("b", ttl=LONG) as kept:
            Account.objects.create()
        network.cut_for_long(kept)
        network.mend_once_awaited()
        raise KeyError
    assert not network.waits.is_set()
    assert (outer.lost, kept.lost, rows()) == (True, True, 0)
    network.waits.set()
    wait_until(lambda: not network.server.client.exists("lock:a", "lock:b"))


EXIT_IN_DOUBT = f"""
import django, time
django.setup()
from django_redislock import distributed_lock
lease = distributed_lock("a", ttl={LONG}).acquire()
print("ready", flush=True)
input()
time.sleep(2.6)
"""


@pytest.fixture
def start(network, cleanup):
    def start(*words):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(words, env=program_environment(), text=True, **pipes)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        return process

    return start


@pytest.mark.slow
def test_a_process_that_exits_does_not_wait_for_the_network(network, start):
    process = start(sys.executable, "-c", EXIT_IN_DOUBT)
    network.proxy.cut()
    process.communicate("\n", timeout=20)
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("overtaken", [False, True])
def test_a_program_that_ends_in_doubt_has_the_status_that_the_answer_gives(
    network, start, overtaken
):
    process = start(*COMMAND, "run", "a", "--", "sh", "-c", "echo ready; read line; echo done")
    attempts = len(network.proxy.connected_at)
    network.proxy.cut()
    wait_until(lambda: len(network.proxy.connected_at) > attempts)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"
    if overtaken:
        network.overtake()
    network.proxy.mend()
    errors = process.communicate(timeout=20)[1]
    assert (process.returncode != 0, "was lost" in errors) == (overtaken, overtaken), errors


def test_a_stream_pauses_in_doubt_and_stops_at_a_loss(network):
    leases = []

    @distributed_lock("a")
    def view():
        leases.append(current_lease())
        return StreamingHttpResponse([b"1", b"2", b"3"])

    chunks = iter(response := view())
    assert next(chunks) == b"1"
    network.cut(*leases)
    network.mend_once_awaited()
    assert next(chunks) == b"2"
    assert network.waits.is_set()
    network.cut(*leases)
    network.mend_once_awaited(network.overtake)
    with pytest.raises(LockLost):
        next(chunks)
    response.close()
