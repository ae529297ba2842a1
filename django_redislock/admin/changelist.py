"""The admin's own list page, filled from the locks' backend.

`get_changelist` is a documented hook, but the attributes of `ChangeList` are not
documented. This is the only module that depends on them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import SimpleListFilter
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.http import HttpRequest
from django.urls import reverse
from django.utils.translation import gettext_lazy as _

from .. import conf
from ..contract.info import LockInfo
from ..exceptions import LockError
from ..models import Lock
from ..operations.display import by_urgency
from ..operations.inspection import find_locks, stuck_first
from ..utils.text import printable
from . import references
from .search import Search

_WHOLE_CACHE = "whole"


def _known_or(seconds: float | None, otherwise: float) -> float:
    return otherwise if seconds is None else seconds


SORT_KEYS: dict[str, Callable[[LockInfo], Any]] = {
    "name": lambda lock: lock.name.casefold(),
    "waiters": lambda lock: lock.waiters,
    "held_for": lambda lock: _known_or(by_urgency(lock)[0].held_for, -math.inf),
    "expires_in": lambda lock: _known_or(by_urgency(lock)[0].expires_in, math.inf),
}


class _Filter(SimpleListFilter):
    template = "admin/django_redislock/lock/filter.html"

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset  # there are no rows: LockList reads the choice


class StuckFilter(_Filter):
    title = _("state")
    parameter_name = "stuck"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("yes", _("Stuck")), ("no", _("Not stuck"))]


class AliasFilter(_Filter):
    title = _("alias")
    parameter_name = "using"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        aliases = conf.configured()
        return [(alias, alias) for alias in aliases] if len(aliases) > 1 else []


class LockList(ChangeList):
    def get_filters_params(self, params: Any = None) -> Any:
        lookups = super().get_filters_params(params)
        lookups.pop(_WHOLE_CACHE, None)
        return lookups

    def get_results(self, request: HttpRequest) -> None:
        self.problems: list[str] = []
        self.cut_short = False
        self.whole_cache = _WHOLE_CACHE in request.GET
        self.other_search_url = self.get_query_string(
            {_WHOLE_CACHE: None if self.whole_cache else "yes"}
        )
        self._stuck = request.GET.get(StuckFilter.parameter_name)
        self._search = Search(self.query)
        everything = self._read(request.GET.get(AliasFilter.parameter_name))
        self.locks = self._in_order([lock for lock in everything if self._is_wanted(lock)])
        self.result_count = len(self.locks)
        self.full_result_count = len(everything)
        self.show_full_result_count = True
        self.show_admin_actions = True  # a refresh may bring rows
        self._paginate()

    def _paginate(self) -> None:
        self.paginator = Paginator(self.locks, self.list_per_page)
        self.multi_page = self.result_count > self.list_per_page
        self.can_show_all = self.result_count <= self.list_max_show_all
        page = self.paginator.get_page(self.page_num)  # locks come and go, and pages with them
        self.page_num = page.number
        shown = self.locks if self.show_all and self.can_show_all else page.object_list
        self.result_list = [self._row(lock) for lock in shown]

    def url_for_result(self, result: Any) -> str:
        site = self.model_admin.admin_site.name
        path = reverse("admin:django_redislock_lock_detail", current_app=site)
        query = references.to_query(result.info.using, result.info.name)
        return f"{path}?{urlencode(query, safe=':')}"

    def selection(self, lock: LockInfo) -> LockInfo:
        """What selecting a lock stands for: among stuck locks, only its stuck holders."""
        if self._stuck == "yes":
            return lock.with_holders(lambda holder: holder.stuck)
        return lock

    def fingerprints(self) -> str:
        """What "Select all" stands for."""
        locks = map(self.selection, self.locks)
        return " ".join(references.fingerprint(lock, one) for lock in locks for one in lock.holders)

    def _read(self, using: str | None) -> list[LockInfo]:
        locks = []
        for alias in [using] if using else conf.configured():
            try:
                found = find_locks(using=alias, quick=not self.whole_cache)
            except LockError as error:
                message = _("The locks of “%(alias)s” can't be shown. %(error)s")
                self.problems.append(message % {"alias": printable(alias), "error": error})
            else:
                locks += found.locks
                self.cut_short |= not found.complete
        return locks

    def _is_wanted(self, lock: LockInfo) -> bool:
        choice_that_hides_it = "no" if lock.stuck else "yes"
        if self._stuck == choice_that_hides_it:
            return False
        return self._search.finds_lock(lock)

    def _in_order(self, locks: list[LockInfo]) -> list[LockInfo]:
        locks.sort(key=stuck_first)
        columns: dict[int, Any] = dict(enumerate(self.list_display))
        for index, direction in reversed(self.get_ordering_field_columns().items()):
            if key := SORT_KEYS.get(columns.get(index, "")):
                locks.sort(key=key, reverse=direction == "desc")
        return locks

    def _row(self, lock: LockInfo) -> Lock:
        row = Lock(pk=references.to_field([self.selection(lock)]))
        row.info = lock
        return row
