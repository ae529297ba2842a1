from __future__ import annotations

import getpass
import os
import socket
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand, CommandError

from ...contract.info import LockInfo
from ...operations import display
from ...operations.inspection import list_locks, release_holders
from ...operations.names import spell
from ..output import write_locks
from .show import find_lock

HELP = "Take a lock from its holder. It shows what it will free, and asks first."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="The lock's exact name.")
    add("--holder", metavar="ID", help="Only the holder with this id, as `show` prints it.")
    add("--stuck", action="store_true", help="Only stuck holders: of NAME, or of all our locks.")
    add("--dry-run", action="store_true", help="Show what would be freed, and stop.")
    add("--noinput", "--no-input", action="store_false", dest="interactive", help="Don't ask.")


def handle(command: BaseCommand, options: Namespace) -> None:
    locks = _choose(options)
    foreign_keys_left = 0
    if options.name is None:
        foreign_keys_left = sum(lock.foreign for lock in locks)
        locks = [lock for lock in locks if not lock.foreign]
    if locks:
        write_locks(command, locks)
    if foreign_keys_left:
        advice = "`redislock list --stuck` shows each, and `redislock release NAME` deletes one."
        command.stdout.write(f"{display.foreign_keys_left(foreign_keys_left)} {advice}")
    if not locks:
        command.stdout.write("Nothing else is stuck." if foreign_keys_left else "Nothing is stuck.")
        return
    _warn(command, locks)
    if options.dry_run:
        command.stdout.write("This is a dry run, so nothing was released.")
        return
    if options.interactive:
        _confirm(locks)
    freed = sum(_release(command, lock) for lock in locks)
    if not freed and not options.stuck:
        raise CommandError("Nothing was released: the holder that was shown has left.")


def _choose(options: Namespace) -> list[LockInfo]:
    """The locks to free, each with only the holders that are to lose it."""
    if options.name is not None:
        locks = [find_lock(options.name, options.using)]
    elif options.stuck and options.holder is None:
        locks = _one_of_each_deadlock(list_locks(using=options.using))
    else:
        raise CommandError("Give a lock's NAME, or --stuck alone for all that are.", returncode=2)
    if options.holder is not None:
        locks = [locks[0].with_holders(lambda holder: holder.id == options.holder)]
        if not locks[0].holders:
            raise CommandError(
                f"Nothing was released: {options.holder!r} does not hold {locks[0].name!r}. "
                "`redislock show` gives the ids of those who do."
            )
    if options.stuck:
        return [lock.with_holders(lambda holder: holder.stuck) for lock in locks if lock.stuck]
    return locks


def _one_of_each_deadlock(locks: list[LockInfo]) -> list[LockInfo]:
    """The newest holder has the least work to lose, and the others can then go on."""
    deadlocked = [holder for lock in locks for holder in lock.holders if holder.deadlock]
    chosen: set[str] = set()
    for holder in sorted(deadlocked, key=lambda holder: holder.held_for or 0):
        if chosen.isdisjoint(holder.deadlock):
            chosen.add(holder.deadlock[-1])
    return [
        lock if lock.name in chosen else lock.with_holders(lambda holder: not holder.deadlock)
        for lock in locks
    ]


def _warn(command: BaseCommand, locks: list[LockInfo]) -> None:
    for effect in display.effects_of_release(locks):
        command.stdout.write(command.style.WARNING(effect))
    if any(lock.foreign for lock in locks):
        command.stdout.write(command.style.WARNING(display.foreign_key_warning()))


def _confirm(locks: list[LockInfo]) -> None:
    count = sum(len(lock.holders) for lock in locks)
    whom = "this holder" if count == 1 else f"these {count}"
    try:
        answer = input(f"Release {whom}? [y/N] ")
    except EOFError:
        raise CommandError("Nobody answered, so nothing was released. Use --noinput.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise CommandError("Nothing was released.")


def _release(command: BaseCommand, lock: LockInfo) -> int:
    shown = [holder.id for holder in lock.holders]
    release = release_holders(lock.name, shown, using=lock.using, by=_operator())
    name = spell(lock.name)
    freed = {one.id for one in release.freed}
    for holder in lock.holders:
        who = display.who(holder)
        if holder.id in freed:
            command.stdout.write(command.style.SUCCESS(f"Released {name} from {who}."))
        else:
            command.stdout.write(f"Left {name} alone: {who} no longer holds it.")
    if release.staying:
        when = "still" if freed else "now"
        command.stdout.write(f"It is {when} held by {display.who_all(release.staying)}.")
    elif not freed:
        command.stdout.write("It is free.")
    return len(freed)


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    return f"{user} on {socket.gethostname()}"
