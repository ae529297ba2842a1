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

from ..leases.lease import Lease, state_of
from .watchdog import __file__ as _WATCHDOG_FILE

_POLL = 0.025
_STOPPING = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")
_PASSED_ON = (*_STOPPING, "SIGUSR1", "SIGUSR2")


def supervise(words: Sequence[str], lease: Lease, kill_after: float) -> int:
    """Return the program's exit status, as a shell would give it."""
    state = state_of(lease)
    received: list[int] = []
    passed_on = [signal.Signals[name] for name in _PASSED_ON]
    environment = {**os.environ, "REDISLOCK_FENCE": str(lease.fence)}
    with (
        _handling(passed_on, lambda number, frame: received.append(number)),
        _handling([signal.SIGTSTP], lambda number, frame: None),  # Ctrl-Z would stop renewal
        contextlib.closing(_Watchdog(kill_after)) as watchdog,
        contextlib.closing(_Program(words, environment, watchdog, state.deadline)) as program,
    ):
        while watchdog.extend(program.group, state.deadline):
            if program.wait(_POLL):
                if not lease.lost:
                    watchdog.dismiss()
                return program.status
            while received:
                number = received.pop(0)
                if signal.Signals(number).name in _STOPPING:  # it may exit with 0, half-way
                    state.cancel_min_hold()
                program.send(number)
        # The watchdog has stopped the program, or has itself been killed.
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


class _Watchdog:
    """Our end of watchdog.py. Unless it is dismissed, closing it kills the program."""

    def __init__(self, kill_after: float) -> None:
        theirs, self._pipe = os.pipe()
        self._pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", _WATCHDOG_FILE, str(kill_after)],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0)],
            # So that no signal for us or our process group ends it.
            setpgroup=0,
            setsigmask=signal.valid_signals(),
        )
        os.close(theirs)

    def extend(self, group: int, deadline: float) -> bool:
        """Let the group run until the deadline. Returns False if the watchdog has ended."""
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
        self,
        words: Sequence[str],
        environment: dict[str, str],
        watchdog: _Watchdog,
        deadline: float,
    ) -> None:
        def start_group() -> None:
            # In the new process, so that the program never runs unknown to the watchdog.
            os.setpgid(0, 0)
            watchdog.extend(os.getpid(), deadline)

        # What the program starts inherits this pipe, so its end of file says that all have ended.
        self._inherited_pipe, theirs = os.pipe()
        os.set_inheritable(theirs, True)
        try:
            self._process = subprocess.Popen(
                words, env=environment, close_fds=False, preexec_fn=start_group
            )
        except BaseException:
            os.close(self._inherited_pipe)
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
        if ended and (self._pipe_is_closed() or self._group_is_empty()):
            return True
        time.sleep(seconds)
        return False

    def close(self) -> None:
        os.close(self._inherited_pipe)
        _pass_terminal(self.group, os.getpgrp())

    def _resume(self, stopped_by: int) -> None:
        # It gets the terminal only once it has tried to use it, as we may be part of a pipeline.
        if stopped_by in (signal.SIGTTIN, signal.SIGTTOU):
            _pass_terminal(os.getpgrp(), self.group)
        if stopped_by != signal.SIGSTOP:
            self.send(signal.SIGCONT)

    def _pipe_is_closed(self) -> bool:
        return bool(select.select([self._inherited_pipe], [], [], 0)[0])

    def _group_is_empty(self) -> bool:
        try:
            os.killpg(self.group, 0)
        except OSError as error:  # it may also belong to another user by now
            return isinstance(error, ProcessLookupError)
        return False


def _pass_terminal(owner: int, successor: int) -> None:
    """Make `successor` the foreground process group, if there is a terminal and `owner` has it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with contextlib.suppress(OSError), open(os.ctermid(), "rb") as terminal:
            if os.tcgetpgrp(terminal.fileno()) == owner:
                os.tcsetpgrp(terminal.fileno(), successor)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
