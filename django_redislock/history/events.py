"""An event in the history, and the text that it is stored as."""

from __future__ import annotations

import dataclasses
import json
from datetime import datetime, timezone
from typing import Any, Literal, get_args

from .store import HistoryStore

Kind = Literal[
    "lost",  # a holder found that it had lost its lease
    "expired",  # a lease ran out without a release, as when its holder has died
    "forced",  # an operator or a program took a lock from its holder
    "timeout",  # a caller's wait ran out
    "skipped",  # a run was skipped because its lock was busy
    "forgot",  # Redis lost or rolled back its record of locks
]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclasses.dataclass(frozen=True)
class Event:
    """`host`, `pid` and `label` are those of the holder or caller that it happened to."""

    time: datetime
    kind: Kind
    name: str | None  # None if it concerns all locks
    host: str | None
    pid: int | None
    label: str | None
    key: str | None = None
    seconds: float | None = None  # for which the lock had been held, or the caller had waited
    holder: str | None = None  # who was in the caller's way
    by: str | None = None  # who forced a release
    server: str | None = None  # the one that forgot
    in_transit: bool = False  # the lock was on its way to a task
    count: int = 1  # repeats within about a second are one event

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"time": self.time.isoformat()}


_FIELDS = {field.name for field in dataclasses.fields(Event)}


def utc(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, timezone.utc)


def encode(event: Event) -> str:
    return json.dumps(event.as_json(), separators=(",", ":"))


def read_events(store: HistoryStore, kind: Kind) -> dict[str, Event]:
    return {id_: _decode(text) for id_, text in store.events(kind).items()}


def _decode(text: str) -> Event:
    """A later release may have added fields."""
    fields = {name: value for name, value in json.loads(text).items() if name in _FIELDS}
    fields["time"] = datetime.fromisoformat(fields["time"])
    return Event(**fields)
