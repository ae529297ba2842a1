from __future__ import annotations

import os
import shutil
import sys
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from ...core.ports import BLOCKING, run_blocking
from ...decorators.commands import unwind_on_sigterm
from ...exceptions import LockBusy
from ...leases.acquire import LeaseRequest
from ...leases.busy import skip_or_raise
from ...leases.labels import label_for
from ...leases.options import check_options
from ...names import check_names
from ...utils.durations import to_seconds
from ..supervisor import supervise

HELP = "Run a program under a lock: run NAME [options] -- PROGRAM [ARGUMENT ...]"
TAKES_PROGRAM = True

# As a shell reports them.
_CANNOT_RUN = 126
_NOT_FOUND = 127


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME", help="The lock, or several to take together.")
    add("--ttl", metavar="SECONDS", help="The lease, which is renewed while the program runs.")
    add("--wait", metavar="SECONDS", help="How long to queue. 0 tries once; inf has no end.")
    add("--on-busy", choices=("raise", "skip"), default="raise", help="Exit with 75, or with 0.")
    add("--min-hold", metavar="SECONDS", help="After success, stay taken this long from the start.")
    add("--max-hold", metavar="SECONDS", help="Stop the program after this long.")
    add("--stuck-after", metavar="SECONDS", help="When it is listed as stuck. inf is never.")
    add("--shared", action="store_true", help="Be a reader.")
    add("--limit", type=int, metavar="N", help="Be one of at most N holders.")
    add(
        "--kill-after",
        default=5,
        metavar="SECONDS",
        help="If the lock is lost, the time between SIGTERM and SIGKILL. Default: 5.",
    )


def handle(command: BaseCommand, options: Namespace) -> None:
    if sys.platform == "win32":
        raise CommandError(
            "`redislock run` doesn't work on Windows, where it couldn't stop a program whose lock "
            "is lost. Put @distributed_lock on a management command instead."
        )
    names = check_names(options.names)
    kill_after = to_seconds("--kill-after", options.kill_after)
    lock_options = check_options(
        ttl=options.ttl,
        wait=options.wait,
        on_busy=options.on_busy,
        min_hold=options.min_hold,
        max_hold=options.max_hold,
        until_commit=False,
        shared=options.shared,
        limit=options.limit,
        using=options.using,
        stuck_after=options.stuck_after,
    )
    program = _check_program(options.program)
    label = label_for(f"run {os.path.basename(program)}")  # its arguments may hold secrets
    request = LeaseRequest(names, lock_options, wait=lock_options.wait, label=label, key=label)
    with unwind_on_sigterm():
        try:
            lease = run_blocking(request.acquire(BLOCKING))
        except LockBusy as busy:
            skip_or_raise(busy, lock_options, work=label, label=label, key=label)
            return
        try:
            status = supervise(options.program, lease, kill_after)
            if status:  # after a success, the release reports a loss
                lease.check()
                sys.exit(status)
        except OSError as error:
            raise CommandError(f"{program!r} can't run: {error}", returncode=_CANNOT_RUN) from error
        finally:
            lease.release()


def _check_program(words: list[str]) -> str:
    """Find a typing mistake before queueing for the lock."""
    if not words:
        raise CommandError("Give the program after `--`: run NAME -- PROGRAM.", returncode=2)
    program = words[0]
    if shutil.which(program):
        return program
    if os.sep in program and os.path.exists(program):
        raise CommandError(f"{program!r} is not an executable file.", returncode=_CANNOT_RUN)
    raise CommandError(f"The program {program!r} was not found.", returncode=_NOT_FOUND)
