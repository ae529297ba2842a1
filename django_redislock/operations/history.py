"""Reading the history of what went wrong, and the periods that operators ask for."""

from __future__ import annotations

import math
import re
import time
from datetime import datetime

from django.utils.translation import gettext as _

from ..backends import get_backend
from ..history.events import Event
from ..utils.durations import Duration, to_seconds
from .names import check_text, name_matches

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = r"(\d+(?:\.\d+)?) *([smhdw]|$) *"


def list_events(
    pattern: str = "*", *, using: str = "default", since: Duration | datetime | None = None
) -> list[Event]:
    """What went wrong with the locks whose name is `pattern` or matches it, newest first.

    `since` is an age or a moment. Events that concern all locks match only "*".
    """
    check_text("pattern", pattern)
    backend = get_backend(using)
    if keeps_history(using):
        backend.report_expiries()  # nobody else may ever ask for a dead holder's lock
    events = backend.history.events(within=_to_age(since))
    if pattern == "*":
        return events
    return [event for event in events if event.name and name_matches(event.name, pattern)]


def events_of(name: str, *, using: str, since: Duration | None = None) -> list[Event]:
    return [event for event in list_events(using=using, since=since) if event.name == name]


def keeps_history(using: str) -> bool:
    return get_backend(using).history.keep_for > 0


def parse_age(text: str) -> float:
    """Seconds, from a text such as `90`, `12h` or `1h30m`. Any other raises `ValueError`."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        raise ValueError(_("%r is not an age such as 90s, 30m, 12h or 7d") % text)
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))


def _to_age(since: Duration | datetime | None) -> float:
    if since is None:
        return math.inf
    if isinstance(since, datetime):
        return time.time() - since.timestamp()
    return to_seconds("since", since, endless=True)
