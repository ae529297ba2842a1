"""What the pages beside the list have in common.

Each link carries the query of the list that the operator left, as the admin's own pages do. The
chosen alias is a part of that query, so it lasts from page to page. On a page about one lock,
`using` says where that lock is, and is not a choice.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import urlencode

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase, QueryDict
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views import View

from .. import conf
from ..models import Lock
from . import references

_LIST_QUERY = "_changelist_filters"


class Page(View):
    model_admin: Any = None

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not self.is_allowed():
            raise PermissionDenied
        return super().dispatch(request, *args, **kwargs)

    def is_allowed(self) -> bool:
        return bool(self.model_admin.has_view_permission(self.request))

    # The alias.

    @property
    def is_about_one_lock(self) -> bool:
        return "name" in self.request.GET

    @property
    def chosen_alias(self) -> str | None:
        """None stands for all."""
        if "using" in self.request.GET and not self.is_about_one_lock:
            return self.request.GET["using"] or None
        return self._query_of_the_list_left().get("using") or None

    @property
    def shown_alias(self) -> str | None:
        if self.is_about_one_lock:
            return references.from_query(self.request.GET).using
        return self.chosen_alias

    def _alias_choices(self) -> list[dict[str, Any]]:
        """In the form of a list filter's choices."""
        aliases: list[str | None] = [*conf.configured()]
        if not self.is_about_one_lock:
            aliases.insert(0, None)
        return [
            {
                "display": alias or _("All"),
                "query_string": self._url_for_alias(alias),
                "selected": alias == self.shown_alias,
            }
            for alias in aliases
        ]

    def _url_for_alias(self, alias: str | None) -> str:
        changes = {"using": alias, _LIST_QUERY: self._list_query(alias) or None}
        return self.switch_path() + self.url_with(**changes, p=None, chart=None, holder=None)

    def switch_path(self) -> str:
        """Where another alias is shown. Empty for this same page."""
        return ""

    # Links.

    def path(self, page: str) -> str:
        site = self.model_admin.admin_site.name
        return reverse(f"admin:django_redislock_lock_{page}", current_app=site)

    def url(self, page: str, **query: str | None) -> str:
        kept = {_LIST_QUERY: self._list_query(self.chosen_alias)}
        given = {name: value for name, value in (kept | query).items() if value}
        return _join(self.path(page), urlencode(given, safe=":"))

    def list_url(self) -> str:
        return _join(self.path("changelist"), self._list_query(self.chosen_alias))

    def lock_url(self, page: str, using: str, name: str, **query: str | None) -> str:
        return self.url(page, **references.to_query(using, name), **query)

    def url_with(self, **changes: object) -> str:
        """This page with other parameters. None takes one out."""
        query = self.request.GET.dict() | changes
        return "?" + urlencode({name: one for name, one in query.items() if one is not None})

    def _query_of_the_list_left(self) -> QueryDict:
        preserved = QueryDict(self.model_admin.get_preserved_filters(self.request))
        return QueryDict(preserved.get(_LIST_QUERY, ""), mutable=True)

    def _list_query(self, alias: str | None) -> str:
        """The list as it was left, but for that alias."""
        query = self._query_of_the_list_left()
        if query.get("using") != alias:
            query.pop("using", None)
            query.pop("p", None)
            if alias:
                query["using"] = alias
        return query.urlencode()

    def render(self, template: str, title: str, **context: Any) -> HttpResponse:
        site = self.model_admin.admin_site
        self.request.current_app = site.name
        frame = {
            **site.each_context(self.request),
            "opts": Lock._meta,
            "media": self.model_admin.media,
            "title": title,
            "subtitle": None,
            "original": title,  # the last breadcrumb
            "has_view_permission": True,
            "several_aliases": len(conf.configured()) > 1,
            "alias_choices": self._alias_choices(),
            "list_url": self.list_url(),
            "release_url": self.url("release"),
            "history_url": self.url("history"),
            "contention_url": self.url("contention"),
            "beat_url": self.url("beat"),
        }
        path = f"admin/django_redislock/lock/{template}.html"
        return TemplateResponse(self.request, path, frame | context)


def _join(path: str, query: str) -> str:
    return f"{path}?{query}" if query else path
