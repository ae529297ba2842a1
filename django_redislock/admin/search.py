"""The search boxes. Every word or quoted phrase must match, in any case."""

from __future__ import annotations

from fnmatch import fnmatchcase

from django.utils.text import smart_split, unescape_string_literal

from ..contract.info import HolderInfo, LockInfo
from ..history.events import Event
from ..operations.names import spell


class Search:
    def __init__(self, query: str) -> None:
        # As `ModelAdmin.get_search_results` reads them.
        self._terms = [
            unescape_string_literal(bit) if bit[0] in "\"'" and bit[0] == bit[-1] else bit
            for bit in smart_split(query.casefold())
        ]

    def finds_lock(self, lock: LockInfo) -> bool:
        return all(
            _is_in(term, lock.name)
            or any(holder.matches(term) for holder in lock.holders)
            or any(HolderInfo(w.id, w.host, w.pid, w.label).matches(term) for w in lock.queue)
            for term in self._terms
        )

    def finds_event(self, event: Event) -> bool:
        texts = (event.name, event.label, event.host, event.key, event.holder, event.by, event.kind)
        return all(
            term == str(event.pid) or any(text and _is_in(term, text) for text in texts)
            for term in self._terms
        )


def _is_in(term: str, text: str) -> bool:
    """Whether it is a part of the text, or a glob for all of it."""
    forms = {text.casefold(), spell(text).casefold()}
    return any(term in form or fnmatchcase(form, term) for form in forms)
