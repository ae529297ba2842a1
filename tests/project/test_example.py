"""The example shop, and the checkout race of `make demo`."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from ..support.children import ROOT
from ..support.servers import free_port, require
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow

# Without the part on beat, which takes much longer.
CHECKOUT_DEMO = ["demo.py", "checkout"]


def environment():
    ours = ("REDIS_URL", "DJANGO_SETTINGS_MODULE")
    return {name: value for name, value in os.environ.items() if name not in ours}


def run(*args, **variables):
    return subprocess.run(
        [sys.executable, *args],
        cwd=ROOT / "example_project",
        env=environment() | variables,
        capture_output=True,
        text=True,
    )


def assert_only_the_unlocked_checkout_oversells(demo):
    assert (demo.returncode, demo.stderr) == (0, "")
    assert re.search(r"Without the lock: +\d+ sold, [1-9]\d* oversold", demo.stdout), demo.stdout
    assert re.search(r"With the lock: +5 sold, 0 oversold", demo.stdout), demo.stdout


def test_the_demo_starts_its_own_redis():
    require(shutil.which("redis-server"), "redis-server")
    demo = run(*CHECKOUT_DEMO)
    assert_only_the_unlocked_checkout_oversells(demo)
    assert "temporary redis-server" in demo.stdout


def test_a_frozen_buyer_oversells_with_cache_lock_only(server):
    demo = run("demo.py", "frozen", REDIS_URL=server.url)
    assert (demo.returncode, demo.stderr) == (0, "")
    assert re.search(r"cache.lock\(\): +2 sold, 1 oversold", demo.stdout), demo.stdout
    assert re.search(r"distributed_lock: +1 sold, 0 oversold.*LockLost", demo.stdout), demo.stdout


def test_the_demo_falls_back_on_fakeredis(tmp_path):
    demo = run(*CHECKOUT_DEMO, PATH=str(tmp_path))
    assert_only_the_unlocked_checkout_oversells(demo)
    assert "fakeredis" in demo.stdout


def test_the_demo_uses_a_given_redis_and_leaves_its_data_alone(server):
    server.client.set("precious", "data")
    assert_only_the_unlocked_checkout_oversells(run(*CHECKOUT_DEMO, REDIS_URL=server.url))
    assert server.client.get("precious") == b"data"
    commands = server.client.info("commandstats")
    assert "cmdstat_evalsha" in commands
    assert not [name for name in commands if "flush" in name]


@pytest.mark.parametrize("url", ["redis://127.0.0.1:{port}/0", "127.0.0.1:{port}"])
def test_the_demo_explains_a_redis_url_that_does_not_work(url):
    demo = run(*CHECKOUT_DEMO, REDIS_URL=url.format(port=free_port()))
    assert demo.returncode == 1
    assert demo.stderr.startswith("REDIS_URL does not work")


def test_restock_takes_the_checkouts_lock(server, tmp_path):
    shop = {"REDIS_URL": server.url, "SHOP_DATABASE": str(tmp_path / "db")}
    set_up = """
from django.core.management import call_command
from shop.models import Product
call_command("migrate")
call_command("makemigrations", "shop", "--check")
Product.objects.create(name="Teapot", stock=1)
"""
    assert run("manage.py", "shell", "-c", set_up, **shop).returncode == 0
    assert run("manage.py", "restock", "1", "4", **shop).stdout == "Teapot: 5 in stock.\n"
    under_the_lock = """
from django.core.management import call_command
from django_redislock.testing import fake_locks, held_elsewhere
with fake_locks(WAIT=0), held_elsewhere("product:1"):
    call_command("restock", 1, 4)
"""
    assert run("manage.py", "shell", "-c", under_the_lock, **shop).returncode == 75


def test_a_stocktake_keeps_the_lock_until_a_worker_books_it(server, tmp_path, cleanup):
    shop = {"REDIS_URL": server.url, "SHOP_DATABASE": str(tmp_path / "db")}
    visit = """
from django.core.management import call_command
from django.test import Client
from django_redislock import get_lock
from shop.models import Product
call_command("migrate")
Product.objects.create(name="Teapot", stock=1)
client = Client(headers={"host": "localhost"})
assert [client.get("/products/1/").json() for _ in range(3)] == [{"page": None}] * 3
assert client.post("/products/1/stocktake/9/").status_code == 202
assert get_lock("product:1").holders[0].in_transit
"""
    visited = run("manage.py", "shell", "-c", visit, **shop)
    assert visited.returncode == 0, visited.stderr
    assert server.client.llen("celery") == 2  # one page, and the stocktake
    command = [sys.executable, "-m", "celery", "-A", "config", "worker", "--pool=solo"]
    worker = subprocess.Popen(
        [*command, "--without-mingle"], cwd=ROOT / "example_project", env=environment() | shop
    )
    cleanup.enter_context(worker)
    cleanup.callback(worker.kill)
    page = "example-shop:1:page:1"
    wait_until(lambda: b"Teapot: 9 in stock." in (server.client.get(page) or b""), 60, pause=0.05)
    assert not server.client.keys("*product:1")
