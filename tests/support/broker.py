"""A Celery app whose messages stay in this process."""

import collections
import time
from datetime import datetime, timezone

from celery import Celery, signals, uuid
from celery.app.task import Context
from celery.app.trace import build_tracer


class Queue(collections.deque):
    """In place of a Celery app's broker. The test says when a message is run."""

    def __init__(self):
        self.app = Celery("shop", broker="memory://", fixups=[], set_as_current=False)
        self.app.send_task = self._send
        self.before_publish = self.after_publish = lambda: None

    def task(self, **options):
        def register(function):
            function.__name__ = function.__name__.replace("<lambda>", "task")  # as Celery needs
            return self.app.task(shared=False, lazy=False, **options)(function)

        return register

    def _send(self, name, args, kwargs, task_id=None, countdown=None, retries=0, **options):
        eta = countdown and datetime.fromtimestamp(time.time() + countdown, timezone.utc)
        own = {"id": task_id or uuid(), "retries": retries, "eta": eta and eta.isoformat()}
        headers = {**(options.get("headers") or {}), **own}
        signal = {"sender": name, "body": (args, kwargs, {}), "headers": headers}
        signals.before_task_publish.send(**signal)
        self.before_publish()
        custom = {key: value for key, value in headers.items() if key not in own}
        call = {"name": name, "args": args, "kwargs": kwargs, "countdown": countdown}
        self.append({**options, **own, **call, "headers": custom or None})
        self.after_publish()
        signals.after_task_publish.send(**signal)
        return self.app.AsyncResult(own["id"])

    def run_next(self):
        return self.run(self.popleft())

    def run(self, message):
        """Returns its result, or the error for which it failed or was sent again."""
        task, args, kwargs = self.app.tasks[message["name"]], message["args"], message["kwargs"]
        tracer = build_tracer(task.name, task, app=self.app)
        traced = tracer(message["id"], args, kwargs or {}, _request(message))
        if not traced.info:
            return traced.retval
        return getattr(traced.info.retval, "exc", None) or traced.info.retval

    def expire(self, message):
        """What a worker does with a message that has expired or been revoked."""
        request = Context(_request(message), args=message["args"], kwargs=message["kwargs"])
        signals.task_revoked.send(self.app.tasks[message["name"]], request=request, expired=True)


def _request(message):
    return {key: message[key] for key in ("id", "retries", "headers")}
