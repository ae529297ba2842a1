"""The runbook's commands find each cause in `make serve`."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from django_redislock import get_lock, list_locks

from ..support.children import ROOT
from ..support.manual import DOCS, README, examples
from ..support.operations import redislock
from ..support.waiting import wait_until

PAGE = DOCS / "runbook.md"


@pytest.mark.xdist_group("serve")  # two at once could both find port 8000 free
def test_it_finds_each_cause(server, use_redis, cleanup, monkeypatch):
    use_redis(server.url, {"KEY_PREFIX": "example-shop:lock:"})
    serve = subprocess.Popen(
        [sys.executable, ROOT / "example_project" / "serve.py"],
        env={**os.environ, "REDIS_URL": server.url, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(serve)
    cleanup.callback(serve.terminate)
    assert any("Quit the server" in line for line in serve.stdout)
    wait_until(lambda: sum(bool(lock.stuck) for lock in list_locks()) == 5)

    monkeypatch.setattr("builtins.input", lambda question: "y")
    typed = "".join(examples(PAGE, language="console")).splitlines()
    stuck, stack, imports, contention, products, _ = (
        redislock(*shlex.split(line)[3:]) for line in typed
    )

    causes = re.findall(r"^\| (it.*?)(?: …)? \| `(.*?)` \|", PAGE.read_text(), re.MULTILINE)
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
