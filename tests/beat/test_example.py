"""The example's Celery app, and its demo of beats."""

import os
import re
import subprocess
import sys

import pytest

from ..support.children import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run(start_redis, tmp_path):
    server = start_redis()

    def run(*arguments):
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "config.settings",
            "REDIS_URL": server.url,
            "SHOP_DATABASE": str(tmp_path / "shop.sqlite3"),
        }
        command = [sys.executable, *arguments]
        folder = ROOT / "example_project"
        return subprocess.check_output(
            command, cwd=folder, env=environment, text=True, stderr=subprocess.STDOUT
        )

    run.redis = server.client
    return run


def test_the_demo_shows_duplicates_and_none_and_leaves_the_server_as_it_was(run):
    run.redis.set("mine", "kept")
    output = run("demo.py", "beat")
    stock, ours = map(int, re.findall(r"(\d+) sent", output))
    assert stock > ours >= 4
    assert run.redis.keys() == [b"mine"]


def test_the_scheduled_task_reports_low_stock(run):
    program = (
        "from config.celery import app\n"
        "from shop.models import Product\n"
        "Product.objects.create(name='Teapot', stock=1)\n"
        "app.loader.import_default_modules()\n"
        "app.tasks[app.conf.beat_schedule['report-low-stock']['task']].apply().get()"
    )
    run("manage.py", "migrate")
    assert "Teapot: only 1 left." in run("manage.py", "shell", "-c", program)
