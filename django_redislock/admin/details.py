"""The pages about one lock."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from ..backends import get_backend
from ..contract.info import HolderInfo, LockInfo
from ..exceptions import LockError
from ..operations import display
from ..operations.deadlocks import find_awaited
from ..operations.history import events_of, keeps_history
from ..operations.inspection import get_lock
from ..operations.names import shorten, spell
from ..operations.stacks import explain, get_stacks
from ..utils.text import printable
from . import references
from .history import event_row
from .page import Page

_MOST_EVENTS = 20


class LockPage(Page):
    is_about_one_lock = True

    def switch_path(self) -> str:
        return self.path("detail")


class DetailView(LockPage):
    def get(self, request: HttpRequest) -> HttpResponse:
        using, name = references.from_query(request.GET)
        context: dict[str, Any] = {"name": spell(name), "alias": printable(using)}
        try:
            lock = get_lock(name, using=using)
            context |= self._about_lock(lock) if lock else {"free": True}
            context |= self._about_history(using, name)
        except LockError as error:
            context["problems"] = [error]
        return self.render("detail", shorten(name), **context)

    def _about_lock(self, lock: LockInfo) -> dict[str, Any]:
        awaited = find_awaited(get_backend(lock.using), lock)
        holders = [
            self._about_holder(lock, holder, awaited.get(holder.id))
            for holder in display.by_urgency(lock)
        ]
        waiters = [
            (display.who(one), display.mode_name(one.mode), display.duration(one.waiting_for))
            for one in lock.queue
        ]
        return {
            "lock": lock,
            "mode": display.mode(lock),
            "state": display.state(lock),
            "holders": holders,
            "waiters": waiters,
            "field": references.to_field([lock]),
            "parameters": list(self.request.GET.items()),
            "stack_url": self.path("stack"),
            "may_release": self.model_admin.has_release_permission(self.request),
        }

    def _about_holder(
        self, lock: LockInfo, holder: HolderInfo, awaited: LockInfo | None
    ) -> dict[str, Any]:
        return {
            "id": holder.id,
            "who": display.who(holder),
            "stuck": holder.stuck,
            "facts": display.facts(holder),
            "awaited": awaited and display.awaited(awaited),
            "awaited_url": awaited and self.lock_url("detail", awaited.using, awaited.name),
            "runs_code": holder.is_at_work and not lock.foreign,
            "field": references.to_field([replace(lock, holders=(holder,))]),
        }

    def _about_history(self, using: str, name: str) -> dict[str, Any]:
        if not keeps_history(using):
            return {"no_history": display.no_history(using)}
        events = events_of(name, using=using)
        has_more = len(events) > _MOST_EVENTS
        return {
            "events": [event_row(self, using, event) for event in events[:_MOST_EVENTS]],
            "more_events_url": has_more and self.lock_url("history", using, name),
        }


class StackView(LockPage):
    def is_allowed(self) -> bool:
        return bool(self.model_admin.has_release_permission(self.request))

    def get(self, request: HttpRequest) -> HttpResponse:
        using, name = references.from_query(request.GET)
        context: dict[str, Any] = {"lock_url": self.lock_url("detail", using, name)}
        try:
            context |= _about_stack(get_lock(name, using=using), request.GET.get("holder"))
        except LockError as error:
            context["problems"] = [error]
        title = _("Where is the holder of %s?") % shorten(name)
        return self.render("stack", title, **context)


def _about_stack(lock: LockInfo | None, holder_id: str | None) -> dict[str, Any]:
    """Empty if that holder has left."""
    if lock is None:
        return {}
    holder = next((one for one in lock.holders if one.id == holder_id), None)
    if holder is None:
        return {}
    [stack] = get_stacks(lock, [holder])
    return {"who": display.who(holder), "explanation": explain(stack, holder), "stack": stack}
