"""`make serve`, and the runbook's commands on what it shows."""

import os
import re
import shlex
import subprocess
import sys
import urllib.request

import pytest

from django_redislock import get_lock, list_events, list_locks
from django_redislock.history.events import KINDS

from ..support.children import ROOT
from ..support.manual import DOCS, README, examples
from ..support.operations import redislock, redislock_json
from ..support.waiting import wait_until

RUNBOOK = DOCS / "runbook.md"
STUCK = ["exchange-rates", "import:supplier-7", "legacy", "warehouse:north", "warehouse:south"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("serve"),  # two at once could both find port 8000 free
]


@pytest.fixture
def serve(server, use_redis, cleanup):
    use_redis(server.url, {"KEY_PREFIX": "example-shop:lock:"})
    serve = subprocess.Popen(
        [sys.executable, ROOT / "example_project" / "serve.py"],
        env={**os.environ, "REDIS_URL": server.url, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(serve)
    cleanup.callback(serve.terminate)
    serve.url = next(found[1] for line in serve.stdout if (found := re.match(r"Open (\S+)", line)))
    assert any("Quit the server" in line for line in serve.stdout)
    wait_until(lambda: [lock.name for lock in list_locks() if lock.stuck] == STUCK)
    return serve


def test_it_serves_the_admin_with_live_and_stuck_locks(serve, server):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(serve.url) as page:
        assert b"Log in" in page.read()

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


def test_the_runbook_finds_each_cause(serve, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "y")
    typed = "".join(examples(RUNBOOK, language="console")).splitlines()
    stuck, stack, imports, contention, products, _ = (
        redislock(*shlex.split(line)[3:]) for line in typed
    )

    causes = re.findall(r"^\| (it.*?)(?: …)? \| `(.*?)` \|", RUNBOOK.read_text(), re.MULTILINE)
    assert len(causes) == 4
    for reason, name in causes:
        assert re.search(f"^{name} .*{reason}", stuck, re.MULTILINE), stuck
    assert re.findall(r"^  > .* in (\w+)", stack, re.MULTILINE)[-1] == "fetch_rates_from_the_bank"
    assert kinds(imports) == ["expired", "skipped", "skipped", "skipped"]
    assert contention.splitlines()[1].startswith("product:")
    assert kinds(products) == ["lost", "forced", "timeout", "timeout", "timeout"]
    assert "stocktake" in products
    wait_until(lambda: not get_lock("warehouse:south"))  # one release has ended the deadlock

    [_, shown] = examples(README, "A command, and the admin", "console")
    command, *lines = shown.splitlines()
    assert command == f"$ {typed[1]}"
    for line in lines:
        assert re.search(".*".join(map(re.escape, line.split("..."))), stack), line


def kinds(history):
    return re.findall(r"  (lost|expired|forced|timeout|skipped)  ", history)
