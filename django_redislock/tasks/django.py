"""The tasks, messages and signals of `django.tasks`, and of its backport.

That API can't put a running task back into its queue: whatever the function does, the worker
stores a success or a failure. So a run that comes back is a new task, and the first one fails
with an error that names it. On django-tasks-db we put the task's own row back instead.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any, NoReturn

from django.db import Error, close_old_connections
from django.utils import timezone

from ..exceptions import LockError, LockLost
from ..names import Args, Kwargs
from ..orm.transaction import transactions_in_this_thread
from . import deliveries
from .backlog import PAUSE_IN_OUTAGE
from .deliveries import Delivery
from .messages import NOTE, Message, Note, Task
from .rules import may_come_back

logger = logging.getLogger("django_redislock")

# For each package, the module that has its normalize_json().
PACKAGES = {"django.tasks": "django.utils.json", "django_tasks": "django_tasks.utils"}

_LOCK_LOST = f"{LockLost.__module__}.{LockLost.__qualname__}"


class RunPostponed(LockError):
    """The task's work is not done, and it has been queued again."""


class DjangoTask(Task):
    def __init__(self, task: Any, package: str) -> None:
        self._task = task
        self._package = package
        self.name = task.module_path
        self.function = task.func
        self.implicit_args = (None,) if task.takes_context else ()
        backend = task.get_backend()
        immediate = import_module(f"{package}.backends.immediate").ImmediateBackend
        self.runs_in_caller = isinstance(backend, immediate)
        self.can_defer = backend.supports_defer

    def starts_in(self) -> float:
        run_after = self._task.run_after
        return (run_after - timezone.now()).total_seconds() if run_after else 0

    def chosen_options(self) -> Kwargs:
        """What `using()` has changed. A worker finds the task as it was declared by its path."""
        declared = getattr(import_module(self.function.__module__), self._task.name, self._task)
        return {
            name: getattr(self._task, name)
            for name in ("backend", "queue_name", "priority")
            if getattr(self._task, name) != getattr(declared, name, None)
        }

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
        self.id = result.id
        self.args = result.args
        self.kwargs = result.kwargs
        self.note = Note.read(result.kwargs.get(NOTE))
        self.is_queued = not self.task.runs_in_caller
        self._follower = "a result that the log will name"
        self._send_at_end: Callable[[], None] | None = None

    def send_again(self, note: Note, delay: float) -> None:
        send = functools.partial(self._send_follower, note, delay)
        if transactions_in_this_thread():  # our error will roll it back, and the new task with it
            self._send_at_end = send
            return
        try:
            send()
        except Error:
            close_old_connections()  # or the next try would use the broken one again
            raise

    def step_aside(self, reason: LockError | None, delay: float, has_twin: bool) -> NoReturn:
        raise RunPostponed(
            f"Task {self.task.name} has not done its work yet. It follows as {self._follower}."
        ) from reason

    def leave_to_twin(self) -> None:
        """Twins have a result each here. This one's is a success, since the work is done."""

    def finish(self) -> None:
        if self._send_at_end:
            _through_an_outage(self._send_at_end)

    def _send_follower(self, note: Note, delay: float) -> None:
        result = self.task.send(self.args, self.kwargs, note, delay)
        self._follower = f"result {result.id}"
        logger.info("Task %s, result %s, follows as %s.", self.task.name, self.id, self._follower)


class RowMessage(DjangoMessage):
    """A row of django-tasks-db, which has no public way to be queued again.

    Its worker ends a task by calling one of two methods of the row that it has given us. We
    replace both on that instance, so the row goes from running to ready with no state between.
    """

    def __init__(self, result: Any, package: str) -> None:
        super().__init__(result, package)
        self._row = result.db_result
        self._follower = f"the same result, {result.id}"

    def send_again(self, note: Note, delay: float) -> None:
        def put_back(outcome: object = None) -> None:
            _through_an_outage(lambda: self._put_back(note, delay))

        if self._row.status == "RUNNING":
            self._row.set_successful = put_back
            self._row.set_failed = put_back
        else:  # the worker has stored the failure of a run that lost its lock
            put_back()

    def _put_back(self, note: Note, delay: float) -> None:
        row = self._row
        kwargs = {**row.args_kwargs["kwargs"], NOTE: note.write()}
        changes = {
            "status": "READY",
            "run_after": timezone.now() + timedelta(seconds=delay),
            "args_kwargs": {**row.args_kwargs, "kwargs": kwargs},
            "worker_ids": row.worker_ids[:-1],  # they count the task's attempts
            "started_at": None,
            "finished_at": None,
            "exception_class_path": "",
            "traceback": "",
        }
        type(row).objects.filter(pk=row.pk).update(**changes)
        for field, value in changes.items():  # the worker reports from this instance
            setattr(row, field, value)


def _through_an_outage(send: Callable[[], None]) -> None:
    """This worker has the only copy of the message, so it doesn't give up."""
    while True:
        try:
            return send()
        except Error as error:
            logger.warning("A task waits, since it can't be queued again: %r", error)
            close_old_connections()
            time.sleep(PAUSE_IN_OUTAGE)


def package_of(task: object) -> str | None:
    modules = [cls.__module__ for cls in task.__class__.__mro__ if cls.__name__ == "Task"]
    return next((package for package in PACKAGES if f"{package}.base" in modules), None)


@functools.cache
def watch(package: str) -> None:
    """Only a signal tells a task by which backend, queue and priority it has come."""
    signals = import_module(f"{package}.signals")
    signals.task_started.connect(_begin)
    signals.task_finished.connect(_end)


def _begin(task_result: Any, **signal: Any) -> None:
    package = package_of(task_result.task)
    if package and may_come_back(task_result.task.func):
        is_row = type(task_result).__module__ == "django_tasks_db.backend"
        message_class = RowMessage if is_row else DjangoMessage
        Delivery(message_class(task_result, package)).begin()


def _end(task_result: Any, **signal: Any) -> None:
    delivery = deliveries.running()
    message = delivery.message if delivery else None
    if not (delivery and isinstance(message, DjangoMessage) and message.id == task_result.id):
        return
    errors = task_result.errors if task_result.status == "FAILED" else []
    lock_lost = bool(errors) and errors[-1].exception_class_path == _LOCK_LOST
    delivery.end(succeeded=task_result.status == "SUCCESSFUL", lock_lost=lock_lost)
    message.finish()
