from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from ...history.events import utc
from ...operations import display
from ...operations.history import keeps_history, list_contention
from ..output import write_table
from ..parser import age

HELP = "Rank keys by how many callers had to wait or were turned away."

_HEAD = ("KEY", "WAITED", "TURNED AWAY", "TOTAL WAIT", "LONGEST WAIT", "BUSIEST HOUR")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", type=age, default="24h", metavar="AGE", help="Such as 7d. Default: 24h.")
    add("--json", action="store_true", help="Print JSON, with the figures of each hour.")


def handle(command: BaseCommand, options: Namespace) -> None:
    keys = list_contention(using=options.using, since=options.since)
    if options.json:
        command.stdout.write(json.dumps([key.as_json() for key in keys]))
    elif keys:
        rows = []
        for key in keys:
            busiest = utc(max(key.hours, key=lambda tally: tally.callers).hour)
            rows.append((key.total.key, *display.figures(key.total), display.moment(busiest)))
        write_table(command, _HEAD, rows)
    elif keeps_history(options.using):
        command.stdout.write("No caller had to wait or was turned away.")
    else:
        command.stdout.write(display.no_history(options.using))
