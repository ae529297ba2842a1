"""The list of locks, and the routes to the other pages."""

from __future__ import annotations

from typing import Any, cast

from django import forms
from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse_lazy
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext_lazy as _

from .. import conf
from ..models import Lock
from ..operations import display
from ..operations.names import shorten, spell
from .changelist import SORT_KEYS, AliasFilter, LockList, StuckFilter
from .contention import ContentionView
from .details import DetailView, StackView
from .history import BeatView, HistoryView
from .release import ReleaseView
from .selection import Selection

_LONGEST_HOLDER = 160


class LockAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("name", "state", "waiters", "held_for", "expires_in", "holder", "mode")
    list_filter = (StuckFilter, AliasFilter)
    # The field "id", here and as a column's ordering, only makes the admin show its controls.
    # LockList does the searching and sorting.
    search_fields = ("id",)
    search_help_text = _(
        "Part of a name, host or label, a glob such as order:*, or a whole process id or holder id."
    )
    sortable_by = tuple(SORT_KEYS)
    show_facets = admin.ShowFacets.NEVER
    actions = ("release_selected",)

    class Media:
        css = {"all": ["django_redislock/admin.css"]}
        js = ["django_redislock/refresh.js", "django_redislock/release.js"]

    def get_urls(self) -> list[URLPattern]:
        pages = {
            "changelist": ("", self.changelist_view),
            "detail": ("detail/", DetailView.as_view(model_admin=self)),
            "stack": ("stack/", StackView.as_view(model_admin=self)),
            "release": ("release/", ReleaseView.as_view(model_admin=self)),
            "history": ("history/", HistoryView.as_view(model_admin=self)),
            "contention": ("contention/", ContentionView.as_view(model_admin=self)),
            "beat": ("beat/", BeatView.as_view(model_admin=self)),
        }
        return [
            path(route, self._guarded(view), name=f"django_redislock_lock_{name}")
            for name, (route, view) in pages.items()
        ]

    def _guarded(self, view: Any) -> Any:
        guarded = self.admin_site.admin_view(view)
        # For LoginRequiredMiddleware.
        guarded.login_url = reverse_lazy("admin:login", current_app=self.admin_site.name)
        return guarded

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[LockList]:
        return LockList

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        return super().changelist_view(request, {"title": _("Locks"), **(extra_context or {})})

    def get_list_display(self, request: HttpRequest) -> Any:
        has_several_aliases = len(conf.configured()) > 1
        return [*self.list_display, "alias"] if has_several_aliases else self.list_display

    def has_release_permission(self, request: HttpRequest) -> bool:
        user: Any = request.user
        return self.has_view_permission(request) and user.has_perm("django_redislock.release_lock")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    @admin.action(description=_("Release selected locks"), permissions=["release"])
    def release_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        form = request.POST

        def select() -> Selection:
            if form.get("select_across") == "1":
                listing = cast(LockList, self.get_changelist_instance(request))
                return Selection.of_list(listing, form.get("listed") or listing.fingerprints())
            ticked = form.getlist(ACTION_CHECKBOX_NAME)
            return Selection.of_rows(ticked, one_by_one=form.getlist("one_by_one"))

        return ReleaseView(model_admin=self, request=request).ask(select)

    def action_checkbox(self, obj: Lock) -> SafeString:
        attrs = {
            "class": "action-select",
            "aria-label": _("Select %s") % shorten(obj.info.name),
            # After Back, a browser would tick the same position, which may be another lock by then.
            "autocomplete": "off",
        }
        return forms.CheckboxInput(attrs, lambda value: False).render(ACTION_CHECKBOX_NAME, obj.pk)

    @admin.display(description=_("name"), ordering="id")
    def name(self, lock: Lock) -> str:
        name = lock.info.name
        return format_html('<span title="{}">{}</span>', spell(name), shorten(name))

    @admin.display(description=_("state"))
    def state(self, lock: Lock) -> str:
        words = str(capfirst(display.state(lock.info)))
        if lock.info.stuck:
            return format_html('<span class="lock-stuck">{}</span>', words)
        return words

    @admin.display(description=_("holder"))
    def holder(self, lock: Lock) -> str:
        return Truncator(display.who_all(display.by_urgency(lock.info))).chars(_LONGEST_HOLDER)

    @admin.display(description=_("held for"), ordering="id")
    def held_for(self, lock: Lock) -> str:
        return display.duration(display.by_urgency(lock.info)[0].held_for)

    @admin.display(description=_("expires in"), ordering="id")
    def expires_in(self, lock: Lock) -> str:
        return display.expiry(display.by_urgency(lock.info)[0])

    @admin.display(description=_("waiters"), ordering="id")
    def waiters(self, lock: Lock) -> int:
        return lock.info.waiters

    @admin.display(description=_("mode"))
    def mode(self, lock: Lock) -> str:
        return display.mode(lock.info)

    @admin.display(description=_("alias"))
    def alias(self, lock: Lock) -> str:
        return lock.info.using
