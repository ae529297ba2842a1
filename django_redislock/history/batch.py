"""The records that a process has not stored yet. However many it makes, a batch stays small."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace

from . import retention
from .events import KINDS, Event, Kind
from .store import CountedBy, Tally

_OTHER_KEYS = "(other keys)"
_MOST_TALLIES = 500  # by key, and as many by name
# For each key. Callers beyond these still count towards the key's contention.
_MOST_NAMES = 10
_MOST_BUSY_EVENTS = 10


@dataclass(slots=True)
class Entry:
    id: str
    event: Event


class Batch:
    """It is not thread-safe: the writer's mutex guards it."""

    def __init__(self) -> None:
        self.events: dict[Kind, dict[Hashable, Entry]] = {kind: {} for kind in KINDS}
        self.tallies: dict[CountedBy, dict[Hashable, Tally]] = {"key": {}, "name": {}}
        self._events_of_key: Counter[tuple[Kind, str | None]] = Counter()
        self._names_of_key: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return any(self.tallies.values()) or any(self.events.values())

    def add_event(self, event: Event, id_: str | None) -> None:
        """An event without an id is merged with its repeats."""
        entries = self.events[event.kind]
        subject = id_ or (event.name, event.label)
        if known := entries.get(subject):
            if not id_:
                known.event = replace(known.event, count=known.event.count + 1)
        elif self._has_room_for(event):
            self._events_of_key[event.kind, event.key] += 1
            entries[subject] = Entry(id_ or secrets.token_hex(16), event)

    def _has_room_for(self, event: Event) -> bool:
        is_busy_caller = event.kind in ("timeout", "skipped")
        if is_busy_caller and self._events_of_key[event.kind, event.key] >= _MOST_BUSY_EVENTS:
            return False
        return len(self.events[event.kind]) < retention.MOST_EVENTS

    def add_tally(self, tally: Tally) -> None:
        """Count it by its key, and by its name if there is room."""
        self._total_for(tally.hour, tally.key).add(tally)
        by_name = self.tallies["name"]
        subject = (tally.hour, tally.key, tally.name)
        if known := by_name.get(subject):
            known.add(tally)
            return
        has_room = len(by_name) < _MOST_TALLIES and self._names_of_key[tally.key] < _MOST_NAMES
        if tally.name and has_room:
            self._names_of_key[tally.key] += 1
            by_name[subject] = tally

    def _total_for(self, hour: int, key: str) -> Tally:
        by_key = self.tallies["key"]
        if known := by_key.get((hour, key)):
            return known
        if len(by_key) >= _MOST_TALLIES:
            key = _OTHER_KEYS
        return by_key.setdefault((hour, key), Tally(hour, key))
