"""Real beats on database servers, beside an application's transactions and through an outage."""

from datetime import timedelta

import psycopg
import pytest
from django.db import connection, transaction
from django.utils import timezone
from django_celery_beat.models import PeriodicTask, PeriodicTasks

from ..support.waiting import wait_until
from .programs import gaps
from .rows import add_one_off_now, every, stored
from .simulation import DAY

pytestmark = [pytest.mark.parametrize("kind", ["database"]), pytest.mark.slow]
on_either_server = pytest.mark.parametrize("vendor", ["postgresql", "mariadb"])

ENTRIES = {"held": 1, "other": 1}


@pytest.fixture
def beats(site, vendor):
    beats = site.start_beats("ab", ENTRIES, GRACE=0.2)
    site.await_events("sent held")
    return beats


def all_go_on(site, names=ENTRIES, ticks=2):
    counts = {name: len(site.events(f"sent {name}")) for name in names}
    for name, count in counts.items():
        site.await_events(f"sent {name}", count + ticks)


def each_was_sent_once_and_counted(site, beats):
    for name in ENTRIES:
        wait_until(lambda name=name: stored(name)[1] == len(site.events(f"sent {name}")))
        assert min(gaps(site.events(f"sent {name}"))) > 0.1
    assert [beat.poll() for beat in beats] == [None] * len(beats)


@on_either_server
def test_an_open_transaction_that_saved_a_row_stops_nothing(site, beats):
    with transaction.atomic():
        add_one_off_now("free", delay=1)
        add_one_off_now("locked", delay=1)
    with transaction.atomic():
        for row in PeriodicTask.objects.select_for_update().filter(name__in=["held", "locked"]):
            row.save()
        beats += site.start_beats("c", {**ENTRIES, "new": 2}, GRACE=0.2)
        all_go_on(site)
        for name in ("free", "locked", "new"):
            site.await_events(f"sent {name}")
        # It would now deadlock with a beat that held a row while it waited for this transaction.
        for row in PeriodicTask.objects.select_for_update():
            row.save()
    all_go_on(site, ticks=1)
    each_was_sent_once_and_counted(site, beats)
    wait_until(lambda: stored("free") == stored("locked") == (False, 0, None))
    assert [len(site.events(f"sent {name}")) for name in ("free", "locked")] == [1, 1]


@on_either_server
def test_nor_does_one_that_locks_whole_tables(site, beats):
    for model in (PeriodicTask, PeriodicTasks):
        mode = "WRITE" if connection.vendor == "mysql" else "IN ACCESS EXCLUSIVE MODE"
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(f"LOCK TABLE {model._meta.db_table} {mode}")
            all_go_on(site)
        connection.close()  # MariaDB's table locks outlast the transaction
    each_was_sent_once_and_counted(site, beats)


@on_either_server
def test_a_change_counts_from_its_commit_and_once(site, beats):
    row = add_one_off_now("daily", delay=3600)
    daily = every(DAY)
    with transaction.atomic():
        row.clocked, row.one_off, row.interval = None, False, daily
        row.last_run_at = timezone.now() - timedelta(days=2)
        row.save()
        all_go_on(site, ticks=1)
        assert site.events("sent daily") == []
    site.await_events("sent daily")
    all_go_on(site, ticks=1)
    assert len(site.events("sent daily")) == 1


@pytest.mark.parametrize("vendor", ["postgresql"])
def test_beats_live_through_an_outage_even_at_their_start(site, beats, database, cleanup):
    name, address = (
        database["NAME"],
        {key.lower(): database[key] for key in ("HOST", "PORT", "USER")},
    )
    client = cleanup.enter_context(psycopg.connect(**address, dbname="postgres", autocommit=True))
    connection.close()
    client.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    client.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
    )
    beats += site.start_beats("c", {"new": 1}, GRACE=0.2)
    for beat in beats:
        beat.await_log("Beat can't read its rows")
    all_go_on(site)
    client.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    all_go_on(site, ["new"], ticks=1)
    each_was_sent_once_and_counted(site, beats)
