"""A process that is frozen, whose machine sleeps, or that is restored from a snapshot."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from django_redislock import LockBusy, distributed_lock
from django_redislock.backends import get_backend

from ..support.children import program_environment
from ..support.locks import SHORT_TTL, counted_processes, is_free
from ..support.waiting import wait_until
from .test_roll_call import lasts_less_than_the_grace

# Linux's monotonic clock stops while the machine sleeps, and only the boot clock runs on.
SLEEPER = f"""
import os, signal, time
real, asleep_at, slept = time.clock_gettime, None, 0
def clock_gettime(clock):
    stops = clock == time.CLOCK_MONOTONIC
    return (asleep_at or real(clock)) - slept if stops else real(clock)
time.clock_gettime = clock_gettime
time.monotonic = lambda: clock_gettime(time.CLOCK_MONOTONIC)

import django
django.setup()
from django_redislock import distributed_lock

lease = distributed_lock("a", ttl={SHORT_TTL}).acquire()
print("holding", flush=True)
asleep_at = real(time.CLOCK_MONOTONIC)
os.kill(os.getpid(), signal.SIGSTOP)
print("lost" if lease.lost else "sure", flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(time, "CLOCK_BOOTTIME"), reason="It imitates Linux's clocks.")
def test_a_holder_whose_machine_slept_past_its_lease_knows_it(proxy, server, use_redis, cleanup):
    command = [sys.executable, "-c", SLEEPER]
    sleeper = subprocess.Popen(command, env=program_environment(), stdout=subprocess.PIPE)
    cleanup.enter_context(sleeper)
    cleanup.callback(sleeper.kill)
    assert sleeper.stdout.readline() == b"holding\n"
    use_redis(server.url)
    with distributed_lock("a", wait=60):
        proxy.stall()  # so that only its clock can tell it
        sleeper.send_signal(signal.SIGCONT)
        assert sleeper.stdout.readline() == b"lost\n"


def be_a_copy(parent):
    """Each copy has drawn the same until its snapshot, and gets its own randomness after it."""
    with mock.patch("os.urandom", bytes), mock.patch.object(random, "_urandom", bytes):
        assert is_free("before")
    parent.send(get_backend().observer.process)
    leases = []
    while name := parent.recv():
        leases.append(lease := distributed_lock(name).try_acquire())
        parent.send(lease and lease.id)


def test_copies_of_one_snapshot_exclude_each_other_and_draw_ids_of_their_own(server, spawn):
    copies, ids = [], set()
    for _ in range(2):
        copies.append(spawn(be_a_copy))
        ids.add(copies[-1].recv())
    [shared_id] = ids
    assert [bool(copy.ask("a")) for copy in copies] == [True, False]

    server.client.client_kill_filter(_type="pubsub")  # no connection outlives a snapshot
    subscriptions = server.client.info("commandstats")["cmdstat_unsubscribe"]["calls"]
    wait_until(lambda: server.client.pubsub_numsub("lock:0:idle")[0][1] == 1)
    assert server.client.info("commandstats")["cmdstat_unsubscribe"]["calls"] > subscriptions
    assert copies[1].ask("b").partition("-")[0] != shared_id


def lock_and_freeze(parent, names):
    for name in names:
        with contextlib.suppress(LockBusy), distributed_lock(name, wait=0):
            pass
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("names", [["a"], ["a", "b", "c"], ["busy"]], ids=" ".join)
def test_a_process_that_is_frozen_just_after_its_last_lock_holds_nobody_up(server, spawn, names):
    assert is_free()
    server.client.set("lock:busy", "another program's")
    frozen = spawn(lock_and_freeze, names)
    wait_until(lambda: state_of(frozen.pid).startswith("T"))
    wait_until(lambda: counted_processes(server.client) == 0, seconds=5)
    assert lasts_less_than_the_grace(server)


def state_of(pid):
    return subprocess.check_output(["ps", "-o", "stat=", "-p", str(pid)], text=True).strip()
