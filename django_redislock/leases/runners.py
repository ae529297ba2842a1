"""Who is running: an asyncio task, or else a thread. Under gevent, each greenlet is a thread."""

from __future__ import annotations

import asyncio
import sys
import threading
import traceback
import weakref

from asgiref.sync import SyncToAsync

Runner = weakref.ref[object]  # weak, so that an abandoned task can be collected

_MAY_HOLD_A_MUTEX = (
    "django_redislock.core.",
    "django_redislock.backends.",
    "django_redislock.history.",
    "django_redislock.redis_client.",
)


def on_event_loop() -> bool:
    # Exported by asyncio, and unlike get_running_loop() it costs no exception.
    return asyncio._get_running_loop() is not None


def current_runner() -> Runner:
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    return weakref.ref(task or threading.current_thread())


def awaiting_task() -> Runner | None:
    """The task that has called this code through `sync_to_async`, if asgiref can tell."""
    task = getattr(SyncToAsync.threadlocal, "current_task", None)
    return weakref.ref(task) if task and not on_event_loop() else None


def collector_has_interrupted_us() -> bool:
    """Whether the garbage collector is closing a generator in the middle of our own work."""
    if sys.exc_info()[0] is not GeneratorExit:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(one.f_globals.get("__name__", "").startswith(_MAY_HOLD_A_MUTEX) for one in frames)
