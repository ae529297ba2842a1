"""The sender's side: asking for a run."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...backends import get_backend
from ...exceptions import InvalidLock
from ...orm.transaction import transactions_in_this_thread
from ..names import in_namespace
from .marks import Mark, mark_name
from .queues import Args, Kwargs, Note, Task
from .rules import rules_of


def request_run(task: Task, args: Args, kwargs: Kwargs) -> None:
    """Whatever is wrong with the call is raised here, while a transaction can still roll back."""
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
    using, all_args = rules.options.using, (*task.implicit_args, *args)
    rules.signature.bind(*all_args, **kwargs)
    names = rules.names(all_args, kwargs)
    stored = in_namespace(names, get_backend(using).config)
    note = Note(mark_name(stored, task.name), prefix=stored[0].removesuffix(names[0]))
    publish = functools.partial(task.send, args, kwargs, note, rules.delay)
    if task.runs_in_caller:  # it is never queued
        _after_commit(publish)
    else:
        mark = Mark(note.mark, task.name, using)
        _after_commit(lambda: mark.publish_once(publish, rules.delay + rules.expires))


def _after_commit(action: Callable[[], None]) -> None:
    """Once every transaction that is open in this thread has committed."""
    connections = [transaction.connection for transaction in transactions_in_this_thread()]

    def committed() -> None:
        connections.pop()
        if not connections:
            action()

    if not connections:
        action()
    for connection in list(connections):
        connection.on_commit(committed)
