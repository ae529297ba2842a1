from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from django.core.management.base import BaseCommand, CommandError

from ... import conf
from ...backends import get_backend
from ...contract.info import HolderInfo, LockInfo
from ...contract.stacks import Stack
from ...exceptions import LockUnavailable
from ...history.events import Event
from ...operations import display
from ...operations.deadlocks import find_awaited
from ...operations.history import events_of
from ...operations.inspection import get_lock
from ...operations.names import readings, spell
from ...operations.stacks import explain, get_stacks
from ...utils.text import printable
from ..output import table

HELP = "Show all that is known about one lock, with its waiters and its latest events."

_MOST_EVENTS = 10


class _Details(NamedTuple):
    holder: HolderInfo
    awaited: LockInfo | None
    stack: Stack | None  # None unless it was asked for


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="The lock's exact name.")
    add("--stack", action="store_true", help="Ask each holder's process where its code is.")
    add("--json", action="store_true", help="Print JSON instead of text.")


def handle(command: BaseCommand, options: Namespace) -> None:
    lock = find_lock(options.name, options.using)
    holders = display.by_urgency(lock)
    awaited = find_awaited(get_backend(lock.using), lock)
    stacks = get_stacks(lock, holders) if options.stack else [None] * len(holders)
    try:
        events = events_of(lock.name, using=lock.using)[:_MOST_EVENTS]
    except LockUnavailable as error:  # the rest is what an operator needs most
        events = []
        command.stderr.write(f"Its history can't be read: {error}")
    details = [
        _Details(holder, awaited.get(holder.id), stack)
        for holder, stack in zip(holders, stacks, strict=True)
    ]
    if options.json:
        more = {
            "holders": [_holder_as_json(one) for one in details],
            "queue": [asdict(waiter) for waiter in lock.queue],
            "events": [event.as_json() for event in events],
        }
        command.stdout.write(json.dumps(lock.as_json() | more))
        return
    about = {
        "Name": spell(lock.name),
        "Alias": lock.using,
        "Mode": display.mode(lock),
        "State": display.state(lock),
    }
    _write_section(command, "Lock", about.items())
    for one in details:
        _write_holder(command, one)
    _write_waiters_and_events(command, lock, events)


def find_lock(name: str, using: str) -> LockInfo:
    """The name may be spelled as `list` prints it, since not every character can be typed."""
    for candidate in readings(name):
        if lock := get_lock(candidate, using=using):
            return lock
    where = f" on the alias {using!r}" if len(conf.configured()) > 1 else ""
    raise CommandError(
        f"No lock named '{printable(name)}' is held{where}. `redislock list` shows those that "
        "are, and `redislock history NAME` what has happened to one."
    )


def _holder_as_json(details: _Details) -> dict[str, Any]:
    holder, awaited, stack = details
    return holder.as_json() | {
        "stuck": holder.stuck,
        "waits_for": awaited and awaited.name,
        "deadlock": holder.deadlock,
        "stack": stack and stack.as_json() | {"explanation": explain(stack, holder)},
    }


def _write_holder(command: BaseCommand, details: _Details) -> None:
    holder, awaited, stack = details
    facts = display.facts(holder)
    if awaited:
        facts.insert(1, ("Waits for", display.awaited(awaited)))
    _write_section(command, f"Holder: {display.who(holder)}", facts)
    if not stack:
        return
    command.stdout.write(f"  {explain(stack, holder)}")
    for frame in stack.frames:
        line = f'File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.in_project:
            command.stdout.write(command.style.WARNING(f"  > {line}"))
        else:
            command.stdout.write(f"    {line}")
    if stack.left_out:
        command.stdout.write(f"  {stack.left_out} calls in the middle are left out.")


def _write_waiters_and_events(command: BaseCommand, lock: LockInfo, events: list[Event]) -> None:
    waiters = [
        (f"{position}.", display.who(one), one.mode, f"for {display.duration(one.waiting_for)}")
        for position, one in enumerate(lock.queue, 1)
    ]
    _write_section(command, f"Waiters: {lock.waiters}", waiters)
    if events:
        rows = [
            (display.moment(one.time), one.kind, display.who(one), display.what_happened(one))
            for one in events
        ]
        _write_section(command, "Latest events", rows)


def _write_section(command: BaseCommand, title: str, rows: Iterable[Sequence[object]]) -> None:
    command.stdout.write(command.style.SQL_TABLE(title))
    for line in table(rows):
        command.stdout.write(f"  {line}")
