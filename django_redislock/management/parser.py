"""The command line: subcommands, a default one, and errors of one line."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from django.core.management.base import CommandError, CommandParser, DjangoHelpFormatter

from ..operations.history import parse_age
from ..utils.text import printable

_USAGE_ERROR = 2


def age(text: str) -> float:
    try:
        return parse_age(text)
    except ValueError as error:  # argparse would put its own words in place of these
        raise ArgumentTypeError(str(error)) from None


def add_pattern(parser: ArgumentParser) -> None:
    about = "A name, or a glob: 'order:*'."
    parser.add_argument("pattern", nargs="?", default="*", metavar="PATTERN", help=about)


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
        self._modules = modules
        self._default = default
        choices: Any = self.add_subparsers(dest="subcommand", parser_class=_BriefParser)
        for name, module in modules.items():
            about = {"help": module.HELP, "description": module.HELP}
            module.add_arguments(choices.add_parser(name, parents=[common], **about, **shared))

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(args or ())
        end = words.index("--") if "--" in words else len(words)
        own = self._subcommand_first(words[:end])
        rest = words[end:]
        takes_program = getattr(self._modules.get(own[0]), "TAKES_PROGRAM", False)
        if not takes_program:
            return super().parse_args(own + rest, namespace)
        # argparse would drop a `--` of the program's own.
        options = super().parse_args(own, namespace)
        options.program = rest[1:]
        return options

    def _subcommand_first(self, words: list[str]) -> list[str]:
        if not words:
            return [self._default]
        begins_with_an_option = words[0].startswith("-") and words[0] not in ("-h", "--help")
        if not begins_with_an_option:
            return words
        for at, word in enumerate(words):
            if word in self._modules:
                return [word, *words[:at], *words[at + 1 :]]
        return [self._default, *words]
