"""What those who write statements share with those who run them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contract.messages import NoReply

TABLE = "django_redislock_lockrow"
WAITERS = "django_redislock_waiterrow"
EPOCH = "django_redislock_epochrow"
EVENTS = "django_redislock_eventrow"
TALLIES = "django_redislock_tallyrow"

COLUMNS = "id, name, version, tickets, fence, expires, holder"


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int  # how many rows


class Conflict(NoReply):
    """The database turned a statement down in favour of another's. It had no effect."""


Execute = Callable[[str, Sequence[object]], Result]


@dataclass(slots=True)
class Access:
    """What a job can do with its connection."""

    execute: Execute
    server: str = ""  # SQL for a text that changes in a failover. Without it there are no epochs.
    listen: Callable[[str], None] | None = None  # to a channel, if the connection can get hints

    @property
    def is_direct(self) -> bool:
        """Whether it has a PostgreSQL session to itself, which keeps its statements' plans."""
        return self.listen is not None


def placeholders(values: Collection[object]) -> str:
    return ", ".join(["%s"] * len(values))
