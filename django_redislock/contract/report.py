"""What `doctor` is told of a server."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Level(Enum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str


class ServerReport(NamedTuple):
    title: str
    findings: list[Finding]
    keeps: Callable[[str], bool]  # whether a lock of that name would be on this server
