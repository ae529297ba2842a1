"""Run two of Celery's own beats beside two of ours, and count what they send."""

import itertools
import multiprocessing
import os
import queue
import secrets
import sys
import tempfile
import time
from multiprocessing.synchronize import Barrier
from typing import Any

import redis

PERIOD = 2
TICKS = 4
STOCK = "celery.beat.PersistentScheduler"
OURS = "django_redislock.beat.PersistentScheduler"
TITLES = {STOCK: "Celery's scheduler", OURS: "Our scheduler"}
_PATIENCE = 60


def main(redis_url: str) -> None:
    print(f"\nTwo beats each schedule the stock report every {PERIOD} s, for {TICKS} ticks.\n")
    prefix = f"beat-demo-{secrets.token_hex(4)}:"  # the server may be someone's own
    try:
        sent = _run_beats(redis_url, prefix)
    finally:
        with redis.Redis.from_url(redis_url) as client:
            client.delete(f"redislock-beat:{prefix}")
    for scheduler, times in sent.items():
        seconds = " ".join(f"{moment:.0f}" for moment in times)
        print(f"  {TITLES[scheduler] + ':':<19} {len(times)} sent, at {seconds} s", flush=True)
    if any(later - earlier < PERIOD / 2 for earlier, later in itertools.pairwise(sent[OURS])):
        sys.exit("Our beats should have sent each tick once.")


def _run_beats(redis_url: str, prefix: str) -> dict[str, list[float]]:
    """When each kind of scheduler sent its messages, in seconds from the start."""
    context = multiprocessing.get_context("spawn")
    messages = context.Queue()
    start_line = context.Barrier(5)
    sent: dict[str, list[float]] = {STOCK: [], OURS: []}
    with tempfile.TemporaryDirectory() as folder:
        shared = (redis_url, prefix, start_line, messages)
        beats = [
            context.Process(target=_beat, args=(scheduler, os.path.join(folder, str(n)), *shared))
            for n, scheduler in enumerate([STOCK, STOCK, OURS, OURS])
        ]
        try:
            for beat in beats:
                beat.start()
            start_line.wait(_PATIENCE)
            started = time.monotonic()
            while True:
                # After our last tick, only as long as its twins might take.
                done = len(sent[OURS]) >= TICKS
                try:
                    scheduler = messages.get(timeout=PERIOD / 4 if done else _PATIENCE)
                except queue.Empty:
                    break
                sent[scheduler].append(time.monotonic() - started)
                if time.monotonic() - started > _PATIENCE:
                    break
        finally:
            for beat in filter(lambda beat: beat.pid, beats):
                beat.kill()
                beat.join()
    if len(sent[OURS]) < TICKS:
        sys.exit(f"Our beats sent only {len(sent[OURS])} of {TICKS} ticks.")
    return sent


def _beat(
    scheduler: str, file: str, redis_url: str, prefix: str, start_line: Barrier, messages: Any
) -> None:
    # The messages are only counted, so they stay in memory and off the server.
    os.environ.update(
        DJANGO_SETTINGS_MODULE="config.settings", REDIS_URL=redis_url, CELERY_BROKER_URL="memory://"
    )
    from celery.signals import after_task_publish
    from config.celery import app
    from django.conf import settings

    settings.REDISLOCK = {"default": {"KEY_PREFIX": prefix}}
    app.conf.beat_schedule["report-low-stock"]["schedule"] = PERIOD
    app.conf.result_expires = None  # or Celery schedules a clean-up of its own
    after_task_publish.connect(lambda **_: messages.put(scheduler), weak=False)
    app.loader.init_worker()  # the slow part of starting, so that the beats start together
    start_line.wait(_PATIENCE)
    app.Beat(scheduler=scheduler, schedule=file, loglevel="ERROR", quiet=True).run()
