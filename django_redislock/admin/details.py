"""The pages about one lock."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from ..backends import get_backend
from ..contract.info import LockInfo
from ..exceptions import LockError
from ..operations import display
from ..operations.deadlocks import find_awaited
from ..operations.history import events_of
from ..operations.inspection import get_lock
from ..operations.names import shorten, spell
from ..operations.stacks import explain, get_stacks
from . import references
from .history import event_row
from .page import Page

_MOST_EVENTS = 20


class DetailView(Page):
    def get(self, request: HttpRequest) -> HttpResponse:
        using, name = references.from_query(request.GET)
        context: dict[str, Any] = {}
        try:
            lock = get_lock(name, using=using)
            context |= self._about(lock) if lock else {"free": True}
            events = events_of(name, using=using)
        except LockError as error:
            context["problems"] = [error]
        else:
            context["events"] = [event_row(self, using, one) for one in events[:_MOST_EVENTS]]
            if len(events) > _MOST_EVENTS:
                context["more_events_url"] = self.lock_url("history", using, name)
        return self.render("detail", shorten(name), **context)

    def _about(self, lock: LockInfo) -> dict[str, Any]:
        awaited = find_awaited(get_backend(lock.using), lock)
        holders = [
            {
                "id": holder.id,
                "who": display.who(holder),
                "stuck": holder.stuck,
                "facts": display.facts(holder),
                "awaited": (other := awaited.get(holder.id)) and display.awaited(other),
                "awaited_url": other and self.lock_url("detail", other.using, other.name),
                "runs_code": not (lock.foreign or holder.resting or holder.in_transit),
                "field": references.to_field([replace(lock, holders=(holder,))]),
            }
            for holder in display.by_urgency(lock)
        ]
        waiters = [
            (display.who(one), display.mode_name(one.mode), display.duration(one.waiting_for))
            for one in lock.queue
        ]
        return {
            "lock": lock,
            "name": spell(lock.name),
            "mode": display.mode(lock),
            "state": display.state(lock),
            "holders": holders,
            "waiters": waiters,
            "field": references.to_field([lock]),
            "parameters": list(self.request.GET.items()),
            "stack_url": self.url("stack"),
            "may_release": self.model_admin.has_release_permission(self.request),
        }


class StackView(Page):
    def is_allowed(self) -> bool:
        return bool(self.model_admin.has_release_permission(self.request))

    def get(self, request: HttpRequest) -> HttpResponse:
        using, name = references.from_query(request.GET)
        context: dict[str, Any] = {"lock_url": self.lock_url("detail", using, name)}
        try:
            lock = get_lock(name, using=using)
            holders = [h for h in lock.holders if h.id == request.GET.get("holder")] if lock else []
            if lock and holders:
                [holder], [stack] = holders, get_stacks(lock, holders)
                context.update(
                    who=display.who(holder), explanation=explain(stack, holder), stack=stack
                )
        except LockError as error:
            context["problems"] = [error]
        return self.render("stack", _("Where is the holder of %s?") % shorten(name), **context)
