"""Sending a `@unique` task's ticks as `enqueue_once()` would, so that they don't pile up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from celery.beat import BeatLazyFunc, SchedulingError

from ..names import Kwargs
from ..tasks.celery import CeleryTask
from ..tasks.requests import RunRequest
from ..tasks.rules import rules_of
from .timing import Entry

logger = logging.getLogger("django_redislock")

_BEATS_HEADERS = {"celery_beat_task", "periodic_task_name"}


class _Tick(CeleryTask):
    def chosen_options(self) -> Kwargs:
        """None that keeps it from merging with requests. Those that do make it an entry apart."""
        return {}


def sender_of(task: Any, entry: Entry, producer: Any) -> Callable[[], Any] | None:
    """None if the tick is to be sent as a stock beat would send it."""
    if not (task and rules_of(task.run)):
        return None
    try:
        args = [_evaluated(value) for value in entry.args or ()]
        kwargs = {name: _evaluated(value) for name, value in (entry.kwargs or {}).items()}
        headers = {**(entry.options.get("headers") or {}), "celery_beat_task": True}
        options = {**entry.options, "headers": headers, "producer": producer}
        request = RunRequest(_Tick(task, **options), args, kwargs)
    except Exception as error:  # its key may need what only a worker has, such as a tenant
        logger.warning(
            "Ticks of %r may pile up, as beat can't name its lock: %r", entry.name, error
        )
        return None
    # Headers may name a tenant, and a tick that expires would take others' requests with it.
    is_apart = bool(headers.keys() - _BEATS_HEADERS or options.get("expires"))

    def send_once() -> Any:
        try:
            return request.make_for_beat(entry.name, is_apart)
        except Exception as error:
            raise SchedulingError(f"Couldn't apply scheduled task {entry.name}: {error}") from error

    return send_once


def _evaluated(value: object) -> object:
    return value() if isinstance(value, BeatLazyFunc) else value
