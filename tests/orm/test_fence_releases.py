"""Our table is shared with the previous release, whose processes run beside ours in a deploy."""

import subprocess
import sys

import pytest

from django_redislock import distributed_lock
from django_redislock.models import Fence

from ..app.models import Account
from ..support.children import program_environment
from ..support.releases import release
from .fences import balances, refused

NAME = "a: 世界 100%"

# It has a fake Redis of its own, so only the database stands between the two processes.
OLD_PROGRAM = f"""
import os, sys, django
django.setup()
import django_redislock
from django_redislock import *
from tests.app.models import Account

assert django_redislock.__file__.startswith(os.getcwd())
NAME = {NAME!r}
for line in sys.stdin:
    try:
        exec(line)
        print("done", flush=True)
    except LockError as error:
        print(type(error).__name__, flush=True)
"""
TAKE = "lease = distributed_lock(NAME, fenced=True, wait=0).acquire()"
WRITE = "Account.objects.create(balance=2)"


@pytest.fixture
def old(database, redislock):
    """Runs a line in a process of 0.2."""
    with subprocess.Popen(
        [sys.executable, "-c", OLD_PROGRAM],
        cwd=release("0.2"),
        env=program_environment(DATABASES={"default": database}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield run
        process.kill()


@pytest.mark.slow
def test_each_shuts_the_other_out(old):
    lock = distributed_lock(NAME, fenced=True)
    with refused(), lock:
        assert (old(TAKE), old(WRITE)) == ("done", "done")
        Account.objects.create(balance=1)
    with lock:
        assert old(WRITE) == "LockLost"
        Account.objects.create(balance=3)
    assert (balances(), Fence.objects.count()) == ([2, 3], 0)


@pytest.mark.slow
def test_each_reads_the_others_min_hold(old, server, start_redis, use_redis):
    assert old("with distributed_lock(NAME, fenced=True, min_hold=300): pass") == "done"
    for fenced in (False, True):
        use_redis(start_redis().url)
        assert distributed_lock(NAME, fenced=fenced, min_hold=300).try_acquire() is None
    with distributed_lock("b", min_hold=300):
        pass
    assert old("distributed_lock('b', fenced=True, wait=0).acquire()") == "LockBusy"
