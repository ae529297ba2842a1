"""What beats know about an entry, and its stored form."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta, timezone
from typing import Any

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)
# When beats change one record at once, a claim outranks an undo, and both outrank amendments.
_UNDO_STEP = 100
_CLAIM_STEP = 1000


def to_microseconds(moment: datetime) -> int:
    """A naive time is in UTC, as it is for Celery."""
    aware = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    return (aware - _UNIX_EPOCH) // _MICROSECOND


def from_microseconds(microseconds: int) -> datetime:
    return _UNIX_EPOCH + microseconds * _MICROSECOND


@dataclass(frozen=True)
class Record:
    """Of two records of an entry, the higher rank is the truth, wherever each was stored."""

    rank: int
    since: int  # the schedule counts from here, in microseconds by the writer's clock
    sent: bool  # whether `since` is a tick, and not just when the entry was first seen
    runs: int = 0
    sent_by: str | None = None
    claimant: str | None = None  # unique to one scheduler, which can so recognise its claim
    lead: float | None = None  # seconds by which the sender's clock was ahead of the server's
    row: int | None = None  # the primary key of the entry's row, if it has one
    saved: bool = False  # whether this is in the row, so that a later difference is an edit
    dropped: bool = False  # whether a beat has started without this `beat_schedule` entry
    zone: str | None = None  # Celery's `timezone` setting when the entry was last set up
    utc: bool | None = None  # and its `enable_utc`
    keep_until: int = field(default=0, compare=False)  # in seconds by the server's clock

    @classmethod
    def of_run(cls, moment: datetime, runs: int) -> Record:
        """A tick that a schedule file or a row remembers. A later one outranks it."""
        since = to_microseconds(moment)
        return cls(rank=since, since=since, sent=True, runs=runs)

    @classmethod
    def of_start(cls, moment: datetime) -> Record:
        """Before an entry's first tick. The earliest start wins, so a new beat delays nothing."""
        since = to_microseconds(moment)
        return cls(rank=-max(since, 1), since=since, sent=False)

    def amended(self, **changes: Any) -> Record:
        """A successor that claims no tick."""
        return replace(self, **{"rank": self.rank + 1, "claimant": None, **changes})

    def claimed(self, now: int, **changes: Any) -> Record:
        rank = max(now + 1, self.rank + _CLAIM_STEP)
        tick = {"since": now, "sent": True, "runs": self.runs + 1, "saved": False, "dropped": False}
        return self.amended(rank=rank, **tick, **changes)

    def undone(self, before: Record) -> Record:
        """The record `before` this claim, ranked above it. Without `lead`, no beat puts it off."""
        return before.amended(rank=self.rank + _UNDO_STEP, lead=None, keep_until=self.keep_until)

    def encode(self) -> bytes:
        details = json.dumps({name: getattr(self, name) for name in _DETAILS})
        return f"{self.rank} {self.keep_until} {details}".encode()

    @classmethod
    def decode(cls, text: bytes) -> Record:
        rank, keep_until, rest = text.split(b" ", 2)
        details = {name: value for name, value in json.loads(rest).items() if name in _DETAILS}
        return cls(rank=int(rank), keep_until=int(keep_until), **details)


_DETAILS = [one.name for one in fields(Record) if one.name not in ("rank", "keep_until")]


def field_of(*names: str) -> bytes:
    """The hash field of an app, or of an app's entry."""
    return json.dumps(names, separators=(",", ":")).encode()


def parse_lines(lines: Iterable[bytes]) -> Iterator[tuple[str, str, Record]]:
    """The app, the entry and the record in each line that a script returns or announces."""
    for line in lines:
        name, _, record = line.partition(b"\t")
        app, *entry = json.loads(name)
        if entry:
            yield app, entry[0], Record.decode(record)
