"""Sending a Celery message again, as it came.

Celery's own way builds a new message from the running request. That forgets the serializer, the
text that hides the arguments in logs, and on quorum queues the queue. So the worker's main
process keeps the bytes and the route of each message that may come back, in an `Envelope` that
goes with the request to the process that runs it.
"""

from __future__ import annotations

import math
import re
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from celery.utils.quorum_queues import detect_quorum_queues
from kombu.transport import native_delayed_delivery as delayed

from ..names import Args, Kwargs
from .messages import NOTE, Note

# What Celery adds to a request's headers, and what a broker adds for one delivery.
_NOT_HEADERS = {"args", "kwargs", "properties", "reply_to", "correlation_id", "hostname"}
_NOT_HEADERS |= {"delivery_info", "compression", "redelivered", "x-delivery-count"}
# With these, RabbitMQ 3 takes a second trip through its delay queues for a cycle, and drops it.
_DEATH_HEADERS = ("x-death", "x-first-death-", "x-last-death-")
_NOT_PROPERTIES = {"application_headers", "content_type", "content_encoding", "body_encoding"}
_NOT_PROPERTIES |= {"delivery_info", "delivery_tag", "user_id", "MessageDeduplicationId"}
_NOT_PROPERTIES |= {"expiration"}  # the worker sees to the header `expires`, and reports it
_ROUTING = ("queue", "exchange", "routing_key", "priority")  # attributes of a task
_DELAY_IN_KEY = re.compile(rf"^(?:[01]\.){{{delayed.MAX_NUMBER_OF_BITS_TO_USE}}}")


class Envelope(NamedTuple):
    body: Any
    content_type: str | None  # None for protocol 1, whose body Celery has converted
    content_encoding: str | None
    compression: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    time_limit: float

    @staticmethod
    def attach_to(request: Any, worker: Any) -> None:
        """In the main process. `request` is a `celery.worker.request.Request`."""
        fields = request.request_dict
        for name in list(fields):
            if name.startswith(_DEATH_HEADERS):
                del fields[name]  # or the task's own retry would carry it
        exchange, routing_key = _route_of(request.delivery_info)
        envelope = Envelope(
            body=request.body,
            content_type=request.content_type,
            content_encoding=request.content_encoding,
            compression=fields.get("compression"),
            headers=_without(_NOT_HEADERS, fields),
            properties=_without(_NOT_PROPERTIES, fields["properties"]),
            exchange=exchange,
            routing_key=routing_key,
            time_limit=_time_limit(request, worker),
        )
        # Celery would take any other new field for a header, and send it with a retry.
        fields["properties"] = {**fields["properties"], NOTE: envelope}

    @staticmethod
    def of(context: Any) -> Envelope | None:
        """`context` is the `request` of a running task."""
        envelope: Envelope | None = (context.properties or {}).get(NOTE)
        return envelope

    def send(self, app: Any, note: Note, delay: float) -> None:
        exchange = self.exchange
        routing_key = self.routing_key
        if self._is_delayed_by_broker(app):
            delay = max(round(delay), 1)
            exchange = delayed.level_name(delayed.MAX_LEVEL)
            routing_key = delayed.calculate_routing_key(delay, routing_key)
        eta = datetime.now(timezone.utc) + timedelta(seconds=delay)
        headers = {**self.headers, "eta": eta.isoformat()}
        put_note(headers, note)
        with app.producer_or_acquire() as producer:
            producer.publish(
                self.body,
                content_type=self.content_type,
                content_encoding=self.content_encoding,
                serializer=app.conf.task_serializer,
                compression=self.compression,
                headers=headers,
                exchange=exchange,
                routing_key=routing_key,
                declare=self._exchanges(app)[:1],  # by which a Redis broker learns its type
                retry=app.conf.task_publish_retry,
                retry_policy=dict(app.conf.task_publish_retry_policy),
                **self.properties,
            )

    def has_usual_route(self, task: Any, args: Args, kwargs: Kwargs) -> bool:
        """Whether `task.delay()` would give the same queue and priority."""
        declared = {name: value for name in _ROUTING if (value := getattr(task, name, None))}
        try:
            usual = task.app.amqp.router.route(declared, task.name, args, kwargs, task)
            queue = usual["queue"]
        except Exception:  # the project's router may need something that only a sender has
            return False
        # Without an exchange, the routing key is a queue's name.
        usual_key = (usual.get("routing_key") or queue.routing_key) if self.exchange else queue.name
        has_usual_priority = (self.properties.get("priority") or 0) == (usual.get("priority") or 0)
        return has_usual_priority and self.routing_key == usual_key

    def is_broadcast(self, app: Any) -> bool:
        """Whether its route leads to several queues, as far as the app has declared them."""
        if not self.exchange:  # the routing key is a queue's name
            return False
        if any(exchange.type == "fanout" for exchange in self._exchanges(app)):
            return True
        is_delayed = self._is_delayed_by_broker(app)
        reached = set()
        for queue, binding in _bindings(app):
            exchange = binding.exchange
            # The delay queues pass a message on to every exchange that isn't direct.
            on_route = exchange.type != "direct" if is_delayed else exchange.name == self.exchange
            if on_route and _matches(binding, self.routing_key):
                reached.add(queue.name)
        return len(reached) > 1

    def _is_delayed_by_broker(self, app: Any) -> bool:
        """A worker on quorum queues can't hold a message until its time, and fetch others."""
        if not uses_quorum_queues(app):
            return False
        if self.exchange == delayed.CELERY_DELAYED_DELIVERY_EXCHANGE:
            return True
        return any(exchange.type != "direct" for exchange in self._exchanges(app))

    def _exchanges(self, app: Any) -> list[Any]:
        """Its own, as often as the app has declared it."""
        exchanges = [binding.exchange for _, binding in _bindings(app)]
        return [one for one in exchanges if self.exchange and one.name == self.exchange]


