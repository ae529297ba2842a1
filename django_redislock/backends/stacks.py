"""Where a holder's thread, task or greenlet is: files, lines and functions, and never a value."""

from __future__ import annotations

import asyncio
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any, Literal

_INNERMOST, _OUTERMOST = 150, 50  # the frames that are kept of a deeper stack
_NOT_THE_PROJECT = (
    "<",  # such as <frozen runpy>
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)

Status = Literal[
    "running",
    "ended",  # the thread, task or greenlet has ended, and its process still has the lease
    "released",  # the process no longer has the lease
    "silent",  # the process did not answer
    "gone",  # nobody heard the request
    "unsupported",  # the backend can't ask
]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int | None
    function: str
    in_project: bool


@dataclass(frozen=True)
class Stack:
    status: Status
    runner: str | None = None  # "thread", "task" or "greenlet"
    runner_id: int | None = None  # as in a ticket's id
    frames: tuple[Frame, ...] = ()  # the outermost first
    left_out: int = 0  # frames from the middle

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Stack:
        frames = tuple(
            Frame(one["file"], one["line"], one["function"], one["in_project"])
            for one in fields["frames"]
        )
        return cls(
            fields["status"], fields["runner"], fields["runner_id"], frames, fields["left_out"]
        )


def stack_of(runner: Any) -> Stack:
    """Of a thread, task or greenlet of this process, which goes on undisturbed."""
    if isinstance(runner, threading.Thread):
        ident = runner.ident if runner.is_alive() else None  # a later thread may have its number
        kind, frames = "thread", _callers(sys._current_frames().get(ident or 0))
    elif isinstance(runner, asyncio.Future):
        kind, ident, frames = "task", id(runner), _task_frames(runner)
    else:
        kind, ident, frames = "greenlet", id(runner), _callers(getattr(runner, "gr_frame", None))
    if not frames:
        return Stack("ended")
    left_out = max(len(frames) - _INNERMOST - _OUTERMOST, 0)
    del frames[_OUTERMOST : _OUTERMOST + left_out]
    return Stack("running", kind, ident, tuple(map(_describe, frames)), left_out)


def _callers(frame: FrameType | None) -> list[FrameType]:
    return [one for one, _ in traceback.walk_stack(frame)][::-1] if frame else []


def _task_frames(task: Any) -> list[FrameType]:
    frames = list(_awaited(task.get_coro()))
    # A task that blocks its event loop awaits nothing, and its calls are on the loop's thread.
    for innermost in sys._current_frames().values() if frames else ():
        if frames[0] in (on_thread := _callers(innermost)):
            return on_thread[on_thread.index(frames[0]) :]
    return frames


def _awaited(awaitable: Any) -> Iterator[FrameType]:
    """Follow coroutines, and the generators that `__await__` may give."""
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def _describe(frame: FrameType) -> Frame:
    file = frame.f_code.co_filename
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    in_project = not (installed or file.startswith(_NOT_THE_PROJECT))
    return Frame(file, frame.f_lineno, frame.f_code.co_name, in_project)
