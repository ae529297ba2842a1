"""The tasks of `db_worker` and of its sender."""

import contextvars
import sys
from importlib import import_module

import django

from django_redislock.tasks import enqueue_once

from . import jobs

django.setup()

from django_tasks_db.models import DBTaskResult  # noqa: E402

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
signals = import_module(f"{PACKAGE}.signals")

PAYLOAD = {"rows": [1, 2]}
SEEN_IF_PLAIN = {"payload": "None", "queue": "default", "priority": 0}
SEEN_IF_SPECIAL = {"payload": repr(PAYLOAD), "queue": "second", "priority": 3}

_running = contextvars.ContextVar("task")


def _register(kind, function):
    """A worker finds a task by its function's module and name."""
    function.__module__ = __name__
    function.__name__ = function.__qualname__ = kind
    task = import_module(PACKAGE).task(function)
    setattr(sys.modules[__name__], kind, task)
    return task


def _options_seen():
    task = _running.get()
    return {"queue": task.queue_name, "priority": task.priority}


TASKS = jobs.define(_register, _options_seen)


def send(kind, args, kwargs, special=False, flow=None):
    """Returns the id of the task's result, if one was queued. There are no chains here."""
    task = TASKS[kind]
    if special:
        task = task.using(queue_name="second", priority=3)
        kwargs = {**kwargs, "payload": PAYLOAD}
    if kind in ("unique", "delayed"):
        result = enqueue_once(task, *args, **kwargs)
    else:
        result = task.enqueue(*args, **kwargs)
    return result and result.id


def record_delivery(task_result, **signal):
    _running.set(task_result.task)
    jobs.record("received", job=task_result.args[1], id=task_result.id)


def record_result(task_result, **signal):
    details = {"job": task_result.args[1], "id": task_result.id}
    if task_result.status == "SUCCESSFUL":
        jobs.record("succeeded", **details)
    elif task_result.status == "FAILED":
        jobs.record("failed", **details, error=task_result.errors[-1].exception_class_path)


signals.task_started.connect(record_delivery)
signals.task_finished.connect(record_result)


def deliver_again(count):
    latest = DBTaskResult.objects.successful().order_by("-finished_at")[:count]
    DBTaskResult.objects.filter(pk__in=[row.pk for row in latest]).update(status="READY")


def deliver_what_is_held(living_workers):
    """This queue leaves a killed worker's task running for ever. Returns how many there were."""
    rows = [r for r in DBTaskResult.objects.running() if r.worker_ids[-1] not in living_workers]
    return DBTaskResult.objects.filter(pk__in=[row.pk for row in rows]).update(status="READY")
