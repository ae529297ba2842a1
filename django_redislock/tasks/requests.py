"""The sender's side: asking for a run."""

from __future__ import annotations

import functools
from typing import Any

from ..backends import get_backend
from ..exceptions import InvalidLock
from ..names import in_namespace
from ..orm.transaction import transactions_in_this_thread
from .commits import CallersContext, after_commit
from .marks import Mark, mark_name
from .messages import Args, Kwargs, Note, Task
from .rules import rules_of


class RunRequest:
    """All that it depends on is read at the call, while a transaction can still roll back."""

    def __init__(self, task: Task, args: Args, kwargs: Kwargs) -> None:
        if not (rules := rules_of(task.function)):
            raise InvalidLock(
                f"Task {task.name} has no @unique(...) below its task decorator, so enqueue_once() "
                "has no name for its runs. A decorator between the two must use functools.wraps."
            )
        if rules.delay and not (task.can_defer or task.runs_in_caller):
            raise InvalidLock(
                f"Task {task.name} has a delay, and its backend can't defer a task. "
                "Leave delay out, or use a backend with supports_defer."
            )
        self._task, self._rules, self._args, self._kwargs = task, rules, args, kwargs
        self._config = get_backend(rules.options.using).config
        all_args = (*task.implicit_args, *args)
        rules.signature.bind(*all_args, **kwargs)
        self._names = rules.names(all_args, kwargs)

    def make(self) -> Any:
        """Returns the queue's result if a message was sent now."""
        note = self._note()
        if not (transactions := transactions_in_this_thread()):
            return self._send(note)
        self._args, self._kwargs = self._task.serialised(self._args, self._kwargs)
        context = CallersContext()
        after_commit(
            [transaction.connection for transaction in transactions],
            check=lambda: context.run(self._check_tenant, note),
            action=lambda: context.run(self._send, note),
        )
        return None

    def make_for_beat(self, entry: str, is_apart: bool) -> Any:
        """An entry that is apart shares its mark with nobody, and so is any with a namespace.

        Beat has no tenant, while a worker may find one in the entry's headers or arguments. So
        the worker decides the namespace, and calls a callable key again.
        """
        if not (is_apart or self._config.namespace):
            return self._send(self._note())
        mark = f"{mark_name(self._names, '', self._task.name)}@beat:{entry}"
        names = () if self._rules.has_callable_key else self._names
        return self._send(Note(mark, None if self._config.namespace else "", names))

    def _note(self) -> Note:
        stored = in_namespace(self._names, self._config)
        prefix = stored[0].removesuffix(self._names[0])
        return Note(mark_name(stored, prefix, self._task.name), prefix, self._names)

    def _check_tenant(self, at_the_call: Note) -> None:
        try:
            if self._note() == at_the_call:
                return
            cause = None
        except Exception as error:  # as NAMESPACE may raise where there is no tenant
            cause = error
        raise InvalidLock(
            f"Task {self._task.name} was asked for under the tenant {at_the_call.prefix!r}, which "
            "is no longer the current one at the commit, when the task is sent. Put the "
            "transaction inside the tenant's block, or keep the tenant in a ContextVar."
        ) from cause

    def _send(self, note: Note) -> Any:
        task, rules = self._task, self._rules
        send = functools.partial(task.send, self._args, self._kwargs, delay=rules.delay)
        if task.runs_in_caller:  # it is never queued
            return send(note._replace(mark=""))
        if (starts_in := task.starts_in()) <= rules.delay:
            return Mark(note.mark, task.name, rules).publish_once(lambda: send(note))
        # A run for now and a run for later can't stand in for each other.
        note = note._replace(mark=f"{note.mark}@later")
        return Mark(note.mark, task.name, rules).publish_for(lambda: send(note), starts_in)
