"""Celery's default scheduler, for any number of beats."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from celery import beat

from .records import Record
from .schedulers import OncePerTickMixin, record_name
from .timing import Entry


class PersistentScheduler(OncePerTickMixin, beat.PersistentScheduler):  # type: ignore[misc]
    """A stock beat starts an entry afresh by wiping it from its file, when the entry has been
    out of `beat_schedule` or the time zone has changed. Here both facts are kept in the
    record, so only the first beat to start resets the entry, and a new file resets nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._in_file: set[str] = set()
        self._starting = True
        super().__init__(*args, **kwargs)

    def merge_inplace(self, entries: Mapping[str, Any]) -> None:
        self._in_file = set(map(record_name, self.schedule))
        super().merge_inplace(entries)

    def check_entry(self, entry: Entry) -> None:
        super().check_entry(entry)
        pickle.dumps(entry)

    def remember(self, records: Mapping[str, Record]) -> None:
        entries = self.schedule
        super().remember(records)
        self.schedule = entries  # or the file would be read and parsed again after each tick

    def reconcile(self, entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        changes = {}
        for name, record in self.ledger.records().items():
            if change := self._change_to(name, record, entries.get(name)):
                changes[name] = change
        self._starting = False
        self.ledger.merge(changes)
        return entries

    def next_record(self, entry: Entry, seen: Record) -> Record | None:
        # A beat that has yet to be replaced must not put its old time zone back.
        known = seen if seen.utc is not None else replace(seen, **self._zone_settings())
        return super().next_record(entry, known)

    def _change_to(self, name: str, record: Record, entry: Entry | None) -> Record | None:
        """What the record must become. `entry` is None if this beat's schedule lacks it."""
        if entry is None:
            was_removed = self._starting and not record.dropped
            return record.amended(dropped=True) if was_removed else None
        if self._starting:
            zone = self._zone_settings()
            if self._begins_afresh(name, record):
                # Not before the last tick, or a beat with a slow clock would send that again.
                since = max(self.recall(entry).since, record.since)
                return Record(rank=record.rank + 1, since=since, sent=False, **zone)
            if record.zone != zone["zone"] or record.utc != zone["utc"]:
                return record.amended(dropped=False, **zone)
        return record.amended(dropped=False) if record.dropped else None

    def _begins_afresh(self, name: str, record: Record) -> bool:
        current = self._zone_settings()
        has_come_back = record.dropped and name not in self._in_file
        has_new_zone = record.zone not in (None, current["zone"])
        has_new_utc = record.utc not in (None, current["utc"])
        return has_come_back or has_new_zone or has_new_utc

    def _zone_settings(self) -> dict[str, Any]:
        conf = self.app.conf
        return {"zone": str(conf.timezone) if conf.timezone else None, "utc": bool(conf.enable_utc)}
