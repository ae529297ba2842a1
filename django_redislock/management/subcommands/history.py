from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace

from django.core.management.base import BaseCommand

from ...operations import display
from ...operations.history import keeps_history, list_events
from ...operations.names import readings
from ..output import write_table
from ..parser import add_pattern, age

HELP = "Show what went wrong, newest first: lost and expired leases, forced releases, and more."


def add_arguments(parser: ArgumentParser) -> None:
    add_pattern(parser)
    add = parser.add_argument
    add("--since", type=age, metavar="AGE", help="Such as 30m, 12h or 7d. Default: all there is.")
    add("--json", action="store_true", help="Print JSON instead of a table.")


def handle(command: BaseCommand, options: Namespace) -> None:
    for pattern in readings(options.pattern):
        if events := list_events(pattern, using=options.using, since=options.since):
            break
    if options.json:
        command.stdout.write(json.dumps([event.as_json() for event in events]))
    elif events:
        rows = [
            (
                display.moment(event.time),
                event.kind,
                display.event_name(event),
                display.who(event),
                display.what_happened(event),
            )
            for event in events
        ]
        write_table(command, ("TIME", "EVENT", "NAME", "WHO", "WHAT HAPPENED"), rows)
    elif keeps_history(options.using):
        command.stdout.write("No events were recorded.")
    else:
        command.stdout.write(display.no_history(options.using))
