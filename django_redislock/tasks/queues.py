"""Which queue a task belongs to. Neither is imported unless the project has imported it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable

from ..exceptions import InvalidLock, LockMisconfigured
from ..names import Args, Kwargs
from . import django
from .messages import Task

_OLDEST_CELERY = (5, 5)  # before it, our modules for Celery can't be imported


def adapt(task: object, args: Args, kwargs: Kwargs) -> tuple[Task, Args, Kwargs]:
    """The task, and all the arguments of this call of it."""
    if _has_old_celery():
        if any(cls.__module__.startswith("celery.") for cls in task.__class__.__mro__):
            raise _celery_is_too_old("enqueue_once()")
    elif "celery" in sys.modules:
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
    if "celery" in sys.modules and not _has_old_celery():
        from . import celery

        celery.watch()
    for package in django.PACKAGES.keys() & sys.modules.keys():
        django.watch(package)


def refuse_a_run_on_old_celery(function: Callable[..., object]) -> None:
    """Its message could not come back. A plain call, or a task of another queue, needs nothing."""
    task = sys.modules["celery"].current_task if _has_old_celery() else None
    if not task or task.request.called_directly:
        return
    if inspect.unwrap(task.run, stop=lambda inner: inner is function) is function:
        raise _celery_is_too_old(f'Task {task.name}, with @unique or on_busy="retry",')


def _has_old_celery() -> bool:
    celery = sys.modules.get("celery")
    return celery is not None and celery.VERSION[:2] < _OLDEST_CELERY


def _celery_is_too_old(subject: str) -> LockMisconfigured:
    needed = ".".join(map(str, _OLDEST_CELERY))
    installed = sys.modules["celery"].__version__
    return LockMisconfigured(f"{subject} needs Celery {needed} or later, and this is {installed}.")
