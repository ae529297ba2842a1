"""Celery's tasks, messages and signals. It is imported only where Celery 5.5 or later is."""

from __future__ import annotations

import functools
import time
import weakref
from datetime import datetime
from typing import Any, NoReturn

import celery
from celery import signals, states, uuid
from celery.app.task import Context
from celery.canvas import Signature
from celery.exceptions import Ignore, NotRegistered, Retry, TimeLimitExceeded, WorkerLostError
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization

from ..exceptions import InvalidLock, LockError, LockLost
from ..leases.outcome import has_succeeded
from ..names import Args, Kwargs, bound_method_in
from . import deliveries
from .deliveries import Delivery
from .envelopes import Envelope, put_note, uses_quorum_queues
from .messages import NOTE, Message, Note, Task
from .rules import may_come_back

# Options that say when and through what a message is sent, and not what its run does.
_WHEN_AND_HOW = {"countdown", "eta", "producer", "connection"}

# In a worker's main process: the requests with a note, for as long as Celery keeps them.
_received: weakref.WeakSet[Any] = weakref.WeakSet()


class CeleryTask(Task):
    can_defer = True

    def __init__(self, task: Any, **options: Any) -> None:
        """The options are those of `apply_async()`."""
        self._task = task
        self._options = options
        self.name = task.name
        self.function = task.run
        method = bound_method_in(self.function)
        self.implicit_args = (method.__self__,) if method else ()
        self.runs_in_caller = task.app.conf.task_always_eager

    def starts_in(self) -> float:
        return self._options.get("countdown") or _seconds_until(self._options.get("eta"))

    def chosen_options(self) -> Kwargs:
        return {
            name: value
            for name, value in self._options.items()
            if value is not None and name not in _WHEN_AND_HOW
        }

    def serialised(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        serializer = self._options.get("serializer") or self._task.serializer
        # Celery 5.7 dumps pydantic models before its serializer sees them, by no public name.
        dump_models = getattr(self._task, "_dump_pydantic_arguments", None)
        if dump_models and serializer != "pickle":
            args, kwargs = dump_models(args, kwargs)
        kind, encoding, data = serialization.dumps((args, kwargs), serializer)  # type: ignore[no-untyped-call]
        args, kwargs = serialization.loads(data, kind, encoding, accept=[kind])  # type: ignore[no-untyped-call]
        return tuple(args), kwargs

    def send(self, args: Args, kwargs: Kwargs, note: Note, delay: float) -> Any:
        options = dict(self._options)
        if options.get("expires") or self._task.expires:
            note = note.on_its_own()  # a worker revokes the id of a message that has expired
        # Twins have one result, so that it follows whichever of them does the work.
        options["task_id"] = options.get("task_id") or note.run or uuid()
        options["headers"] = dict(options.get("headers") or {})
        put_note(options["headers"], note._replace(message_key=_key(options["task_id"], retries=0)))
        if delay > max(self.starts_in(), 0):
            # For quorum queues, Celery rounds a countdown down to whole seconds, and refuses 0.
            is_too_short = delay < 1 and uses_quorum_queues(self._task.app)
            options.update(countdown=1 if is_too_short else delay, eta=None)
        return self._task.apply_async(args, kwargs, **options)


def adapt(task: object, args: Args, kwargs: Kwargs) -> tuple[Task, Args, Kwargs] | None:
    """None unless it is a task or a signature of Celery's."""
    if isinstance(task, celery.Task):
        return CeleryTask(task), args, kwargs
    if isinstance(task, Signature):
        return _from_signature(task, args, kwargs)
    return None


def _from_signature(signature: Any, args: Args, kwargs: Kwargs) -> tuple[Task, Args, Kwargs]:
    """The call that `signature.delay(*args, **kwargs)` would make."""
    if signature.subtask_type:
        raise InvalidLock(
            f"enqueue_once() takes the signature of one task, not a {signature.subtask_type}."
        )
    try:
        task = signature.type
    except NotRegistered:
        raise InvalidLock(
            f"Task {signature.task} is not known here, so enqueue_once() can't name its runs. "
            "Import the module that defines it."
        ) from None
    call = signature.clone(args, kwargs)
    return CeleryTask(task, **call.options), tuple(call.args), call.kwargs


class CeleryMessage(Message):
    def __init__(self, task: Any, request: Any) -> None:
        self._app = task.app
        self._envelope = Envelope.of(request)
        self.task = CeleryTask(task)
        self.args = request.args
        self.kwargs = request.kwargs
        self.id = request.id
        self.message_key = _key(request.id, request.retries)
        self.retry = request.id if request.retries else ""
        # If a tracer has nested a `headers` in the headers, `request.headers` is only that one.
        # The outer ones are attributes of the request, unless the task runs in its sender.
        self.note = Note.read(request.get(NOTE) or (request.headers or {}).get(NOTE))
        self._celery_task = task
        self._can_expire = bool(request.expires)
        self.is_queued = self._envelope is not None
        if self._envelope:
            self.is_broadcast = self._envelope.is_broadcast(task.app)
            self.time_limit = self._envelope.time_limit

    def may_have_unknown_options(self) -> bool:
        if self._can_expire or not self._envelope:
            return self._can_expire
        return not self._envelope.has_usual_route(self._celery_task, self.args, self.kwargs)

    def send_again(self, note: Note, delay: float) -> None:
        assert self._envelope
        self._envelope.send(self._app, note, delay)

    def step_aside(self, reason: LockError | None, delay: float, has_twin: bool) -> NoReturn:
        if has_twin:  # storing a state could overwrite the twin's
            raise Ignore
        raise Retry(exc=reason, when=round(delay, 1))

    def leave_to_twin(self) -> None:
        raise Ignore


@functools.cache
def watch() -> None:
    signals.task_received.connect(_receive)
    signals.task_prerun.connect(_begin)
    signals.task_postrun.connect(_end)
    signals.before_task_publish.connect(_before_publish)
    signals.after_task_publish.connect(_after_publish)
    signals.task_revoked.connect(_revoked)
    signals.task_failure.connect(_failed)


# In the process that runs a task.


def _begin(task: Any, **signal: Any) -> None:
    if may_come_back(task.run):
        Delivery(CeleryMessage(task, task.request)).begin()


def _end(task_id: str, state: str | None, retval: object, **signal: Any) -> None:
    if delivery := _delivery_of(task_id):
        has_raised = state != states.SUCCESS
        error = retval if has_raised and isinstance(retval, BaseException) else None
        has_outcome = error is not None or not has_raised  # not if the process is exiting
        succeeded = has_outcome and has_succeeded(error, result=retval)
        delivery.end(succeeded=succeeded, lock_lost=isinstance(error, LockLost))


def _before_publish(sender: str, headers: dict[str, Any], body: Any, **signal: Any) -> None:
    """A message with the running one's id does this run's work if it is the same call."""
    delivery = _delivery_of(headers.get("id"))
    if not (delivery and delivery.next_note.mark):
        return
    note = delivery.next_note.on_its_own()
    if not delivery.is_call(sender, args=body[0], kwargs=body[1]):
        put_note(headers, note._replace(message_key=""))
        return
    key = _key(headers["id"], headers["retries"])
    put_note(headers, note._replace(message_key=key))
    if key != delivery.message.message_key:
        delivery.before_retry(_seconds_until(headers["eta"]))


def _after_publish(headers: dict[str, Any], **signal: Any) -> None:
    if delivery := _delivery_of(headers.get("id")):
        delivery.after_retry()


def _delivery_of(task_id: str | None) -> Delivery | None:
    delivery = deliveries.running()
    return delivery if delivery and delivery.message.id == task_id else None


# In the worker's main process.


def _receive(sender: Any, request: Any, **signal: Any) -> None:
    if may_come_back(request.task.run):
        Envelope.attach_to(request, worker=sender.controller)
    if NOTE in request.request_dict:
        _received.add(request)


def _revoked(sender: Any, request: Any, **signal: Any) -> None:
    """Also sent for a message that has expired."""
    Delivery(CeleryMessage(sender, request)).remove_mark()


def _failed(sender: Any, task_id: str, exception: BaseException, **signal: Any) -> None:
    """A process that is killed can't end its delivery, so the main one sees to the mark."""
    if not isinstance(exception, WorkerLostError | TimeLimitExceeded):
        return
    for request in list(_received):
        if request.id == task_id:
            _revoked(sender, Context(request.request_dict))


def _key(task_id: str, retries: int) -> str:
    return f"{task_id} {retries}"


def _seconds_until(eta: datetime | str | None) -> float:
    if not eta:
        return 0
    seconds: float = maybe_make_aware(maybe_iso8601(eta)).timestamp() - time.time()
    return seconds
