"""Lock names as operators read and type them. Two names never look the same."""

from __future__ import annotations

import codecs
import hashlib
import re
from fnmatch import fnmatchcase

from ..exceptions import InvalidLock
from ..utils.text import printable, to_bytes

_EASILY_MISSED_SPACE = re.compile(r"^ | \Z|(?<= ) ")
_ESCAPE = re.compile(r"\\([\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(0[0-9a-f]|10)[0-9a-f]{4})")
_LONGEST = 80
# What is kept of a longer name.
_HEAD = 40
_TAIL = 20


def check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidLock(f"A lock's {what} must be text, not {type(value).__name__}.")


def name_matches(name: str, pattern: str) -> bool:
    """A name that has a glob's special characters also matches itself."""
    return name == pattern or fnmatchcase(name, pattern)


def spell(name: str) -> str:
    """With escapes for backslashes, invisible characters, and outer or repeated spaces."""
    return _EASILY_MISSED_SPACE.sub(r"\\x20", printable(name.replace("\\", "\\\\")))


def readings(typed: str) -> list[str]:
    """What an operator may mean: the text itself, or else the name that it is the spelling of."""
    return list(dict.fromkeys([typed, unspell(typed)]))


def unspell(text: str) -> str:
    return _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)


def shorten(name: str) -> str:
    """Spelled to fit a table. A digest stands for what is left out."""
    text = spell(name)
    if len(text) <= _LONGEST:
        return text
    digest = hashlib.sha256(to_bytes(name)).hexdigest()[:6]
    return f"{text[:_HEAD]}…{text[-_TAIL:]} #{digest}"
