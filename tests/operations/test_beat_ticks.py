"""`redislock beat` and its admin page."""

import os
import time

import pytest
from celery import Celery
from django.core.management import CommandError
from django.utils.html import escape

from django_redislock.beat import PersistentScheduler
from django_redislock.beat.ticks import list_ticks

from ..support.operations import LOCKS, make_staff, redislock
from ..support.waiting import wait_until


@pytest.mark.django_db
def test_each_entry_is_shown_with_its_last_tick_and_sender(server, client, settings, tmp_path):
    client.force_login(make_staff("viewer", "view_lock"))
    assert redislock("beat") == "No beat has recorded an entry here.\n"
    assert "No beat has recorded" in client.get(f"{LOCKS}beat/").text

    app = Celery("shop", broker="memory://", set_as_current=False, fixups=[])
    app.conf.beat_schedule = {
        "<b>often\x1b": {"task": "work", "schedule": 0.1},
        "seldom": {"task": "work", "schedule": 9000},
    }
    scheduler = PersistentScheduler(app, schedule_filename=str(tmp_path / "schedule"))

    def sent():
        scheduler.tick()
        return next((tick.last_tick for tick in list_ticks() if tick.last_tick), None)

    try:
        last_tick = wait_until(sent)
    finally:
        scheduler.close()

    settings.TIME_ZONE = "UTC"
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", last_tick.utctimetuple())
    rows = {line.split()[1]: line for line in redislock("beat").splitlines()}
    assert when in rows["<b>often\\x1b"]
    assert rows["<b>often\\x1b"].endswith(f"(pid {os.getpid()})")
    assert "s ago" in rows["<b>often\\x1b"]
    assert "not yet" in rows["seldom"]
    page = client.get(f"{LOCKS}beat/").text
    for text in ("&lt;b&gt;often\\x1b", when, "s ago", f"(pid {os.getpid()})", "not yet"):
        assert text in page


@pytest.mark.django_db
def test_the_page_says_what_the_command_says_without_redis(server, use_database, client, settings):
    client.force_login(make_staff("viewer", "view_lock"))
    use_database("sqlite")
    with pytest.raises(CommandError, match="Beat keeps its state in Redis") as refusal:
        redislock("beat")
    page = client.get(f"{LOCKS}beat/").text
    assert escape(str(refusal.value)) in page
    assert "No beat has recorded" not in page

    settings.REDISLOCK = {**settings.REDISLOCK, "redis": {}}
    assert "Beat keeps its state in Redis" in client.get(f"{LOCKS}beat/?using=default").text
    page = client.get(f"{LOCKS}beat/").text
    assert "No beat has recorded" in page
    assert "Beat keeps its state in Redis" not in page
