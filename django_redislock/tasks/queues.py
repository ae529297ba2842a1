"""Which queue a task belongs to. Neither is imported unless the project has imported it."""

from __future__ import annotations

import sys

from ..exceptions import InvalidLock
from . import django
from .messages import Task


def adapt(task: object) -> Task:
    if "celery" in sys.modules and isinstance(task, sys.modules["celery"].Task):
        from .celery import CeleryTask

        return CeleryTask(task)
    if package := django.package_of(task):
        return django.DjangoTask(task, package)
    raise InvalidLock(
        f"enqueue_once() takes a task of Celery or django.tasks, not a {type(task).__name__}. "
        "Write enqueue_once(task, *args, **kwargs)."
    )


def watch_queues() -> None:
    """From now on, follow each message that a worker in this process is given."""
    if "celery" in sys.modules:
        from . import celery

        celery.watch()
    for package in django.PACKAGES.keys() & sys.modules.keys():
        django.watch(package)
