"""`distributed_lock` as a decorator."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from django.core.management.base import BaseCommand

from ..exceptions import InvalidLock
from ..leases.options import Options
from .call import Call, Key, LockedFunction
from .generators import NOT_A_CONTEXT_MANAGER
from .wrappers import wrap

_TASK_QUEUES = {
    "celery.": "Celery's",
    "django.tasks.": "Django's",
    "django_tasks.": "django-tasks'",
    "dramatiq.": "Dramatiq's",
    "huey.": "Huey's",
    "procrastinate.": "Procrastinate's",
    "taskiq.": "Taskiq's",
}
_CONTEXT_MANAGER_HELPERS = (
    contextlib.contextmanager(iter).__code__,
    contextlib.asynccontextmanager(aiter).__code__,
)


def decorate(target: Any, key: Key, options: Options) -> Any:
    refuse_a_task(target)
    _refuse_what_cannot_be_locked(target)
    if isinstance(target, type):
        target.handle = decorate(target.handle, key, options)  # type: ignore[attr-defined]
        return target
    if options.on_busy == "retry":
        refuse_a_generator(target)
    locked = LockedFunction(target, key, options)
    if options.on_busy == "raise":
        return wrap(locked, Call)
    from ..tasks.runs import wrap_for_queues  # late, since the tasks are built on this folder

    return wrap_for_queues(locked)


def refuse_a_task(target: Any) -> None:
    """Its queue has registered the bare function, so the worker would run it unlocked."""
    for cls in type(target).__mro__:
        module = str(vars(cls).get("__module__"))
        for package, whose in _TASK_QUEUES.items():
            if module.startswith(package):
                raise InvalidLock(
                    f"Put @distributed_lock below {whose} task decorator, not above it."
                )


def _refuse_what_cannot_be_locked(target: Any) -> None:
    if isinstance(target, staticmethod | classmethod | property):
        raise InvalidLock(f"Put @distributed_lock below @{type(target).__name__}.")
    if isinstance(target, type):
        if not issubclass(target, BaseCommand):
            raise InvalidLock(
                f"{target.__name__} is a class, but not a management command. "
                "Put @distributed_lock on the method that does the work."
            )
    elif _makes_a_context_manager(inspect.unwrap(target, stop=_makes_a_context_manager)):
        raise InvalidLock(NOT_A_CONTEXT_MANAGER)


def _makes_a_context_manager(function: Any) -> bool:
    """Whether it is what `@contextmanager` or its async twin returns."""
    code = getattr(function, "__code__", None)
    return code in _CONTEXT_MANAGER_HELPERS


def refuse_a_generator(target: Any) -> None:
    """For a task, which its queue would call and never read."""
    for function in (target, inspect.unwrap(target)):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidLock(
                f"{getattr(target, '__qualname__', target)} is a generator, so a task queue would "
                "never run its body. Read it in a plain function, and make that the task."
            )