def put_note(headers: dict[str, Any], note: Note) -> None:
    """Tracers nest a copy of the headers, and workers of release 0.3 read only that."""
    headers[NOTE] = note.write()
    if isinstance(headers.get("headers"), dict):
        headers["headers"] = {**headers["headers"], NOTE: note.write()}


def uses_quorum_queues(app: Any) -> bool:
    driver = app.producer_pool.connections.connection.transport.driver_type
    return bool(detect_quorum_queues(app, driver)[0])


def _without(names: set[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _route_of(delivery_info: dict[str, Any]) -> tuple[str, str]:
    """After RabbitMQ's delay queues, the exchange is whichever of theirs the message last had."""
    routing_key = delivery_info["routing_key"] or ""
    if delay := _DELAY_IN_KEY.match(routing_key):
        return delayed.CELERY_DELAYED_DELIVERY_EXCHANGE, routing_key[delay.end() :]
    return delivery_info["exchange"] or "", routing_key


def _time_limit(request: Any, worker: Any) -> float:
    """The sooner of the two. Each is the message's, or the task's, or the worker's."""
    hard, soft = request.time_limits
    hard = hard or request.task.time_limit or worker.time_limit
    soft = soft or request.task.soft_time_limit or worker.soft_time_limit
    return float(min(hard or math.inf, soft or math.inf))


def _bindings(app: Any) -> list[tuple[Any, Any]]:
    """Each queue, with each thing that has an `exchange` and a `routing_key` for it."""
    queues = app.amqp.queues.values()
    pairs = [(queue, binding) for queue in queues for binding in queue.bindings or [queue]]
    return [(queue, binding) for queue, binding in pairs if binding.exchange]


def _matches(binding: Any, routing_key: str) -> bool:
    if binding.exchange.type != "topic":
        return bool(binding.routing_key == routing_key)
    wildcards = {"*": r"\.[^.]+", "#": r"(?:\.[^.]+)*"}
    words = binding.routing_key.split(".")
    pattern = "".join(wildcards.get(word, re.escape(f".{word}")) for word in words)
    return re.fullmatch(pattern, f".{routing_key}") is not None
