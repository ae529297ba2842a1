"""Queue a task once, for Celery and `django.tasks`.

A run starts after each committed request, and runs of one name never overlap.

A sender goes through `requests`, and a worker through `runs` and `deliveries`. They meet in a
message's note (`messages`) and in a mark (`marks`), whose name says which requests merge
(`merging`). `backlog` has the waits and pauses behind a busy lock, and `twins` what becomes of
a message that is late. `celery`, `envelopes` and `django` are all that knows a queue.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from asgiref.sync import sync_to_async

from ..decorators.decorator import refuse_a_generator
from ..exceptions import InvalidLock
from ..leases.options import LeaseOptions, check_options
from ..lock import Keys
from ..names import check_names
from ..utils.durations import SHORTEST_LEASE, Duration, to_seconds
from .queues import adapt
from .requests import RunRequest
from .rules import RULES, Rules, rules_of
from .runs import wrap_for_queues

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["aenqueue_once", "enqueue_once", "unique"]

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_KEY = 'unique needs a key: write @unique("name"), with the parentheses.'


def unique(
    key: Keys | Callable[..., Keys] | None = None,
    *,
    delay: Duration = 0,
    max_delay: Duration | None = None,
    expires: Duration = 600,
    **options: Unpack[LeaseOptions],
) -> Callable[[Function], Function]:
    """Below a task decorator: each run holds this lock, and comes back later if it is busy.

    delay: a run that `enqueue_once` queues starts this long after the first request.
    max_delay: each request moves the queued run to `delay` after itself, but to no later than
        this after the first.
    expires: how long a late run is remembered. Until then, it and its spare messages run once.
    wait: how long each run stands in line in its worker before it comes back later. By default
        only one for each name does, for 5 s at first. Called outside a worker, the function
        waits and raises `LockBusy` as under an ordinary lock.

    Requests merge if they have one name, equal options for the queue, and equal values for each
    parameter that the template doesn't have whole, as `{pk}` does and `{row[id]}` doesn't.
    With a callable key the arguments aren't compared, and those of one request are sent.

    The key and the other options are those of `distributed_lock`, for an exclusive lock.
    """
    if key is None or isinstance(key, type):
        raise InvalidLock(_NO_KEY)
    if unknown := options.keys() - LeaseOptions.__annotations__.keys():
        raise TypeError(f"unique() got an unexpected keyword argument {min(unknown)!r}")
    checked_key = key if callable(key) else check_names(key)
    checked_options = check_options(**options)
    least = to_seconds("delay", delay)
    most = None if max_delay is None else to_seconds("max_delay", max_delay)
    if most is not None and not 0 < least <= most:
        raise InvalidLock(
            f"max_delay ({most:g} s) needs a delay above 0 and no longer than it, not {least:g} s."
        )
    lateness = to_seconds("expires", expires, least=SHORTEST_LEASE)

    def decorator(function: Any = None, /, *args: object, **kwargs: object) -> Any:
        is_a_call = bool(args or kwargs) or not callable(function)
        if callable(key) and is_a_call:  # a bare @unique has taken the function for its key
            raise InvalidLock(_NO_KEY)
        if not inspect.isfunction(function):
            raise InvalidLock("Put @unique on the function, below the task decorator.")
        if rules_of(function):
            raise InvalidLock("A task has one @unique. For several locks, give it a list of names.")
        refuse_a_generator(function)
        rules = Rules(
            function, checked_key, checked_options, delay=least, max_delay=most, expires=lateness
        )
        wrapper = wrap_for_queues(rules)
        setattr(wrapper, RULES, rules)
        return wrapper

    return decorator


def enqueue_once(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Queue a run of a `@unique` task, unless the same call is queued and has not started.

    `task` may also be a Celery signature, whose arguments and options are then sent too.
    Returns the queue's own result if it has sent a message, and otherwise None.
    Inside a transaction, it sends nothing until the commit.
    """
    return RunRequest(*adapt(task, args, kwargs)).make()


async def aenqueue_once(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`enqueue_once()` for async code."""
    return await sync_to_async(enqueue_once)(task, *args, **kwargs)
