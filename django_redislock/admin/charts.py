"""A day's contention as bars, one for each hour. The template draws them as SVG."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from django.utils.timezone import localtime
from django.utils.translation import gettext as _

from ..history.events import utc
from ..history.store import HOUR, Tally
from ..operations import display

HOURS = 24
_HEIGHT = 100  # of the SVG's viewBox, in which each hour is 10 wide
_LOWEST = 2  # so that one caller still shows beside a storm


class Bar(NamedTuple):
    """Heights are text, so that no locale writes them with a comma."""

    x: int
    time: str
    figures: tuple[str, ...]
    title: str
    waited_height: str
    whole_height: str


class Chart(NamedTuple):
    bars: list[Bar]
    peak: int  # the most callers in an hour


def last_day() -> range:
    """The start of each hour, up to the present one."""
    latest = int(time.time()) // HOUR * HOUR
    return range(latest - (HOURS - 1) * HOUR, latest + HOUR, HOUR)


def chart(tallies: Iterable[Tally], hours: range) -> Chart:
    sums = {hour: Tally(hour, "") for hour in hours}
    for tally in tallies:
        if tally.hour in sums:
            sums[tally.hour].add(tally)
    peak = max(tally.callers for tally in sums.values())
    return Chart([_bar(10 * n, tally, peak) for n, tally in enumerate(sums.values())], peak)


def _bar(x: int, tally: Tally, peak: int) -> Bar:
    def height(callers: int) -> float:
        return max(callers / peak * (_HEIGHT - _LOWEST), _LOWEST) if callers else 0

    start, figures = f"{localtime(utc(tally.hour)):%H:%M}", display.figures(tally)
    title = _("From %(time)s: %(waited)s waited, %(turned_away)s turned away") % {
        "time": start,
        "waited": figures[0],
        "turned_away": figures[1],
    }
    waited = height(tally.waited)
    whole = waited + height(tally.turned_away)
    return Bar(x, start, figures, title, f"{waited:.1f}", f"{whole:.1f}")
