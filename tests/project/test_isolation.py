"""One failure in our own suite is one failure."""

import subprocess
import sys

import pytest

from ..support.children import program_environment
from ..support.servers import RedisServer

TESTS = """
import gc, pytest, redis
from django_redislock import current_lease, distributed_lock, list_locks

kept = []

def inside():
    with distributed_lock("a"):
        yield

@pytest.fixture(autouse=True)
def shared_server(use_redis):
    use_redis(URL)
    redis.from_url(URL).flushall()

def test_fails_with_a_scope_open_and_a_lease_held():
    kept.extend([inside(), distributed_lock("b").acquire()])
    next(kept[0])
    pytest.fail("on purpose")

def test_has_the_names_and_the_log_to_itself(caplog):
    assert current_lease() is None
    distributed_lock(["a", "b"], wait=0).acquire().release()
    kept.clear()
    gc.collect()
    assert list_locks() == []
    assert [one for one in caplog.messages if "'a'" in one or "'b'" in one] == []
"""


@pytest.mark.slow
def test_a_test_that_fails_leaves_nothing_to_the_next(tmp_path):
    with RedisServer() as server:
        (tmp_path / "test_two.py").write_text(f"URL = {server.url!r}\n{TESTS}")
        (tmp_path / "conftest.py").write_text("from tests.conftest import *")
        command = [sys.executable, "-m", "pytest", "test_two.py"]
        done = subprocess.run(
            command, cwd=tmp_path, env=program_environment(), capture_output=True, text=True
        )
    assert "1 failed, 1 passed" in done.stdout, done.stdout
