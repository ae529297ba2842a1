"""The tasks, messages and signals of `django.tasks`, and of its backport."""

from __future__ import annotations

from datetime import timedelta
from importlib import import_module
from typing import Any

from django.db import Error, close_old_connections
from django.utils import timezone

from ..exceptions import LockLost
from ..orm.transaction import transactions_in_this_thread
from . import deliveries
from .deliveries import Delivery
from .messages import NOTE, Args, Kwargs, Message, Note, Task

# For each package, the module that has its normalize_json().
PACKAGES = {"django.tasks": "django.utils.json", "django_tasks": "django_tasks.utils"}

_LOCK_LOST = f"{LockLost.__module__}.{LockLost.__qualname__}"


class DjangoTask(Task):
    def __init__(self, task: Any, package: str) -> None:
        self._task, self._package = task, package
        self.name, self.function = task.module_path, task.func
        self.implicit_args = (None,) if task.takes_context else ()
        backend = task.get_backend()
        immediate = import_module(f"{package}.backends.immediate").ImmediateBackend
        self.runs_in_caller = isinstance(backend, immediate)
        self.can_defer = backend.supports_defer

    def starts_in(self) -> float:
        run_after = self._task.run_after
        return (run_after - timezone.now()).total_seconds() if run_after else 0

    def serialised(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        normalize_json = import_module(PACKAGES[self._package]).normalize_json
        return normalize_json(args), normalize_json(kwargs)

    def send(self, args: Args, kwargs: Kwargs, note: Note, delay: float) -> Any:
        task = self._task
        if self.can_defer and delay > max(self.starts_in(), 0):
            task = task.using(run_after=timezone.now() + timedelta(seconds=delay))
        return task.enqueue(*args, **{**kwargs, NOTE: note.write()})


class DjangoMessage(Message):
    def __init__(self, result: Any, package: str) -> None:
        self.task = DjangoTask(result.task, package)
        self.id, self.args, self.kwargs = result.id, result.args, result.kwargs
        self.note = Note.read(result.kwargs.get(NOTE))
        self.is_queued = not self.task.runs_in_caller

    def send_again(self, note: Note, delay: float) -> None:
        try:
            self.task.send(self.args, self.kwargs, note, delay)
        except Error:
            if not transactions_in_this_thread():
                close_old_connections()  # or the next try would use the broken one again
            raise


def package_of(task: object) -> str | None:
    modules = [cls.__module__ for cls in task.__class__.__mro__ if cls.__name__ == "Task"]
    return next((package for package in PACKAGES if f"{package}.base" in modules), None)


def watch(package: str) -> None:
    """Only a signal tells a task by which backend, queue and priority it has come."""
    signals = import_module(f"{package}.signals")
    signals.task_started.connect(_begin)
    signals.task_finished.connect(_end)


def _begin(task_result: Any, **signal: Any) -> None:
    if package := package_of(task_result.task):
        Delivery(DjangoMessage(task_result, package)).begin()


def _end(task_result: Any, **signal: Any) -> None:
    if (delivery := deliveries.running()) and delivery.message.id == task_result.id:
        errors = task_result.errors if task_result.status == "FAILED" else []
        delivery.end(bool(errors), bool(errors) and errors[-1].exception_class_path == _LOCK_LOST)
