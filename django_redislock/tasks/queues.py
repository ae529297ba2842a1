"""Which queue a task belongs to. Neither is imported unless the project has imported it."""

from __future__ import annotations

import sys

from ..exceptions import InvalidLock
from ..names import Args, Kwargs
from . import django
from .messages import Task


def adapt(task: object, args: Args, kwargs: Kwargs) -> tuple[Task, Args, Kwargs]:
    """The task, and all the arguments of this call of it."""
    if "celery" in sys.modules:
        from . import celery

        if call := celery.adapt(task, args, kwargs):
            return call
    if package := django.package_of(task):
        return django.DjangoTask(task, package), args, kwargs
    raise InvalidLock(
        "enqueue_once() takes a task of Celery or django.tasks, or a Celery signature, "
        f"not a {type(task).__name__}. Write enqueue_once(task, *args, **kwargs)."
    )


def watch_queues() -> None:
    """From now on, follow each message that a worker in this process is given."""
    if "celery" in sys.modules:
        from . import celery

        celery.watch()
    for package in django.PACKAGES.keys() & sys.modules.keys():
        django.watch(package)
