from __future__ import annotations

import secrets
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from django.core.management.base import BaseCommand, CommandError

from ...backends import get_backend
from ...conf import Config
from ...contract.report import Finding, Level
from ...exceptions import LockError
from ...lock import distributed_lock
from ...names import in_namespace
from ...operations.inspection import get_lock

HELP = "Check each Redis primary, or the database, and take and free a lock on it."


def add_arguments(parser: ArgumentParser) -> None:
    pass


def handle(command: BaseCommand, options: Namespace) -> None:
    from ...testing import FakeBackend  # it imports django.test, which no other subcommand needs

    backend = get_backend(options.using)
    if isinstance(backend, FakeBackend):
        raise CommandError(
            f"REDISLOCK[{options.using!r}] uses FakeBackend, whose locks do not exclude other "
            'processes. Replace BACKEND with "LOCATION": "redis://<your server>:6379/0", or leave '
            "it out to use the cache's Redis."
        )
    style = command.style
    styles = {Level.OK: style.SUCCESS, Level.WARNING: style.WARNING, Level.FAILED: style.ERROR}
    failures = 0
    for title, findings, keeps in backend.examine():
        findings.append(_try_a_lock(_unused_name(keeps, backend.config), options.using))
        command.stdout.write(style.SQL_TABLE(title))
        for level, subject, text in findings:
            verdict = styles[level](f"{level.value:8}")
            command.stdout.write(f"  {verdict} {subject:9} {text}")
            if level is Level.FAILED:
                failures += 1
    if failures:
        raise CommandError(f"Checks that failed: {failures}.")


def _unused_name(keeps: Callable[[str], bool], config: Config) -> str:
    while True:
        name = f"redislock-doctor:{secrets.token_hex(8)}"
        if keeps(*in_namespace((name,), config)):
            return name


def _try_a_lock(name: str, using: str) -> Finding:
    try:
        with distributed_lock(name, wait=0, until_commit=False, using=using) as lease:
            seen = get_lock(lease.name, using=using)
        if not seen or seen.holders[0].id != lease.id:
            return Finding(Level.FAILED, "lock", "A lock was taken, but can't be seen.")
        if get_lock(lease.name, using=using):
            return Finding(Level.FAILED, "lock", "A lock was taken, but not freed.")
    except LockError as error:
        return Finding(Level.FAILED, "lock", str(error))
    return Finding(Level.OK, "lock", "A lock was taken and freed.")
