"""Reading the history: what went wrong, and which keys are contended."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..backends import get_backend
from ..history.events import Event, utc
from ..history.store import Tally
from ..utils.durations import Duration, to_seconds
from .names import check_text, name_matches


@dataclass
class Contention:
    using: str
    total: Tally  # over all its hours
    hours: list[Tally]  # those in which it was contended, in order

    def as_json(self) -> dict[str, Any]:
        hours = [{"hour": utc(one.hour).isoformat(), **_figures(one)} for one in self.hours]
        return {"key": self.total.key, **_figures(self.total), "hours": hours}


def list_events(
    pattern: str = "*", *, using: str = "default", since: Duration | datetime | None = None
) -> list[Event]:
    """What went wrong with the locks whose name is `pattern` or matches it, newest first.

    `since` is an age or a moment. Events that concern all locks match only "*".
    """
    check_text("pattern", pattern)
    events = get_backend(using).history.events(_age(since))
    if pattern == "*":
        return events
    return [event for event in events if event.name and name_matches(event.name, pattern)]


def events_of(name: str, *, using: str) -> list[Event]:
    return [event for event in list_events(using=using) if event.name == name]


def list_contention(*, using: str, since: Duration | None) -> list[Contention]:
    """Each key that was contended in the whole hours that reach into that time, by rank."""
    keys: dict[str, Contention] = {}
    for tally in sorted(get_backend(using).history.tallies(_age(since)), key=lambda one: one.hour):
        contention = keys.setdefault(tally.key, Contention(using, Tally(tally.hour, tally.key), []))
        contention.total.add(tally)
        contention.hours.append(tally)
    return sorted(keys.values(), key=most_contended_first)


def most_contended_first(contention: Contention) -> tuple[int, float, str]:
    return -contention.total.callers, -contention.total.total_wait, contention.total.key


def keeps_history(using: str) -> bool:
    return get_backend(using).history.keep_for > 0


def _age(since: Duration | datetime | None) -> float:
    if since is None:
        return math.inf
    if isinstance(since, datetime):
        return time.time() - since.timestamp()
    return to_seconds("since", since, endless=True)


def _figures(tally: Tally) -> dict[str, float]:
    return {
        "waited": tally.waited,
        "turned_away": tally.turned_away,
        "total_wait": round(tally.total_wait, 3),
        "longest_wait": round(tally.longest_wait, 3),
    }
