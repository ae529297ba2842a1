"""The Celery app of the beats and workers that the tests start.

They report what they do on lists in the broker's Redis, which the tests never clear.
"""

import time
from datetime import datetime, timedelta, timezone

import django
import pymysql
from celery import Celery, shared_task
from celery.exceptions import SoftTimeLimitExceeded
from celery.schedules import crontab
from celery.signals import after_task_publish, before_task_publish
from django.conf import settings

from django_redislock import LockBusy, current_lease, distributed_lock
from django_redislock.beat import ledger

from ..support.board import await_go, board, report, work
from ..support.locks import SHORT_TTL

pymysql.install_as_MySQLdb()
django.setup()

from . import clocks  # noqa: E402

CRON_SPEED = 20  # a crontab's minute passes in 3 s

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
entries = {
    name: {"task": "periodic", "args": [name], "schedule": seconds or crontab()}
    for name, seconds in getattr(settings, "ENTRIES", {}).items()
}
app.conf.beat_schedule.update(entries)
skew = timedelta(seconds=getattr(settings, "SKEW", 0))


def cron_now():
    fast = settings.ORIGIN + (time.time() - settings.ORIGIN) * CRON_SPEED
    return datetime.fromtimestamp(fast, timezone.utc) + skew


if hasattr(settings, "ENTRIES"):
    report("started", package=ledger.__file__)
    ledger.GRACE = getattr(settings, "GRACE", ledger.GRACE)
    clocks.install(lambda: datetime.now(timezone.utc) + skew)
    crontab.now = lambda self: cron_now().astimezone(self.tz)

    @before_task_publish.connect
    def wait_to_publish(**kwargs):
        if board().delete("slow broker"):
            report("publishing")
            await_go("publish")

    @after_task_publish.connect
    def note_tick(body, **kwargs):
        report(f"sent {body[0][0]}", minute=int(cron_now().timestamp() // 60))


@app.task(name="periodic")
def periodic(name):
    report(f"ran {name}")


@app.task(name="queues")
@distributed_lock("{name}", ttl=SHORT_TTL, wait=60)
def queues(name):
    work(name, fence=current_lease().fence)


@shared_task(name="skips")
@distributed_lock("{name}", on_busy="skip")
def skips(name):
    work(name)
    return "worked"


@shared_task(name="comes_back", autoretry_for=(LockBusy,), default_retry_delay=0.1, max_retries=600)
@distributed_lock("{name}", wait=0)
def comes_back(name):
    work(name)


@app.task(name="retries", bind=True)
@distributed_lock("{name}", on_busy="skip")
def retries(self, name):
    if self.request.retries:
        return report(f"retried {name}")
    try:
        raise self.retry(countdown=0)
    finally:
        work(name)  # so the retry arrives while this run still holds the lock


@app.task(name="overruns")
@distributed_lock("{name}", ttl=SHORT_TTL)
def overruns(name):
    try:
        work(name)
    except SoftTimeLimitExceeded:
        report(f"unwound {name}", lost=current_lease().lost)
        raise
