"""The sender's side: asking for a run."""

from __future__ import annotations

from typing import Any

from ..backends import get_backend
from ..exceptions import InvalidLock
from ..names import Args, Kwargs, in_namespace
from ..orm.transaction import transactions_in_this_thread
from .commits import CallersContext, after_commit
from .marks import Mark, Run
from .merging import mark_name, variant_of
from .messages import Note, Task
from .rules import rules_of


class RunRequest:
    """All that it depends on is read at the call, while a transaction can still roll back."""

    def __init__(self, task: Task, args: Args, kwargs: Kwargs) -> None:
        rules = rules_of(task.function)
        if not rules:
            raise InvalidLock(
                f"Task {task.name} has no @unique(...) below its task decorator, so enqueue_once() "
                "has no name for its runs. A decorator between the two must use functools.wraps."
            )
        can_delay = task.can_defer or task.runs_in_caller
        if rules.delay and not can_delay:
            raise InvalidLock(
                f"Task {task.name} has a delay, and its backend can't defer a task. "
                "Leave delay out, or use a backend with supports_defer."
            )
        self._task = task
        self._rules = rules
        self._args = args
        self._kwargs = kwargs
        self._config = get_backend(rules.options.using).config
        all_args = (*task.implicit_args, *args)
        unnamed = rules.unnamed_arguments(all_args, kwargs, implicit=len(task.implicit_args))
        self._variant = variant_of(unnamed, task.chosen_options())
        self._names = rules.names(all_args, kwargs)

    def make(self) -> Any:
        """Returns the queue's result if a message was sent now."""
        note = self._note()
        transactions = transactions_in_this_thread()
        if not transactions:
            return self._send(note)
        connections = [transaction.connection for transaction in transactions]
        for connection in connections:
            if not connection.in_atomic_block:  # Django has no commit hooks there
                raise InvalidLock(
                    f"Task {self._task.name} can't wait for the commit on {connection.alias!r}, "
                    "where autocommit is off. Commit first, and then call enqueue_once()."
                )
        self._args, self._kwargs = self._task.serialised(self._args, self._kwargs)
        context = CallersContext()
        after_commit(
            connections,
            check=lambda: context.run(self._check_tenant, note),
            action=lambda: context.run(self._send, note),
        )
        return None

    def make_for_beat(self, entry: str, is_apart: bool) -> Any:
        """An entry that is apart shares its mark with nobody, and so is any with a namespace.

        Beat has no tenant, while a worker may find one in the entry's headers or arguments. So
        the worker decides the namespace, and calls a callable key again.
        """
        has_namespace = self._config.namespace is not None
        if not (is_apart or has_namespace):
            return self._send(self._note())
        shared_mark = mark_name(self._names, "", self._task.name, self._variant)
        note = Note(
            mark=f"{shared_mark}@beat:{entry}",
            prefix=None if has_namespace else "",
            names=() if self._rules.has_callable_key else self._names,
        )
        return self._send(note)

    def _note(self) -> Note:
        stored = in_namespace(self._names, self._config)
        prefix = stored[0].removesuffix(self._names[0])
        mark = mark_name(stored, prefix, self._task.name, self._variant)
        return Note(mark=mark, prefix=prefix, names=self._names)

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
        task = self._task
        if task.runs_in_caller:  # it is never queued
            return self._publish(note._replace(mark=""))
        starts_in = task.starts_in()
        if starts_in <= self._rules.delay:
            mark = Mark(note.mark, task.name, self._rules)
            return mark.publish_once(lambda run: self._publish(_for_run(note, run)))
        # A run for now and a run for later can't stand in for each other.
        later = note._replace(mark=f"{note.mark}@later")
        mark = Mark(later.mark, task.name, self._rules)
        return mark.publish_for(lambda: self._publish(later), starts_in)

    def _publish(self, note: Note) -> Any:
        delay = 0 if note.spare else self._rules.delay  # a spare's run is overdue
        return self._task.send(self._args, self._kwargs, note, delay)


def _for_run(note: Note, run: Run) -> Note:
    return note._replace(run=run.id, spare=run.spares > 0)
