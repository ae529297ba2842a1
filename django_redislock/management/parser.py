"""The command line: subcommands, a default one, and errors of one line."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from django.core.management.base import CommandError, CommandParser, DjangoHelpFormatter

from ..utils.text import printable

_USAGE_ERROR = 2
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = r"(\d+(?:\.\d+)?) *([smhdw]|$) *"


def age(text: str) -> float:
    """Seconds, from an argument such as `90`, `12h` or `1h30m`."""
    if not re.fullmatch(f"(?:{_AMOUNT})+", text := text.strip().lower()):
        raise ArgumentTypeError(f"{text!r} is not an age such as 90s, 30m, 12h or 7d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))


class _BriefParser(CommandParser):
    def error(self, message: str) -> NoReturn:
        message = f"{printable(message)}. See `{self.prog} --help`."
        if self.called_from_command_line:
            self.exit(_USAGE_ERROR, f"Error: {message}\n")
        raise CommandError(message, returncode=_USAGE_ERROR)


class SubcommandParser(_BriefParser):
    """Every subcommand takes the options of `common`, before or after its name."""

    def __init__(
        self, common: CommandParser, modules: Mapping[str, ModuleType], default: str
    ) -> None:
        shared: dict[str, Any] = {
            "called_from_command_line": common.called_from_command_line,
            "formatter_class": DjangoHelpFormatter,
        }
        super().__init__(prog=common.prog, description=common.description, **shared)
        self._modules, self._default = modules, default
        choices: Any = self.add_subparsers(dest="subcommand", parser_class=_BriefParser)
        for name, module in modules.items():
            about = {"help": module.HELP, "description": module.HELP}
            module.add_arguments(choices.add_parser(name, parents=[common], **about, **shared))

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(args or ())
        end = words.index("--") if "--" in words else len(words)
        own, rest = self._subcommand_first(words[:end]), words[end:]
        if not getattr(self._modules.get(own[0]), "TAKES_PROGRAM", False):
            return super().parse_args(own + rest, namespace)
        # argparse would drop a `--` of the program's own.
        options = super().parse_args(own, namespace)
        options.program = rest[1:]
        return options

    def _subcommand_first(self, words: list[str]) -> list[str]:
        if words and (not words[0].startswith("-") or words[0] in ("-h", "--help")):
            return words
        for at, word in enumerate(words):
            if word in self._modules:
                return [word, *words[:at], *words[at + 1 :]]
        return [self._default, *words]
