"""The function that stands in for a decorated one."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from asgiref.sync import iscoroutinefunction

from ..leases.runners import on_event_loop
from .call import Call, LockedFunction, resolve
from .generators import async_generator_function, generator_function

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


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
