from __future__ import annotations

import json
import time
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from ...contract.info import LockInfo
from ...exceptions import LockUnavailable
from ...operations.inspection import list_locks
from ...utils.durations import to_seconds
from ..output import write_locks
from ..parser import add_pattern

HELP = "List the locks that are held, stuck ones first."

_MOST_HOLDERS = 5
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: ArgumentParser) -> None:
    add_pattern(parser)
    add = parser.add_argument
    add("--stuck", action="store_true", help="Only stuck locks.")
    add("--holder", metavar="TEXT", help="A holder's pid or id, or part of its host or label.")
    add("--quick", action="store_true", help="Don't search all of a large cache for foreign keys.")
    add("--json", action="store_true", help="Print JSON instead of a table.")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--check", action="store_true", help="Exit with 1 if a listed lock is stuck.")
    either("--watch", action="store_true", help="List again and again, until Ctrl-C.")
    add("--interval", default=2, metavar="SECONDS", help="The pause for --watch. Default: 2.")


def handle(command: BaseCommand, options: Namespace) -> None:
    interval = to_seconds("--interval", options.interval, least=0.1)
    if options.watch:
        _watch(command, options, interval)
    locks = _find(options)
    _write(command, options, locks)
    stuck = [lock for lock in locks if lock.stuck]
    if options.check and stuck:
        raise CommandError(f"Stuck locks: {len(stuck)}.")


def _find(options: Namespace) -> list[LockInfo]:
    locks = list_locks(options.pattern, using=options.using, quick=options.quick)
    if options.stuck:
        locks = [lock for lock in locks if lock.stuck]
    if options.holder:
        locks = [lock for lock in locks if any(h.matches(options.holder) for h in lock.holders)]
    return locks


def _write(command: BaseCommand, options: Namespace, locks: list[LockInfo]) -> None:
    if options.json:
        command.stdout.write(json.dumps([lock.as_json() for lock in locks]))
    elif locks:
        write_locks(command, locks, _MOST_HOLDERS)
    elif options.holder or options.pattern != "*":
        command.stdout.write("No locks match.")
    else:
        command.stdout.write("No locks are stuck." if options.stuck else "No locks are held.")


def _watch(command: BaseCommand, options: Namespace, interval: float) -> None:
    while True:
        try:
            locks = _find(options)
        except LockUnavailable as error:  # whoever watches an outage wants to see it end
            command.stderr.write(str(error))
        else:
            if not options.json:
                clear = _CLEAR_SCREEN if command.stdout.isatty() else "\n"
                command.stdout.write(clear + time.strftime("%X %Z"))
            _write(command, options, locks)
            command.stdout.flush()
        time.sleep(interval)
