"""`distributed_lock` as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.management.base import BaseCommand

from ..exceptions import InvalidLock
from ..leases.options import Options
from ..leases.runners import on_event_loop
from .call import Call, Key, LockedFunction, resolve
from .generators import NOT_A_CONTEXT_MANAGER, async_generator_function, generator_function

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
    from ..tasks.runs import wrap_for_queues  # late, since the tasks are built on this module

    return wrap_for_queues(locked)


def wrap(locked: LockedFunction, make_call: type[Call]) -> Any:
    """A function of the same kind as the target, since frameworks ask what kind a view is."""
    target = locked.function
    has_methods = locked.options.methods is not None
    wraps_async_generator = inspect.isasyncgenfunction(inspect.unwrap(target))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if has_methods and locked.is_exempt(args, kwargs):
            return target(*args, **kwargs)
        if wraps_async_generator and on_event_loop():  # which a wait here would block
            return async_generator_function(async_wrapper)(*args, **kwargs)
        return make_call(locked, args, kwargs).run()

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        if has_methods and locked.is_exempt(args, kwargs):
            return await resolve(target(*args, **kwargs))
        return await make_call(locked, args, kwargs).arun()

    chosen: Any = wrapper
    if iscoroutinefunction(target):
        chosen = async_wrapper
    elif inspect.isgeneratorfunction(target):
        chosen = generator_function(wrapper)
    elif inspect.isasyncgenfunction(target):
        chosen = async_generator_function(async_wrapper)
    functools.update_wrapper(chosen, target)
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
