"""The worker's side: a run takes its lock and removes its mark, or else comes back later."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction

from ...core.ports import ASYNC, BLOCKING, Port, run_blocking
from ...exceptions import LockBusy, LockError, LockLost, LockUnavailable
from ..acquire import acquire, give_back
from ..async_scope import AsyncScope
from ..blocks import ContextManager
from ..labels import label_for
from ..names import Names, check_names
from ..scope import Scope
from .marks import Mark, mark_name
from .queues import NOTE, Args, Note, Task, running_tasks, watch_django_tasks
from .rules import ATTRIBUTE, Rules, rules_of

logger = logging.getLogger("django_redislock")

_SHORTEST_PAUSE = 0.5
_PAUSE_IN_OUTAGE = 2.0
_LONGEST_PAUSE = 30.0

_in_a_body: ContextVar[bool] = ContextVar("django_redislock_unique_body", default=False)


def wrap(function: Callable[..., Any], rules: Rules) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _Run(rules, args, kwargs) as may_start, _body():
            return function(*args, **kwargs) if may_start else None

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        async with _Run(rules, args, kwargs) as may_start:
            with _body():
                return await function(*args, **kwargs) if may_start else None

    watch_django_tasks()
    chosen: Any = async_wrapper if iscoroutinefunction(function) else wrapper
    functools.update_wrapper(chosen, function)
    chosen.__signature__ = rules.signature  # Celery does not follow __wrapped__
    setattr(chosen, ATTRIBUTE, rules)
    return chosen


@contextlib.contextmanager
def _body() -> Iterator[None]:
    token = _in_a_body.set(True)
    try:
        yield
    finally:
        _in_a_body.reset(token)


def _task_that_runs(rules: Rules) -> Task | None:
    """None for a plain call of the function, which has no message to send again."""
    if _in_a_body.get():
        return None
    return next((task for task in running_tasks() if rules_of(task.function) is rules), None)


class _Run(ContextManager[bool]):
    """It gives False if the run will come back."""

    def __init__(self, rules: Rules, args: Args, kwargs: dict[str, Any]) -> None:
        task = _task_that_runs(rules)
        self._rules, self._args, self._kwargs = rules, args, kwargs
        self._note = Note.read(kwargs.pop(NOTE, None)) or (task.note if task else None)
        self._queued = task if task and not task.runs_in_caller else None
        name = task.name if task else rules.path
        self._mark = Mark(self._note.mark, name, rules.options.using) if self._note else None

    def _open(self, scope: Scope) -> bool:
        return run_blocking(self._start(scope, BLOCKING))

    def _aopen(self, scope: AsyncScope) -> Coroutine[Any, Any, bool]:
        return self._start(scope, ASYNC)

    async def _start(self, scope: Scope, port: Port) -> bool:
        try:
            aside = await self._take_or_send_again(scope, port)
        except Exception:  # the run is over, so later requests must not count on it
            if self._mark:
                with contextlib.suppress(LockError):
                    await port.call(self._mark.remove)
            raise
        if aside and self._queued:
            self._queued.step_aside(*aside)
        return not aside

    async def _take_or_send_again(self, scope: Scope, port: Port) -> tuple[LockError, float] | None:
        """Returns why it was sent again, and with what delay."""
        names = await port.call_in_orm_thread(self._rules.names, self._args, self._kwargs)
        if self._note:
            names = check_names([self._note.prefix + name for name in names])
        while True:
            try:
                await self._take(names, scope, port)
            except (LockBusy, LockUnavailable, LockLost) as error:
                if not (task := self._queued):
                    raise
                reason, pause = error, _pause_after(error)
            else:
                return None
            if not task.can_defer:
                await port.alarm().wait(_SHORTEST_PAUSE)
            try:
                await port.call_in_orm_thread(self._send_again, task, names, pause)
            except Exception as error:  # this worker has the only copy, so it must keep it
                logger.warning("Task %s waits, since it can't be sent again: %r", task.name, error)
                await port.alarm().wait(min(pause, _PAUSE_IN_OUTAGE))
            else:
                return reason, pause

    async def _take(self, names: Names, scope: Scope, port: Port) -> None:
        rules, note, options = self._rules, self._note, self._rules.options
        wait = 0 if self._queued and options.wait is None else options.wait
        label = label_for(rules.path)
        await acquire(names, options, wait, label, rules.key, port, scope, as_stored=bool(note))
        try:
            # No sooner, or requests would queue more runs while this one waits for the lock.
            if self._mark:
                await port.call(self._mark.remove)
        except Exception:
            scope.close()
            if scope.state:
                await give_back(scope.state, scope, port)
            raise

    def _send_again(self, task: Task, names: Names, pause: float) -> None:
        publish = functools.partial(task.send_again, pause)
        # A retry with other arguments has the note too, and does not do that mark's work.
        if self._mark and self._mark.name == mark_name(names, task.name):
            self._mark.publish_again(publish, pause + self._rules.expires)
        else:
            publish()


def _pause_after(error: LockError) -> float:
    """A holder that has been at work for long will probably go on for long."""
    if not (isinstance(error, LockBusy) and (holder := error.holder)):
        return _PAUSE_IN_OUTAGE
    pause = (holder.expires_in or 0) if holder.resting else (holder.held_for or 0) / 10
    return min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
