"""Celery's tasks, messages and signals. It is imported only where Celery is."""

from __future__ import annotations

import time
import weakref
from datetime import datetime
from typing import Any

from celery import signals, states, uuid
from celery.app.task import Context
from celery.exceptions import Retry, TimeLimitExceeded, WorkerLostError
from celery.utils.quorum_queues import detect_quorum_queues
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization

from ..exceptions import LockError, LockLost
from ..names import bound_method_in
from . import deliveries
from .deliveries import Delivery
from .messages import NOTE, Args, Kwargs, Message, Note, Task

# In a worker's main process: the requests with a note, for as long as Celery keeps them.
_received: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class CeleryTask(Task):
    can_defer = True

    def __init__(self, task: Any, **options: Any) -> None:
        """The options are those of `apply_async()`."""
        self._task, self._options = task, options
        self.name, self.function = task.name, task.run
        method = bound_method_in(self.function)
        self.implicit_args = (method.__self__,) if method else ()
        self.runs_in_caller = task.app.conf.task_always_eager

    def starts_in(self) -> float:
        return self._options.get("countdown") or _seconds_until(self._options.get("eta"))

    def serialised(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        # Celery 5.7 dumps pydantic models before its serializer sees them, by no public name.
        dump_models = getattr(self._task, "_dump_pydantic_arguments", None)
        if dump_models and self._task.serializer != "pickle":
            args, kwargs = dump_models(args, kwargs)
        kind, encoding, data = serialization.dumps((args, kwargs), self._task.serializer)  # type: ignore[no-untyped-call]
        args, kwargs = serialization.loads(data, kind, encoding, accept=[kind])  # type: ignore[no-untyped-call]
        return tuple(args), kwargs

    def send(self, args: Args, kwargs: Kwargs, note: Note, delay: float) -> Any:
        options = {"task_id": uuid(), **self._options}
        note = note._replace(message=_key(options["task_id"], 0))
        options["headers"] = {**options.get("headers", {}), NOTE: note.write()}
        if delay > max(self.starts_in(), 0):
            options.update(countdown=_countdown(self._task, delay), eta=None)
        return self._task.apply_async(args, kwargs, **options)


class CeleryMessage(Message):
    def __init__(self, task: Any, request: Any) -> None:
        self._task, self._request = task, request
        self.task, self.args, self.kwargs = CeleryTask(task), request.args, request.kwargs
        self.note = Note.read((request.headers or {}).get(NOTE))
        self.is_queued = not request.is_eager
        self.id, self.key = request.id, _key(request.id, request.retries)
        self.retry = request.id if request.retries else ""

    def send_again(self, note: Note, delay: float) -> None:
        # As retry() does, without counting. The id, the chain and the chord go along.
        again = self._task.signature_from_request(
            self._request, self.args, self.kwargs, countdown=_countdown(self._task, delay)
        )
        again.apply_async(headers={**(again.options["headers"] or {}), NOTE: note.write()})

    def step_aside(self, reason: LockError | None, delay: float) -> None:
        raise Retry(exc=reason, when=round(delay, 1))


def watch() -> None:
    """Connecting a receiver again does nothing."""
    signals.task_prerun.connect(_begin)
    signals.task_postrun.connect(_end)
    signals.before_task_publish.connect(_before_publish)
    signals.after_task_publish.connect(_after_publish)
    signals.task_received.connect(_remember)
    signals.task_revoked.connect(_revoked)
    signals.task_failure.connect(_failed)


def _begin(task: Any, **signal: Any) -> None:
    Delivery(CeleryMessage(task, task.request)).begin()


def _end(task_id: str, state: str | None, retval: object, **signal: Any) -> None:
    if (delivery := deliveries.running()) and delivery.message.id == task_id:
        delivery.end(state not in (states.SUCCESS, states.RETRY), isinstance(retval, LockLost))


def _before_publish(sender: str, headers: dict[str, Any], body: Any, **signal: Any) -> None:
    """A message with the running one's id does this run's work if it is the same call."""
    delivery = deliveries.running()
    if not (delivery and delivery.note.mark and headers.get("id") == delivery.message.id):
        return
    key = _key(headers["id"], headers["retries"])
    if not delivery.is_call(sender, body[0], body[1]):
        headers[NOTE] = delivery.note._replace(message="").write()
    elif key != delivery.message.key:
        headers[NOTE] = delivery.note._replace(message=key).write()
        delivery.before_retry(_seconds_until(headers["eta"]))


def _after_publish(headers: dict[str, Any], **signal: Any) -> None:
    if (delivery := deliveries.running()) and headers.get("id") == delivery.message.id:
        delivery.after_retry()


def _remember(request: Any, **signal: Any) -> None:
    if NOTE in request.request_dict:
        _received[request.id] = request


def _revoked(sender: Any, request: Any, **signal: Any) -> None:
    """Also sent for a message that has expired."""
    Delivery(CeleryMessage(sender, request)).remove_mark()


def _failed(sender: Any, task_id: str, exception: BaseException, **signal: Any) -> None:
    """A process that is killed can't end its delivery, so the main one sees to the mark."""
    request = _received.get(task_id)
    if request and isinstance(exception, WorkerLostError | TimeLimitExceeded):
        _revoked(sender, Context(request.request_dict))


def _key(task_id: str, retries: int) -> str:
    return f"{task_id} {retries}"


def _countdown(task: Any, delay: float) -> float:
    """For quorum queues, Celery rounds a countdown down to whole seconds, and refuses 0."""
    if delay < 1:
        driver = task.app.producer_pool.connections.connection.transport.driver_type
        if detect_quorum_queues(task.app, driver)[0]:
            return 1
    return delay


def _seconds_until(eta: datetime | str | None) -> float:
    if not eta:
        return 0
    seconds: float = maybe_make_aware(maybe_iso8601(eta)).timestamp() - time.time()
    return seconds
