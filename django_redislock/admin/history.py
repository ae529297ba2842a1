"""The pages about the past: events, contention, and beat's last ticks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from .. import conf
from ..beat.ticks import Tick, list_ticks
from ..exceptions import LockError, LockMisconfigured
from ..history.events import Event
from ..operations import display
from ..operations.history import (
    Contention,
    events_of,
    keeps_history,
    list_contention,
    list_events,
    most_contended_first,
)
from ..operations.names import shorten
from ..utils.text import printable
from . import charts, references
from .page import Page
from .search import Search

T = TypeVar("T")

_MOST_KEYS = 50


class _AllAliases(Page):
    def read(self, read: Callable[[str], Iterable[T]]) -> list[tuple[str, T]]:
        """What each alias has, with the alias. One that fails hides no other."""
        found: list[tuple[str, T]] = []
        self.problems: list[LockError] = []
        self.notes: list[str] = []
        for alias in conf.configured():
            try:
                found += [(alias, one) for one in read(alias)]
            except LockError as error:
                self.problems.append(error)
        return found

    def note_if_off(self, alias: str) -> None:
        if not keeps_history(alias):
            self.notes.append(display.no_history(alias))

    def render(self, template: str, title: str, **context: Any) -> HttpResponse:
        return super().render(template, title, problems=self.problems, notes=self.notes, **context)


class HistoryView(_AllAliases):
    def get(self, request: HttpRequest) -> HttpResponse:
        query, kind = request.GET.get("q", ""), request.GET.get("kind")
        search = Search(query)
        events = [
            (alias, event)
            for alias, event in self.read(self._events)
            if kind in (None, event.kind) and search.finds_event(event)
        ]
        events.sort(key=lambda found: found[1].time, reverse=True)
        page = Paginator(events, self.model_admin.list_per_page).get_page(request.GET.get("p"))
        kinds = [(None, _("All")), *display.event_kinds().items()]
        name = references.from_query(request.GET)[1]
        return self.render(
            "history",
            _("History of %s") % shorten(name) if name else _("History"),
            events=[event_row(self, alias, event) for alias, event in page],
            page=page,
            newer_url=page.has_previous() and self.url_with(p=page.previous_page_number()),
            older_url=page.has_next() and self.url_with(p=page.next_page_number()),
            query=query,
            other_parameters=[one for one in request.GET.items() if one[0] not in ("q", "p")],
            choices=[
                {
                    "display": capfirst(words),
                    "query_string": self.url_with(kind=one, p=None),
                    "selected": one == kind,
                }
                for one, words in kinds
            ],
        )

    def _events(self, alias: str) -> list[Event]:
        self.note_if_off(alias)
        using, name = references.from_query(self.request.GET)
        if not name:
            return list_events(using=alias)
        return events_of(name, using=alias) if alias == using else []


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


class ContentionView(_AllAliases):
    def get(self, request: HttpRequest) -> HttpResponse:
        hours = charts.last_day()

        def read(alias: str) -> list[Contention]:
            self.note_if_off(alias)
            return list_contention(using=alias, since=time.time() - hours.start - 1)

        keys = sorted((key for _alias, key in self.read(read)), key=most_contended_first)
        wanted = request.GET.get("using"), request.GET.get("key")
        chosen = [key for key in keys if (key.using, key.total.key) == wanted]
        rows = [
            {
                "key": key.total.key,
                "alias": key.using,
                "url": self.url_with(using=key.using, key=key.total.key),
                "is_chosen": key in chosen,
                "figures": display.figures(key.total),
                "chart": charts.chart(key.hours, hours),
            }
            for key in keys[:_MOST_KEYS]
        ]
        return self.render(
            "contention",
            _("Contention"),
            rows=rows,
            more=len(keys) - len(rows),
            chosen=chosen and chosen[0].total.key,
            all_keys_url=self.url_with(using=None, key=None),
            chart=charts.chart((one for key in chosen or keys for one in key.hours), hours),
        )


class BeatView(_AllAliases):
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
            for alias, tick in self.read(_ticks)
        ]
        return self.render("beat", _("Beat ticks"), rows=rows)


def _ticks(alias: str) -> list[Tick]:
    with contextlib.suppress(LockMisconfigured):  # beat can't use an alias without Redis
        return list_ticks(using=alias)
    return []
