"""The pages about the past: events, and beat's last ticks. `contention.py` has a third."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from .. import conf
from ..beat.ticks import list_ticks
from ..exceptions import LockError, LockMisconfigured
from ..history.events import Event
from ..operations import display
from ..operations.history import events_of, keeps_history, list_events, parse_age
from ..operations.names import shorten
from ..utils.text import printable
from . import references
from .page import Page
from .search import Search

T = TypeVar("T")


class Overview(Page):
    """A page that shows the chosen alias, or all of them."""

    def setup(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        super().setup(request, *args, **kwargs)
        self.problems: list[Exception] = []

    @property
    def aliases(self) -> list[str]:
        return [self.shown_alias] if self.shown_alias else list(conf.configured())

    def read(self, read: Callable[[str], Iterable[T]]) -> list[tuple[str, T]]:
        """What each alias has, with the alias. One that fails hides no other."""
        found: list[tuple[str, T]] = []
        for alias in self.aliases:
            try:
                found += [(alias, one) for one in read(alias)]
            except LockError as error:
                self.problems.append(error)
        return found

    def render(self, template: str, title: str, **context: Any) -> HttpResponse:
        return super().render(template, title, problems=self.problems, **context)


class SearchableHistory(Overview):
    """A page that reads the history for a period, and has a search."""

    default_period = ""  # all there is

    def setup(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        super().setup(request, *args, **kwargs)
        self.query = request.GET.get("q", "")
        self.period = request.GET.get("since", "").strip() or self.default_period
        self.since = math.inf  # the period, in seconds
        self._without_history: list[str] = []

    def read_history(self, read: Callable[[str], Iterable[T]]) -> list[tuple[str, T]]:
        if self.period:
            try:
                self.since = parse_age(self.period)
            except ValueError as error:
                self.problems.append(error)
                return []

        def read_if_kept(alias: str) -> Iterable[T]:
            if keeps_history(alias):
                return read(alias)
            self._without_history.append(alias)
            return []

        return self.read(read_if_kept)

    def render(self, template: str, title: str, **context: Any) -> HttpResponse:
        reset_by_a_search = ("q", "since", "p", "chart")
        keeps_any_history = len(self._without_history) < len(self.aliases)
        return super().render(
            template,
            title,
            query=self.query,
            period=self.period,
            other_parameters=[p for p in self.request.GET.items() if p[0] not in reset_by_a_search],
            notes=[display.no_history(alias) for alias in self._without_history],
            may_say_none=keeps_any_history and not self.problems,
            **context,
        )


class HistoryView(SearchableHistory):
    def get(self, request: HttpRequest) -> HttpResponse:
        name = references.from_query(request.GET).name
        kind = request.GET.get("kind")
        search = Search(self.query)
        events = [
            (alias, event)
            for alias, event in self.read_history(lambda alias: self._events(alias, name))
            if kind in (None, event.kind) and search.finds_event(event)
        ]
        events.sort(key=lambda found: found[1].time, reverse=True)
        page = Paginator(events, self.model_admin.list_per_page).get_page(request.GET.get("p"))
        return self.render(
            "history",
            _("History of %s") % shorten(name) if name else _("History"),
            events=[event_row(self, alias, event) for alias, event in page],
            page=page,
            newer_url=page.has_previous() and self.url_with(p=page.previous_page_number()),
            older_url=page.has_next() and self.url_with(p=page.next_page_number()),
            kind_choices=self._kind_choices(kind),
        )

    def _events(self, alias: str, name: str) -> list[Event]:
        if name:
            return events_of(name, using=alias, since=self.since)
        return list_events(using=alias, since=self.since)

    def _kind_choices(self, chosen: str | None) -> list[dict[str, Any]]:
        return [
            {
                "display": capfirst(words),
                "query_string": self.url_with(kind=kind, p=None),
                "selected": kind == chosen,
            }
            for kind, words in [(None, _("All")), *display.event_kinds().items()]
        ]


def event_row(page: Page, using: str, event: Event) -> dict[str, Any]:
    return {
        "time": display.moment(event.time),
        "ago": display.ago(event.time),
        "kind": display.event_kinds()[event.kind],
        "is_serious": event.kind in ("lost", "expired", "forgot"),
        "name": shorten(event.name) if event.name else display.event_name(event),
        "url": event.name and page.lock_url("detail", using, event.name),
        "alias": using,
        "who": display.who(event),
        "what": display.what_happened(event),
    }


class BeatView(Overview):
    def get(self, request: HttpRequest) -> HttpResponse:
        rows = [
            {
                "entry": printable(tick.entry),
                "time": display.moment(tick.last_tick),
                "ago": tick.last_tick and display.ago(tick.last_tick),
                "sent_by": printable(tick.sent_by or display.UNKNOWN),
                "app": printable(tick.app),
                "alias": alias,
            }
            for alias, tick in self.read(list_ticks)
        ]
        # An alias without Redis is worth a word only if beat has no other to use.
        without_redis = [one for one in self.problems if isinstance(one, LockMisconfigured)]
        if len(without_redis) < len(self.aliases):
            self.problems = [one for one in self.problems if one not in without_redis]
        return self.render("beat", _("Beat ticks"), rows=rows)
