"""`distributed_lock` as a decorator."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.management.base import BaseCommand

from ..exceptions import InvalidLock
from ..leases.options import Options
from .call import Call, Key, LockedFunction

_TASK_QUEUES = {
    "celery.": "Celery's",
    "django.tasks.": "Django's",
    "django_tasks.": "django-tasks'",
    "dramatiq.": "Dramatiq's",
    "huey.": "Huey's",
    "procrastinate.": "Procrastinate's",
    "taskiq.": "Taskiq's",
}
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def decorate(target: Any, key: Key, options: Options) -> Any:
    refuse_a_task(target)
    _refuse_what_cannot_be_locked(target)
    if isinstance(target, type):
        target.handle = decorate(target.handle, key, options)  # type: ignore[attr-defined]
        return target
    if options.on_busy != "retry":
        return wrap(LockedFunction(target, key, options), Call)
    # Late, since the tasks are built on this module.
    from ..tasks.queues import watch_queues
    from ..tasks.runs import RetryingCall

    watch_queues()
    return wrap(LockedFunction(target, key, options), RetryingCall)


def wrap(locked: LockedFunction, make_call: type[Call]) -> Any:
    target = locked.function

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return make_call(locked, args, kwargs).run()

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await make_call(locked, args, kwargs).arun()

    chosen: Any = functools.wraps(target)(async_wrapper if iscoroutinefunction(target) else wrapper)
    # Celery checks a task's arguments by this, and does not follow __wrapped__.
    # method_decorator would copy that of its stand-in function onto the real method.
    if locked.signature != _ANY_ARGUMENTS:
        chosen.__signature__ = locked.signature
    return chosen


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
    else:
        refuse_a_generator(target)


def refuse_a_generator(target: Any) -> None:
    if any(
        inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        for function in (target, inspect.unwrap(target))
    ):
        raise InvalidLock(
            f"{getattr(target, '__qualname__', target)} is a generator, so its body would run "
            "after the lock is released. Use `with distributed_lock(...)` inside it."
        )
