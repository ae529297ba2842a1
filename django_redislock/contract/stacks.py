"""Where a holder's thread, task or greenlet is: files, lines and functions, and never a value."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any, Literal

from asgiref.sync import SyncToAsync

from ..utils.text import printable

TIME_TO_ANSWER = 1.5  # for a holder's process

# The frames that are kept of a deeper stack.
_INNERMOST = 150
_OUTERMOST = 50
_NOT_THE_PROJECT = (
    "<",  # such as <frozen runpy>
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)

Runner = tuple[str, int]  # a thread or task: its process, and its id() there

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
    runner_id: int | None = None  # its id(), as in a ticket's id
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
            status=fields["status"],
            runner=fields["runner"],
            runner_id=fields["runner_id"],
            frames=frames,
            left_out=fields["left_out"],
        )


def runner_of(ticket_id: str) -> Runner | None:
    """The one that asked for a ticket. None for another program's key, or if it is unknown."""
    with contextlib.suppress(ValueError):
        process, _serial, number = ticket_id.split("-")
        if runner := int(number, 16):
            return process, runner
    return None


def stack_of(runner: Any) -> Stack:
    """Of a thread or task of this process, which goes on undisturbed."""
    kind, frames = _frames_of(runner)
    if not frames:
        return Stack("ended")
    left_out = max(len(frames) - _INNERMOST - _OUTERMOST, 0)
    del frames[_OUTERMOST : _OUTERMOST + left_out]
    return Stack(
        status="running",
        runner=kind,
        runner_id=id(runner),
        frames=tuple(map(_describe, frames)),
        left_out=left_out,
    )


def _frames_of(runner: Any) -> tuple[str, list[FrameType]]:
    """Its kind, and its frames from the outermost on."""
    if isinstance(runner, asyncio.Future):
        return "task", _task_frames(runner)
    if runner not in threading.enumerate():  # one that has ended may share its ident with another
        return "thread", []
    if frame := sys._current_frames().get(runner.ident):
        return "thread", _callers(frame)
    return "greenlet", _callers(_greenlet_frame(runner))


def _greenlet_frame(thread: threading.Thread) -> FrameType | None:
    """Under gevent a thread's ident is its greenlet's id, and nothing public leads from it."""
    if not (module := sys.modules.get("greenlet")):
        return None
    # Unlike isinstance(), this evaluates no lazy object.
    found = (one for one in gc.get_objects() if id(one) == thread.ident)
    return next((one.gr_frame for one in found if issubclass(type(one), module.greenlet)), None)


def _callers(frame: FrameType | None) -> list[FrameType]:
    return [one for one, _ in traceback.walk_stack(frame)][::-1] if frame else []


def _task_frames(task: Any) -> list[FrameType]:
    frames = list(_awaited(task.get_coro()))
    if not frames:
        return []
    threads = [_callers(innermost) for innermost in sys._current_frames().values()]
    # A task that blocks its event loop awaits nothing, and its calls are on the loop's thread.
    for calls in threads:
        if frames[0] in calls:
            return calls[calls.index(frames[0]) :]
    return frames + _sync_calls_awaited_by(frames[-1], threads)


def _sync_calls_awaited_by(frame: FrameType, threads: list[list[FrameType]]) -> list[FrameType]:
    """What a thread is doing for this frame, if that is `sync_to_async` waiting for it.

    asgiref has no public way from a call to its thread. It does make a list for each call, which
    both the waiting frame and the thread's handler have as `task_context`.
    """
    if frame.f_code is not SyncToAsync.__call__.__code__:
        return []
    call = frame.f_locals.get("task_context")
    for calls in threads:
        for depth, one in enumerate(calls):
            is_handler = one.f_code is SyncToAsync.thread_handler.__code__
            if is_handler and one.f_locals.get("task_context") is call:
                return calls[depth:]
    return []


def _awaited(awaitable: Any) -> Iterator[FrameType]:
    """Follow coroutines, and the generators that `__await__` may give."""
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def _describe(frame: FrameType) -> Frame:
    file = frame.f_code.co_filename
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    in_project = not (installed or file.startswith(_NOT_THE_PROJECT))
    return Frame(printable(file), frame.f_lineno, printable(frame.f_code.co_name), in_project)
