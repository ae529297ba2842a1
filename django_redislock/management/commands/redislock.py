from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ..parser import SubcommandParser
from ..subcommands import SUBCOMMANDS

_BROKEN_PIPE = 141  # as a shell reports SIGPIPE, which Windows lacks


class Command(BaseCommand):
    help = "Find, free and take distributed locks. With no subcommand, it lists them."
    # A fault elsewhere in the project must not stand between an operator and a stuck lock.
    requires_system_checks = []

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        common = super().create_parser(prog_name, subcommand, add_help=False, **kwargs)
        common.add_argument(
            "--using", default="default", metavar="ALIAS", help="The alias in REDISLOCK."
        )
        return SubcommandParser(common, SUBCOMMANDS, default="list")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            SUBCOMMANDS[options["subcommand"]].handle(self, Namespace(**options))
            self.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # as in `| head`. Python would try to flush again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_BROKEN_PIPE)
