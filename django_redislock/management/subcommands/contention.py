from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from ...history.events import utc
from ...operations import display
from ...operations.contention import Contention, list_contention
from ...operations.history import keeps_history
from ...operations.names import readings
from ..output import write_table
from ..parser import add_pattern, age

HELP = "Rank locks by how many callers had to wait or were turned away."

_HEAD = (
    "LOCK",
    "WAITED",
    "TURNED AWAY",
    "TOTAL WAIT",
    "LONGEST WAIT",
    "BUSIEST HOUR",
    "BUSIEST NAMES",
)


def add_arguments(parser: ArgumentParser) -> None:
    add_pattern(parser)
    add = parser.add_argument
    add("--since", type=age, default="24h", metavar="AGE", help="Such as 7d. Default: 24h.")
    add("--json", action="store_true", help="Print JSON, with the figures of each hour.")


def handle(command: BaseCommand, options: Namespace) -> None:
    everything = list_contention(using=options.using, since=options.since)
    rows = [row for row in everything if any(map(row.matches, readings(options.pattern)))]
    if options.json:
        command.stdout.write(json.dumps([row.as_json() for row in rows]))
    elif rows:
        write_table(command, _HEAD, map(_cells, rows))
    elif everything:
        command.stdout.write("No contended locks match.")
    elif keeps_history(options.using):
        command.stdout.write("No caller had to wait or was turned away.")
    else:
        command.stdout.write(display.no_history(options.using))


def _cells(row: Contention) -> list[str]:
    hours = row.hours
    busiest_hour = max(hours, key=lambda hour: hours[hour].callers)
    return [
        row.subject.title,
        *display.figures(row.total),
        display.moment(utc(busiest_hour)),
        ", ".join(display.busiest_names(row).values()),
    ]
