"""Forks, gevent, and the start and end of a process."""

import os
import re
import signal
import subprocess
import sys
import time
import urllib.request

import pytest

from django_redislock import LockBusy, distributed_lock, get_lock

from ..support.children import program_environment
from ..support.locks import SHORT_TTL, is_free, leftovers, wait_until_held_for
from ..support.servers import free_port
from ..support.waiting import wait_until

SET_UP = """
import django
django.setup()
from django_redislock import *
"""


def output_of(program, logged=""):
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=program_environment(), capture_output=True, timeout=60)
    assert re.fullmatch(logged, result.stderr.decode()), result.stderr
    return result.stdout.decode().split()


def fork_while_holding(parent):
    with distributed_lock("a", ttl=SHORT_TTL) as lease:
        if (pid := os.fork()) == 0:
            lease.release()
            with pytest.raises(LockBusy), distributed_lock("a", wait=0):
                pass
            with distributed_lock("b", ttl=SHORT_TTL):
                parent.send(os.getpid())
                time.sleep(60)  # until it is killed
            os._exit(0)
        os.waitpid(pid, 0)


def test_a_forked_child_neither_frees_nor_renews_its_parents_lock(server, spawn, cleanup):
    parent = spawn(fork_while_holding)
    cleanup.callback(os.kill, parent.recv(), signal.SIGKILL)
    wait_until_held_for(1.5 * SHORT_TTL, "b")
    assert not is_free("a")
    parent.process.kill()
    wait_until(lambda: is_free("a"))
    assert not is_free("b")


GEVENT_PROGRAM = """
from gevent import monkey; monkey.patch_all()
import os, django, gevent
django.setup()
from django_redislock import distributed_lock

total = 0
def add():
    global total
    with distributed_lock("a", wait=60):
        before = total
        gevent.sleep(0.001)
        total = before + 1

gevent.joinall([gevent.spawn(add) for _ in range(100)], raise_error=True)
lease = distributed_lock("parent", ttl=0.5).acquire()
if os.fork():
    os._exit(0)
with distributed_lock("parent", wait=10):  # the keeper's greenlet must not renew it here
    print(total)
"""


@pytest.mark.versions
@pytest.mark.slow
def test_greenlets_contend_and_a_fork_stops_the_keeper(server):
    logged = r"Lock 'parent' expired without a release by .*\n"
    assert output_of(GEVENT_PROGRAM, logged) == ["100"]


# Not C's fork(), whose child hangs in Python itself if any thread was waiting for the GIL.
NO_FORK_HOOKS = """
import os, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
os.register_at_fork = lambda **hooks: None
"""

FORK_AS_UWSGI_DOES = """
distributed_lock("start-up").acquire().release()
child = os.fork()
lease = distributed_lock("a", shared=True).acquire()
os.write(1, f"{lease.id} ".encode())
os.waitpid(child, 0) if child else os._exit(0)
"""


@pytest.mark.slow
def test_a_fork_without_hooks_gives_the_child_ids_of_its_own(server):
    assert len(set(output_of(NO_FORK_HOOKS + SET_UP + FORK_AS_UWSGI_DOES))) == 2


ASYNC_BEFORE_AND_AFTER_A_FORK = """
import asyncio, os, signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads

async def job():
    async with distributed_lock("a"):
        os.write(1, b"held ")

async def fill_the_pool():
    await asyncio.gather(*(job() for _ in range(8)))

asyncio.run(fill_the_pool())
if child := os.fork():
    os.waitpid(child, 0)
else:
    signal.alarm(20)  # ends it, if it waits for its parent's threads
    asyncio.run(job())
"""


@pytest.mark.slow
def test_a_forked_child_can_take_async_locks(server):
    assert output_of(SET_UP + ASYNC_BEFORE_AND_AFTER_A_FORK) == ["held"] * 9


AFTER_THE_MAIN_THREAD = """
import asyncio, threading

async def job():
    async with distributed_lock("a"):
        print("held")

def later():
    threading.main_thread().join()
    asyncio.run(job())

asyncio.run(job())
threading.Thread(target=later).start()
"""


@pytest.mark.slow
def test_async_locks_work_after_the_main_thread_has_ended(server):
    assert output_of(SET_UP + AFTER_THE_MAIN_THREAD) == ["held", "held"]
    assert leftovers(server.client) == []


CLEAR_THE_CACHE_AND_EXIT = """
import os
from django.core.cache import cache
with distributed_lock("a", min_hold=9):  # a longer one would need the database
    cache.clear()
os._exit(0)
"""


@pytest.mark.slow
def test_min_hold_is_stored_before_a_job_that_cleared_the_cache_exits(server):
    output_of(SET_UP + CLEAR_THE_CACHE_AND_EXIT)
    assert get_lock("a").resting


PRELOADED_APP = f"""
import os, threading
from django_redislock.signals import lock_lost

of_the_master = distributed_lock("master", ttl={SHORT_TTL}).acquire()

def application(environ, start_response):
    of_the_master.release()
    reported = threading.Event()
    lock_lost.connect(lambda **details: reported.set(), weak=False)
    lease = distributed_lock("worker").acquire()
    force_release("worker")
    start_response("200 OK", [])
    return [b"told" if reported.wait(20) and lease.lost else b"not told"]
"""


@pytest.mark.parametrize("worker", ["sync", "gevent"])
@pytest.mark.slow
def test_gunicorn_with_preload(server, tmp_path, cleanup, worker):
    (tmp_path / "preloaded.py").write_text(SET_UP + PRELOADED_APP)
    address = f"127.0.0.1:{free_port()}"
    options = f"--preload --no-control-socket -k {worker} -b {address} preloaded".split()
    gunicorn = subprocess.Popen(
        [sys.executable, "-m", "gunicorn", *options],
        cwd=tmp_path,
        env=program_environment(),
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    cleanup.enter_context(gunicorn)
    cleanup.callback(os.killpg, gunicorn.pid, signal.SIGKILL)
    assert any(b"Listening at" in line for line in gunicorn.stderr)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(2):
        assert direct.open(f"http://{address}/", timeout=30).read() == b"told"
    wait_until_held_for(1.5 * SHORT_TTL, "master")
