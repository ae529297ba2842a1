from __future__ import annotations

from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from ...beat.ticks import list_ticks
from ...operations.display import UNKNOWN, ago, moment
from ..output import write_table

HELP = "Show each Celery beat entry's last tick, and which beat sent it."


def add_arguments(parser: ArgumentParser) -> None:
    pass


def handle(command: BaseCommand, options: Namespace) -> None:
    rows = [
        (tick.app, tick.entry, moment(tick.last_tick), ago(tick.last_tick), tick.sent_by or UNKNOWN)
        for tick in list_ticks(using=options.using)
    ]
    if not rows:
        command.stdout.write("No beat has recorded an entry here.")
        return
    write_table(command, ("APP", "ENTRY", "LAST TICK", "AGE", "SENT BY"), rows)
