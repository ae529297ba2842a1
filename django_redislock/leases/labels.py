"""What operators see as a lock's holder. Never an argument or a query string."""

from __future__ import annotations

import sys
from typing import Any

from ..contract.info import HolderInfo

_LONGEST = 200
_MARK = "request for "
_RETRY = ", retrying "


def current_task() -> Any:
    """The running Celery task, if any. Only a process that runs tasks imports the tracer."""
    task = sys.modules["celery"].current_task if "celery.app.trace" in sys.modules else None
    return task if task and task.request.id else None


def label_for(code: str) -> str:
    if task := current_task():
        # The id must survive: by it, a retry knows its own earlier run.
        run = f"[{task.request.id}]"[-_LONGEST // 2 :]
        return f"task {task.name}"[: _LONGEST - len(run)] + run
    return code[:_LONGEST]


def label_for_mark(task: str, retry: str = "") -> str:
    """`retry` is the id of the message, if that is one of Celery's retries."""
    ending = f"{_RETRY}{retry[-_LONGEST // 2 :]}" if retry else ""
    return f"{_MARK}{task}"[: _LONGEST - len(ending)] + ending


def is_mark(holder: HolderInfo) -> bool:
    """Whether it only says that a task is queued. No lock's label starts like that."""
    return (holder.label or "").startswith(_MARK)


def is_retrys_mark(holder: HolderInfo) -> bool:
    return _RETRY in (holder.label or "")


def is_own_earlier_run(holder: HolderInfo | None, label: str) -> bool:
    """Celery sends a retry before the failed run has left its scope. Skipping would lose it."""
    task = current_task()
    return bool(task and task.request.retries and holder and holder.label == label)


def call_site(ours: int) -> str:
    """The function that has called into this package, which has so many frames on the stack."""
    frame = sys._getframe(ours)
    while caller := frame.f_back:
        frame = caller
        if (module := frame.f_globals.get("__name__")) != "contextlib":
            return f"{module}.{frame.f_code.co_name}"
    return frame.f_code.co_name
