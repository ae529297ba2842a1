"""What the pages beside the list have in common."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlencode

from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import TemplateResponse
from django.urls import reverse
from django.views import View

from .. import conf
from ..models import Lock
from . import references


class Page(View):
    model_admin: Any = None

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not self.is_allowed():
            raise PermissionDenied
        return super().dispatch(request, *args, **kwargs)

    def is_allowed(self) -> bool:
        return bool(self.model_admin.has_view_permission(self.request))

    def url(self, page: str) -> str:
        """It carries the search, filters, order and page of the list that the operator left."""
        site = self.model_admin.admin_site.name
        kept = self.model_admin.get_preserved_filters(self.request)
        context: Any = {"opts": Lock._meta, "preserved_filters": kept}
        path = reverse(f"admin:django_redislock_lock_{page}", current_app=site)
        return add_preserved_filters(context, path)

    def lock_url(self, page: str, using: str, name: str) -> str:
        url = self.url(page)
        return f"{url}{'&' if '?' in url else '?'}{references.to_query(using, name)}"

    def url_with(self, **changes: object) -> str:
        """This page with other parameters. None takes one out."""
        query = {**self.request.GET.dict(), **changes}
        return "?" + urlencode({name: one for name, one in query.items() if one is not None})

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
            "list_url": self.url("changelist"),
            "release_url": self.url("release"),
        }
        path = f"admin/django_redislock/lock/{template}.html"
        return TemplateResponse(self.request, path, frame | context)
