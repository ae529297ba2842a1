"""The page that ranks locks by contention, and its bar charts, which the template draws as SVG."""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.utils.formats import date_format
from django.utils.timezone import localtime
from django.utils.translation import gettext as _

from ..backends import get_backend
from ..history.events import utc
from ..history.store import HOUR, Tally, digest, hour_of
from ..operations import display
from ..operations.contention import Contention, add_up, list_contention, most_contended_first
from ..utils.durations import LONGEST
from .history import SearchableHistory
from .search import Search

_MOST_ROWS = 50
_MOST_BARS = 60
_HOURS_OF_A_BAR = (1, 2, 3, 4, 6, 12)  # or else whole days
_LABELS = 4
# In the SVG's viewBox.
_BAR_WIDTH = 10
_HEIGHT = 100
_LOWEST = 2  # so that one caller still shows beside a storm


class ContentionView(SearchableHistory):
    default_period = "24h"

    def get(self, request: HttpRequest) -> HttpResponse:
        search = Search(self.query)
        found = self.read_history(lambda alias: list_contention(using=alias, since=self.since))
        rows = [row for _alias, row in found if search.finds_any(row.texts)]
        rows.sort(key=most_contended_first)
        if not rows:
            return self.render("contention", _("Contention"))
        kept_for = max(get_backend(row.using).history.keep_for for row in rows)
        starts = _starts_of_bars(min(self.since, kept_for, LONGEST))
        charted = [row for row in rows if self._is_charted(row)]
        return self.render(
            "contention",
            _("Contention"),
            rows=[self._describe(row, starts) for row in rows[:_MOST_ROWS]],
            more=max(len(rows) - _MOST_ROWS, 0),
            charted=charted and charted[0].subject.title,
            chart_all_url=self.url_with(chart=None),
            chart=_chart((tally for row in charted or rows for tally in row.tallies), starts),
        )

    def _describe(self, row: Contention, starts: range) -> dict[str, Any]:
        subject = row.subject
        return {
            "title": subject.title,
            "alias": row.using,
            "lock_url": subject.name and self.lock_url("detail", row.using, subject.name),
            "names": [
                (words, self.lock_url("detail", row.using, name))
                for name, words in display.busiest_names(row).items()
            ],
            "functions": display.functions(row),
            "history_url": self._history_url(row),
            "chart_url": self.url_with(chart=_id_of(row)),
            "is_charted": self._is_charted(row),
            "figures": display.figures(row.total),
            "chart": _chart(row.tallies, starts),
        }

    def _is_charted(self, row: Contention) -> bool:
        return self.request.GET.get("chart") == _id_of(row)

    def _history_url(self, row: Contention) -> str:
        subject = row.subject
        if subject.name:
            return self.lock_url("history", row.using, subject.name, since=self.period)
        search = _as_one_term(subject.glob or subject.title)
        return self.url("history", using=row.using, q=search, since=self.period)


def _id_of(row: Contention) -> str:
    return digest(row.using, row.subject.title)[:12]


def _as_one_term(text: str) -> str:
    if not re.search(r"""[\s"']""", text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


class Bar(NamedTuple):
    """Measures are text, so that no locale writes them with a comma."""

    x: str
    time: str
    figures: tuple[str, ...]
    title: str
    waited_height: str
    whole_height: str


class Label(NamedTuple):
    x: str  # a percentage
    time: str


class Chart(NamedTuple):
    bars: list[Bar]
    labels: list[Label]
    width: str
    hours_of_a_bar: int
    peak: int  # the most callers in a bar


def _starts_of_bars(period: float) -> range:
    """They cover each hour that reaches into the last so many seconds."""
    now = time.time()
    hours = range(hour_of(now - period), hour_of(now) + HOUR, HOUR)
    least = len(hours) / _MOST_BARS
    whole_days = math.ceil(least / 24) * 24
    return hours[:: next((step for step in _HOURS_OF_A_BAR if step >= least), whole_days)]


def _chart(tallies: Iterable[Tally], starts: range) -> Chart:
    by_position = defaultdict(list)
    for tally in tallies:
        by_position[(tally.hour - starts.start) // starts.step].append(tally)
    sums = [add_up(by_position[position]) for position in range(len(starts))]
    peak = max(one.callers for one in sums)
    spans_days = starts[-1] - starts[0] > 24 * HOUR
    time_format = "M j, H:i" if spans_days else "H:i"
    bars = [
        _bar(position, date_format(localtime(utc(start)), time_format), sums[position], peak)
        for position, start in enumerate(starts)
    ]
    labelled = sorted({len(bars) * number // _LABELS for number in range(_LABELS)})
    return Chart(
        bars=bars,
        labels=[Label(f"{position / len(bars):.1%}", bars[position].time) for position in labelled],
        width=str(_BAR_WIDTH * len(bars)),
        hours_of_a_bar=starts.step // HOUR,
        peak=peak,
    )


def _bar(position: int, start: str, tally: Tally, peak: int) -> Bar:
    def height(callers: int) -> float:
        return max(callers / peak * (_HEIGHT - _LOWEST), _LOWEST) if callers else 0

    figures = display.figures(tally)
    title = _("From %(time)s: %(waited)s waited, %(turned_away)s turned away") % {
        "time": start,
        "waited": figures.waited,
        "turned_away": figures.turned_away,
    }
    return Bar(
        x=str(_BAR_WIDTH * position),
        time=start,
        figures=figures,
        title=title,
        waited_height=f"{height(tally.waited):.1f}",
        whole_height=f"{height(tally.waited) + height(tally.turned_away):.1f}",
    )
