"""A Celery app for `worker -B`, whose beat collects its garbage at the worst moment.

A worker's start leaves some of kombu's pollers as garbage. Its beat closes every descriptor that
it inherits, and the pollers close the same numbers again when they are collected.
"""

import gc

import django
import redis
from celery import Celery
from celery.signals import after_task_publish
from django.conf import settings

from django_redislock.beat import ledger

django.setup()
gc.disable()  # so that the worker still has its garbage when it forks
ledger.POLL_EVERY = 3600  # so that the broker is first to open new connections

app = Celery("shop", broker=settings.CELERY_BROKER_URL)
app.conf.beat_scheduler = "django_redislock.beat:PersistentScheduler"
app.conf.beat_schedule = {f"job {n}": {"task": "job", "args": [n], "schedule": 1} for n in range(4)}
connections = []


@app.task(name="job")
def job(n):
    pass


@after_task_publish.connect
def note_tick(body, **kwargs):
    if not connections:
        gc.collect()
        for _ in range(4):
            connections.append(redis.Redis.from_url(settings.CELERY_BROKER_URL))
            connections[-1].ping()
    seconds, microseconds = connections[-1].time()
    connections[-1].rpush(f"sent {body[0][0]}", seconds + microseconds / 1e6)
