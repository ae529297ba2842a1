"""Redis's wire format, RESP2, as far as our commands need it.

redis-py's packer and parser serve any command, and cost a lock a fifth more time for it.
Nor can its parser wait for the rest of a reply without blocking an event loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from redis import exceptions

from .errors import from_reply
from .script import Command

_INTEGER, _SIMPLE, _ERROR, _ARRAY, _TEXT = b":+-*$"


class Incomplete(Exception):
    """More bytes are needed."""


def pack(commands: Sequence[Command]) -> bytes:
    packed = []
    for command in commands:  # before Python 3.12, a comprehension would cost one more call
        packed.append(_layout(*map(len, command)) % command)
    return b"".join(packed)


@functools.lru_cache(maxsize=256)
def _layout(*sizes: int) -> bytes:
    return b"*%d\r\n%b" % (len(sizes), b"".join([b"$%d\r\n%%b\r\n" % size for size in sizes]))


def parse(data: bytes, count: int, at: int = 0) -> tuple[list[Any], int]:
    """So many replies, and where they end. Errors are returned, as redis-py's exceptions."""
    replies: list[Any] = []
    while count:
        count -= 1
        if (end := data.find(b"\r\n", at)) < 0:
            raise Incomplete
        kind = data[at]
        line = data[at + 1 : end]
        at = end + 2
        if kind == _INTEGER:
            replies.append(int(line))
        elif line == b"-1":
            replies.append(None)
        elif kind == _TEXT:
            start = at
            at += int(line) + 2
            if at > len(data):
                raise Incomplete
            replies.append(data[start : at - 2])
        elif kind == _ARRAY:
            items, at = parse(data, int(line), at)
            replies.append(items)
        elif kind == _SIMPLE:
            replies.append(line)
        elif kind == _ERROR:
            replies.append(from_reply(line.decode(errors="replace")))
        else:
            raise exceptions.InvalidResponse(
                f"a reply that starts with {data[end - len(line) - 1 : end][:40]!r}"
            )
    return replies, at


def parse_pushed(data: bytes) -> tuple[Any, bytes]:
    """A subscription's first message or reply, and the rest. Errors are raised."""
    [reply], end = parse(data, 1)
    if isinstance(reply, Exception):
        raise reply
    return reply, data[end:]
