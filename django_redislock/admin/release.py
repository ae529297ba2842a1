"""Asking whether to release, releasing, and saying what happened."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..contract.info import HolderInfo
from ..exceptions import LockError
from ..models import Lock
from ..operations import display
from ..operations.inspection import release_holders
from ..operations.names import shorten, spell
from . import references
from .page import Page
from .references import Shown
from .selection import Selection, first_few, quoted


class ReleaseView(Page):
    def is_allowed(self) -> bool:
        return bool(self.model_admin.has_release_permission(self.request))

    def get(self, request: HttpRequest) -> HttpResponse:
        """After an expired session, the login redirects here without the posted selection."""
        text = _("Nothing was released. If you had to log in again, select the locks once more.")
        return self._back(messages.WARNING, [text])

    def post(self, request: HttpRequest) -> HttpResponse:
        fields = request.POST.getlist("locks")
        if "cancelled" in request.POST:
            return HttpResponseRedirect(self.list_url())
        if "confirmed" in request.POST:
            return self._release(references.from_fields(fields))
        return self.ask(lambda: Selection.of_rows(fields, one_by_one=fields))

    def ask(self, select: Callable[[], Selection]) -> HttpResponse:
        try:
            selection = select()
        except LockError as error:
            return self._back(messages.ERROR, [_("Nothing was released. %s") % error])
        locks = selection.locks
        if not locks:
            notes = [_("Nothing was released."), *first_few(selection.notes)]
            return self._back(messages.WARNING, notes)
        rows = [
            {
                "name": shorten(lock.name),
                "full_name": spell(lock.name),
                "alias": lock.using,
                "who": display.who(holder),
                "held_for": display.duration(holder.held_for),
                "state": display.state(holder),
                "stuck": holder.stuck,
            }
            for lock in locks
            for holder in display.by_urgency(lock)
        ]
        title = ngettext("Release this lock?", "Release these %(count)d locks?", len(locks))
        return self.render(
            "release",
            title % {"count": len(locks)},
            rows=rows,
            shared_locks=len(rows) > len(locks),
            effects=display.effects_of_release(locks),
            any_ours=not all(lock.foreign for lock in locks),
            foreign_warning=any(lock.foreign for lock in locks) and display.foreign_key_warning(),
            notes=selection.notes,
            field=references.to_field(locks),
        )

    def _release(self, shown: list[Shown]) -> HttpResponse:
        by = self.request.user.get_username()
        released = 0
        still_held = []  # sentences, as in `too_late`
        too_late = []
        for using, name, holder_ids in shown:
            lock = quoted(using, name)
            try:
                freed, staying = release_holders(name, holder_ids, using=using, by=by)
            except LockError as error:
                text = _("Releasing stopped at %(lock)s. %(error)s")
                self._say(messages.ERROR, [text % {"lock": lock, "error": error}])
                break
            for holder in freed:
                self._log(using, name, holder)
            if not freed:
                too_late.append(_what_changed(lock, staying))
            elif staying:
                text = _("%(lock)s was taken from %(freed)s, and is still held by %(staying)s.")
                who = {"freed": display.who_all(freed), "staying": display.who_all(staying)}
                still_held.append(text % {"lock": lock, **who})
            else:
                released += 1
        if released:
            text = ngettext("%d lock was released.", "%d locks were released.", released)
            self._say(messages.SUCCESS, [text % released])
        self._say(messages.SUCCESS, first_few(still_held))
        warnings = first_few(too_late)
        if len(too_late) == len(shown):
            warnings = [_("Nothing was released."), *warnings]
        return self._back(messages.WARNING, warnings)

    def _log(self, using: str, name: str, holder: HolderInfo) -> None:
        # "Recent actions" knows only additions, changes and deletions, so the text says the rest.
        LogEntry.objects.create(
            user_id=self.request.user.pk,
            content_type=get_content_type_for_model(Lock),
            object_id=spell(name),
            object_repr=_("Released %s") % shorten(name),
            action_flag=CHANGE,
            change_message=f"Released from {holder}, holder {holder.id}, alias {using}.",
        )

    def _say(self, level: int, sentences: Iterable[str]) -> None:
        if text := " ".join(sentences):
            self.model_admin.message_user(self.request, text, level)

    def _back(self, level: int, sentences: Iterable[str]) -> HttpResponse:
        self._say(level, sentences)
        return HttpResponseRedirect(self.list_url())


def _what_changed(lock: str, holders: list[HolderInfo]) -> str:
    left = _("The holder that you saw had already left %s, or been released from it.") % lock
    now = _("It is now held by %s.") % display.who_all(holders) if holders else _("It is free now.")
    return f"{left} {now}"
