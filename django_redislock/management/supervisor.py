"""Running a program for no longer than a lease lasts.

The program gets a process group of its own, so that signals reach what it starts too.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..api.lease import Lease, state_of
from . import guard

_POLL = 0.025
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


def supervise(words: Sequence[str], lease: Lease, kill_after: float) -> int:
    """Return the program's exit status, as a shell would give it."""
    state = state_of(lease)
    received: list[int] = []
    passed_on = [signal.Signals[name] for name in _PASSED_ON]
    environment = {**os.environ, "REDISLOCK_FENCE": str(lease.fence)}
    with (
        _handling(passed_on, lambda number, frame: received.append(number)),
        _handling([signal.SIGTSTP], lambda number, frame: None),  # Ctrl-Z would stop renewal
        contextlib.closing(_Guard(kill_after)) as watchman,
        contextlib.closing(_Program(words, environment, watchman, state.deadline)) as program,
    ):
        while watchman.allow(program.group, state.deadline):
            if program.wait(_POLL):
                if not lease.lost:
                    watchman.dismiss()
                return program.status
            while received:
                program.send(received.pop(0))
        # The guard has stopped the program, or has itself been killed.
        program.send(signal.SIGKILL)
        return program.status


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class _Guard:
    """Our end of guard.py. Unless it is dismissed, closing it kills the program."""

    def __init__(self, kill_after: float) -> None:
        theirs, self._pipe = os.pipe()
        self._pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", guard.__file__, str(kill_after)],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)],
            # Out of reach of whatever is aimed at us or at our group.
            setpgroup=0,
            setsigmask=signal.valid_signals(),
        )
        os.close(theirs)

    def allow(self, group: int, deadline: float) -> bool:
        """Returns False if the guard has ended."""
        try:
            os.write(self._pipe, f"{group} {deadline}\n".encode())
        except BrokenPipeError:
            return False
        return True

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._pipe)
        os.waitpid(self._pid, 0)


class _Program:
    def __init__(
        self, words: Sequence[str], environment: dict[str, str], watchman: _Guard, deadline: float
    ) -> None:
        def enlist() -> None:
            # In the new process, so that the program never runs unknown to the guard.
            os.setpgid(0, 0)
            watchman.allow(os.getpid(), deadline)

        # What the program starts inherits this pipe, so its end of file says that all have ended.
        self._lifeline, theirs = os.pipe()
        os.set_inheritable(theirs, True)
        try:
            self._process = subprocess.Popen(
                words, env=environment, close_fds=False, preexec_fn=enlist
            )
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(theirs)
        self.group = self._process.pid

    @property
    def status(self) -> int:
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, number)

    def wait(self, seconds: float) -> bool:
        """Returns whether the program, and what it left running in its group, has ended."""
        if self._process.returncode is None:
            # Unlike poll(), this also reports a stop.
            pid, status = os.waitpid(self.group, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                self._resume(os.WSTOPSIG(status))
            elif pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
        ended = self._process.returncode is not None
        if ended and (self._lifeline_is_cut() or self._group_is_empty()):
            return True
        time.sleep(seconds)
        return False

    def close(self) -> None:
        os.close(self._lifeline)
        _pass_terminal(self.group, os.getpgrp())

    def _resume(self, stopped_by: int) -> None:
        # The terminal goes to the program only once it asks: we may be part of a pipeline.
        if stopped_by in (signal.SIGTTIN, signal.SIGTTOU):
            _pass_terminal(os.getpgrp(), self.group)
        if stopped_by != signal.SIGSTOP:
            self.send(signal.SIGCONT)

    def _lifeline_is_cut(self) -> bool:
        return bool(select.select([self._lifeline], [], [], 0)[0])

    def _group_is_empty(self) -> bool:
        try:
            os.killpg(self.group, 0)
        except OSError as error:  # it may also belong to another user by now
            return isinstance(error, ProcessLookupError)
        return False


def _pass_terminal(owner: int, heir: int) -> None:
    """Make `heir` the foreground process group, if there is a terminal and `owner` has it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with contextlib.suppress(OSError), open(os.ctermid(), "rb") as terminal:
            if os.tcgetpgrp(terminal.fileno()) == owner:
                os.tcsetpgrp(terminal.fileno(), heir)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
