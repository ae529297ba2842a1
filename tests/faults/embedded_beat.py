"""A Celery app for `worker -B`, whose beat collects its garbage at the worst moment."""

import gc
import os

import django
import redis
from celery import Celery
from celery.signals import after_task_publish
from django.conf import settings

django.setup()
gc.disable()  # so that the worker still has its garbage when it forks the beat

WORKER = os.getpid()


class App(Celery):
    def connection_for_write(self, *args, **kwargs):
        if os.getpid() != WORKER:  # beat has connected to our Redis, and turns to the broker
            gc.collect()
        return super().connection_for_write(*args, **kwargs)


app = App("shop", broker=settings.CELERY_BROKER_URL)
app.conf.beat_scheduler = "django_redislock.beat:PersistentScheduler"
app.conf.beat_schedule = {f"job {n}": {"task": "job", "args": [n], "schedule": 1} for n in range(4)}


@app.task(name="job")
def job(n):
    pass


@after_task_publish.connect
def note_tick(body, **kwargs):
    with redis.Redis.from_url(settings.CELERY_BROKER_URL) as broker:
        seconds, microseconds = broker.time()
        broker.rpush(f"sent {body[0][0]}", seconds + microseconds / 1e6)
