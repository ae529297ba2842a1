"""The search boxes. Every word or quoted phrase must match, in any case."""

from __future__ import annotations

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from django.utils.text import smart_split, unescape_string_literal

from ..contract.info import HolderInfo, LockInfo
from ..history.events import Event
from ..operations.names import spell

_WITH_PID = re.compile(r"(.*) \(pid (\d+)\)")  # as `str(HolderInfo)` ends


class Search:
    def __init__(self, query: str) -> None:
        self._terms = [_unquote(term) for term in smart_split(query.casefold())]

    def finds_lock(self, lock: LockInfo) -> bool:
        waiters = [HolderInfo(one.id, one.host, one.pid, one.label) for one in lock.queue]
        callers = [*lock.holders, *waiters]
        return all(
            _is_in(term, lock.name) or any(caller.matches(term) for caller in callers)
            for term in self._terms
        )

    def finds_event(self, event: Event) -> bool:
        pids = [str(event.pid)] if event.pid else []
        holder = event.holder
        if holder and (parts := _WITH_PID.fullmatch(holder)):
            holder = parts[1]
            pids.append(parts[2])
        texts = (event.name, event.label, event.host, event.key, holder, event.by, event.kind)
        return self.finds_any([text for text in texts if text], whole=pids)

    def finds_any(self, texts: Collection[str], whole: Collection[str] = ()) -> bool:
        """Whether each term is in one of the texts, or is one of the `whole` ones."""
        return all(
            term in whole or any(_is_in(term, text) for text in texts) for term in self._terms
        )


def _unquote(term: str) -> str:
    """As `ModelAdmin.get_search_results` does."""
    is_quoted = term[0] in "\"'" and term[0] == term[-1]
    return unescape_string_literal(term) if is_quoted else term


def _is_in(term: str, text: str) -> bool:
    """Whether it is a part of the text, or a glob for all of it."""
    forms = {text.casefold(), spell(text).casefold()}
    return any(term in form or fnmatchcase(form, term) for form in forms)
