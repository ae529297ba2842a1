"""A thread is outside its starter's scopes, also where Python gives it a copy of that context."""

import subprocess
import sys

import pytest

from ..support.children import program_environment

PROGRAM = """
import asyncio, contextlib, django
from concurrent.futures import ThreadPoolExecutor
django.setup()
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection
from django_redislock import LockLost, current_lease, distributed_lock
from django_redislock.testing import lose_lease

def write():
    try:
        connection.cursor().execute("CREATE TABLE IF NOT EXISTS t (n int)")
    except LockLost:
        return "refused"
    return "written"

async def passed_on():
    return await asyncio.to_thread(write), await sync_to_async(write, thread_sensitive=False)()

pool = ThreadPoolExecutor(1)
with contextlib.suppress(LockLost), distributed_lock("a"):
    lose_lease()
    print(pool.submit(write).result(), pool.submit(current_lease).result())
    print(pool.submit(distributed_lock("b")(write)).result())
    print(write(), *async_to_sync(passed_on)())
"""


@pytest.mark.parametrize("inherits", [0, 1])  # 1 is the default of free-threaded builds
def test_only_a_context_that_is_passed_on_purpose_is_guarded(inherits):
    program = [sys.executable, "-X", f"thread_inherit_context={inherits}", "-c", PROGRAM]
    output = subprocess.check_output(program, env=program_environment(), text=True)
    assert output.splitlines() == ["written None", "written", "refused refused refused"]
