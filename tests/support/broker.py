"""A Celery app whose messages stay in this process. Celery itself builds and reads them."""

import collections
import contextlib
import time
from datetime import datetime
from types import SimpleNamespace

import kombu
from celery import Celery, signals
from celery.app.trace import build_tracer
from celery.worker.request import Request
from kombu import serialization


class Queue(collections.deque):
    """In place of a Celery app's broker. The test says when a message is run.

    A message is a dict of its headers, its arguments, and the like. Its worker has a time limit
    of `time_limit`, whose default is too short to stand in line for a lock.
    """

    def __init__(self, time_limit=0.01, **settings):
        self.app = Celery("shop", broker="memory://", fixups=[], set_as_current=False)
        self.app.conf.update(task_publish_retry=False, **settings)
        channel = self.app.connection_for_write().default_channel
        channel.basic_publish = self._publish
        producer = kombu.Producer(channel, auto_declare=False)
        self.app.producer_or_acquire = lambda given=None: contextlib.nullcontext(producer)
        self.before_publish = self.after_publish = lambda: None
        self.time_limit = time_limit

    def task(self, **options):
        def register(function):
            function.__name__ = function.__name__.replace("<lambda>", "task")  # as Celery needs
            return self.app.task(shared=False, lazy=False, **options)(function)

        return register

    def _publish(self, wire, exchange, routing_key, **options):
        kind = wire["content-type"]
        args, kwargs, _ = serialization.loads(wire["body"], kind, wire["content-encoding"], [kind])
        headers = wire["headers"]
        eta = headers["eta"] and datetime.fromisoformat(headers["eta"])
        message = {
            **headers,
            "name": headers["task"],
            "args": args,
            "kwargs": kwargs,
            "priority": wire["properties"]["priority"],
            "countdown": eta and eta.timestamp() - time.time(),
            "route": {"exchange": exchange, "routing_key": routing_key},
            "wire": wire,
        }
        self.before_publish()
        self.append(message)
        self.after_publish()

    def run_next(self):
        return self.run(self.popleft())

    def run(self, message):
        """Returns its result, or the error for which it failed or was sent again."""
        request = self._receive(message)
        fields = {**request.request_dict, **request.message.payload[2]}
        tracer = build_tracer(request.task.name, request.task, app=self.app)
        traced = tracer(request.id, request.args, request.kwargs, fields)
        if not traced.info:
            return traced.retval
        return getattr(traced.info.retval, "exc", None) or traced.info.retval

    def expire(self, message):
        """What a worker does with a message that has expired or been revoked."""
        self._receive(message)._announce_revoked("expired", False, None, True)

    def _receive(self, message):
        wire = message["wire"]
        received = kombu.Message(
            wire["body"],
            content_type=wire["content-type"],
            content_encoding=wire["content-encoding"],
            headers=dict(wire["headers"]),
            properties=wire["properties"],
            delivery_info=message["route"],
            accept=[wire["content-type"]],
        )
        request = Request(received, app=self.app)
        worker = SimpleNamespace(time_limit=self.time_limit, soft_time_limit=None)
        signals.task_received.send(_Consumer(worker), request=request)
        return request


class _Consumer:
    def __init__(self, controller):
        self.controller = controller
