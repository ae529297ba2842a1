"""Which of the selected locks may still be released, with a note for each that has changed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from .. import conf
from ..contract.info import LockInfo
from ..exceptions import LockUnavailable
from ..operations import display
from ..operations.inspection import get_locks
from ..operations.names import shorten
from . import references
from .changelist import LockList
from .references import Shown

_MOST_NAMED = 10


@dataclass
class Selection:
    """Locks, each with only those of its holders that the operator has seen."""

    locks: list[LockInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_rows(cls, fields: list[str], one_by_one: list[str]) -> Selection:
        """A foreign key counts only if its field is also among those chosen `one_by_one`."""
        shown = references.from_fields(fields)
        singled_out = {(using, name) for using, name, _ids in references.from_fields(one_by_one)}
        present = _read(shown)
        selection = cls()
        foreign_keys = 0
        for using, name, holder_ids in shown:
            lock = present.get((using, name))
            if lock is None:
                selection.notes.append(_("%s is free by now.") % quoted(using, name))
            elif lock.foreign and (using, name) not in singled_out:
                foreign_keys += 1
            else:
                selection._add(lock, set(holder_ids))
        selection._explain_foreign_keys(foreign_keys)
        return selection

    @classmethod
    def of_list(cls, listing: LockList, fingerprints: str) -> Selection:
        """All pages of the list, as far as they have not changed since they were counted."""
        if listing.problems:
            raise LockUnavailable(" ".join(listing.problems))
        unmatched = set(fingerprints.split())
        selection = cls()
        foreign_keys = 0
        for lock in listing.locks:
            ids = {references.fingerprint(lock, h): h.id for h in listing.selection(lock).holders}
            seen = {ids[one] for one in ids.keys() & unmatched}
            unmatched -= ids.keys()
            if lock.foreign:
                foreign_keys += 1
            elif seen:
                selection._add(lock, seen)
            else:
                text = _("%s was not on the list with its present holder, and is left alone.")
                selection.notes.append(text % quoted(lock.using, lock.name))
        selection._explain_foreign_keys(foreign_keys)
        if unmatched:
            text = ngettext(
                "%d holder that you selected is no longer on the list.",
                "%d holders that you selected are no longer on the list.",
                len(unmatched),
            )
            selection.notes.append(text % len(unmatched))
        return selection

    def _add(self, lock: LockInfo, seen: set[str]) -> None:
        """Take in those of the holders that are still there, and describe the rest."""
        chosen = lock.with_holders(lambda holder: holder.id in seen)
        others = [holder for holder in lock.holders if holder.id not in seen]
        words = {"lock": quoted(lock.using, lock.name), "who": others and display.who_all(others)}
        if not chosen.holders:
            self.notes.append(_("%(lock)s has passed to %(who)s, and is left alone.") % words)
            return
        self.locks.append(chosen)
        if gone := len(seen) - len(chosen.holders):
            text = ngettext(
                "%(count)d holder of %(lock)s has left by now.",
                "%(count)d holders of %(lock)s have left by now.",
                gone,
            )
            self.notes.append(text % {**words, "count": gone})
        if others:
            self.notes.append(_("%(lock)s will still be held by %(who)s.") % words)

    def _explain_foreign_keys(self, count: int) -> None:
        if count:
            advice = _("To delete one, tick its own box or open its page.")
            self.notes.insert(0, f"{display.foreign_keys_left(count)} {advice}")


def quoted(using: str, name: str) -> str:
    """A lock's name as a message gives it."""
    words = _("“%(name)s” (alias %(alias)s)") if len(conf.configured()) > 1 else _("“%(name)s”")
    return words % {"name": shorten(name), "alias": using}


def first_few(sentences: list[str]) -> list[str]:
    """The first sentences, and a count of the rest, to keep a message short."""
    more = len(sentences) - _MOST_NAMED
    if more <= 0:
        return sentences
    return [*sentences[:_MOST_NAMED], ngettext("And %d more.", "And %d more.", more) % more]


def _read(shown: list[Shown]) -> dict[tuple[str, str], LockInfo]:
    names: dict[str, set[str]] = defaultdict(set)
    for using, name, _ids in shown:
        names[using].add(name)
    locks = [lock for using in names for lock in get_locks(names[using], using=using)]
    return {(lock.using, lock.name): lock for lock in locks}
