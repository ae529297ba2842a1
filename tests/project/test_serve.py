"""`make serve`."""

import os
import re
import subprocess
import sys
import urllib.request

import pytest

from django_redislock import list_events, list_locks
from django_redislock.history.events import KINDS

from ..support.children import ROOT
from ..support.operations import redislock, redislock_json
from ..support.waiting import wait_until


@pytest.mark.slow
@pytest.mark.xdist_group("serve")  # two at once could both find port 8000 free
def test_it_serves_the_admin_with_live_and_stuck_locks(server, use_redis, cleanup):
    use_redis(server.url, {"KEY_PREFIX": "example-shop:lock:"})
    serve = subprocess.Popen(
        [sys.executable, ROOT / "example_project" / "serve.py"],
        env={**os.environ, "REDIS_URL": server.url, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(serve)
    cleanup.callback(serve.kill)
    url = next(found[1] for line in serve.stdout if (found := re.match(r"Open (\S+)", line)))
    assert any("Quit the server" in line for line in serve.stdout)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        assert b"Log in" in page.read()

    stuck = ["exchange-rates", "import:supplier-7", "legacy", "warehouse:north", "warehouse:south"]
    wait_until(lambda: [lock.name for lock in list_locks() if lock.stuck] == stuck)
    wait_until(lambda: sum(lock.waiters for lock in list_locks()) == 5)
    locks = list_locks()
    assert "deadlock" in locks[3].stuck
    assert "in fetch_rates_from_the_bank" in redislock("show", "exchange-rates", "--stack")
    assert {event.kind for event in list_events()} == set(KINDS)
    assert all(one.key for one in list_events() if one.kind in ("lost", "timeout", "skipped"))
    assert redislock_json("contention")[0]["key"] == "product:{product_id}"
    assert {lock.mode for lock in locks} == {"exclusive", "shared", "semaphore", "foreign"}
    serve.terminate()
    assert serve.wait(30) == 0
    assert not server.client.exists("example-shop:lock:legacy", "example-shop:lock:restock")
