"""Which locks are contended, in rows that an operator knows by name.

Callers are counted by key: a decorator's template, or else the function that takes the lock. A
template says which locks it stands for. A function doesn't, so its row is called after the names
that it was seen to want: `nightly` if that is the only one, and `order:*` if they differ in an id.
Functions that get the same title share a row.
"""

from __future__ import annotations

import glob
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from ..backends import get_backend
from ..history.events import utc
from ..history.store import Tally
from .names import name_matches, shorten

T = TypeVar("T")
K = TypeVar("K")

_MOST_ROWS_OF_A_KEY = 10
_MOST_NAMES_IN_JSON = 10
_TEMPLATE_FIELD = re.compile(r"\{.*?\}")
_WORD_OR_SIGN = re.compile(r"[^\W_]+|.", re.DOTALL)


class Subject(NamedTuple):
    """The locks that a row stands for."""

    title: str  # printable
    name: str | None = None  # if it is a single lock
    glob: str | None = None  # if their names have something in common


@dataclass
class Contention:
    using: str
    subject: Subject
    tallies: list[Tally] = field(default_factory=list)  # they count each caller once
    names: Counter[str] = field(default_factory=Counter)  # callers, as far as they are known

    @property
    def total(self) -> Tally:
        return add_up(self.tallies)

    @property
    def hours(self) -> dict[int, Tally]:
        """Those in which it was contended, in order."""
        by_hour = _grouped(self.tallies, lambda tally: tally.hour)
        return {hour: add_up(by_hour[hour]) for hour in sorted(by_hour)}

    @property
    def keys(self) -> list[str]:
        return sorted({tally.key for tally in self.tallies})

    @property
    def texts(self) -> list[str]:
        """What a search looks at."""
        return [self.subject.title, *self.keys, *self.names]

    def matches(self, pattern: str) -> bool:
        return any(name_matches(text, pattern) for text in self.texts)

    def as_json(self) -> dict[str, Any]:
        hours = [{"hour": utc(hour).isoformat(), **_figures(t)} for hour, t in self.hours.items()]
        return {
            "key": self.subject.title,
            **_figures(self.total),
            "keys": self.keys,
            "names": dict(self.names.most_common(_MOST_NAMES_IN_JSON)),
            "hours": hours,
        }


def list_contention(*, using: str, since: float = math.inf) -> list[Contention]:
    """What was contended in the whole hours that reach into the last so many seconds, by rank."""
    history = get_backend(using).history
    totals = _grouped(history.tallies(since, by="key"), lambda tally: tally.key)
    named = _grouped(history.tallies(since, by="name"), lambda tally: tally.key)
    rows: dict[Subject, Contention] = {}
    for key in totals:
        for share in _share_out(key, totals[key], named.get(key, [])):
            row = rows.setdefault(share.subject, Contention(using, share.subject))
            row.tallies += share.counted
            for tally in share.named:
                row.names[tally.name] += tally.callers
    return sorted(rows.values(), key=most_contended_first)


def most_contended_first(row: Contention) -> tuple[int, float, str]:
    total = row.total
    return -total.callers, -total.total_wait, row.subject.title


def add_up(tallies: Iterable[Tally]) -> Tally:
    total = Tally(hour=0, key="")
    for tally in tallies:
        total.add(tally)
    return total


class _Share(NamedTuple):
    """What one key adds to one row."""

    subject: Subject
    counted: list[Tally]
    named: list[Tally]


def _share_out(key: str, totals: list[Tally], named: list[Tally]) -> Iterator[_Share]:
    names = {tally.name for tally in named}
    if _TEMPLATE_FIELD.search(key):
        yield _Share(_subject_of_template(key, names), totals, named)
        return
    if subject := _common_subject(names):
        yield _Share(subject, totals, named)
        return
    # One function may take unrelated locks, as `redislock run` does.
    families = _grouped(named, lambda tally: _WORD_OR_SIGN.findall(tally.name)[0])
    are_few_words = len(families) <= _MOST_ROWS_OF_A_KEY and all(map(str.isalpha, families))
    all_callers_are_named = add_up(named).callers == add_up(totals).callers
    if not (are_few_words and all_callers_are_named):
        yield _Share(Subject(key), totals, named)
        return
    for family in families.values():
        subject = _common_subject({tally.name for tally in family})
        assert subject  # they have their first word in common
        yield _Share(subject, family, family)


def _subject_of_template(template: str, names: Collection[str]) -> Subject:
    plain = "*".join(map(glob.escape, _TEMPLATE_FIELD.split(template)))
    for pattern in (plain, f"*:{plain}"):  # a name may have a namespace
        if all(fnmatchcase(name, pattern) for name in names):
            return Subject(template, glob=pattern)
    return Subject(template)


def _common_subject(names: Collection[str]) -> Subject | None:
    """The only name, or the whole words that all of them begin and end with."""
    if len(names) == 1:
        [name] = names
        return Subject(shorten(name), name=name)
    words = [_WORD_OR_SIGN.findall(name) for name in names]
    first_words = _common_start(words)
    last_words = _common_start([one[len(first_words) :][::-1] for one in words])[::-1]
    start = "".join(first_words)
    end = "".join(last_words)
    if not any(map(str.isalpha, start + end)):
        return None
    return Subject(shorten(f"{start}*{end}"), glob=f"{glob.escape(start)}*{glob.escape(end)}")


def _common_start(lists: Iterable[Sequence[str]]) -> list[str]:
    common = []
    for column in zip(*lists, strict=False):
        if len(set(column)) > 1:
            break
        common.append(column[0])
    return common


def _grouped(items: Iterable[T], group_of: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[group_of(item)].append(item)
    return groups


def _figures(tally: Tally) -> dict[str, float]:
    return {
        "waited": tally.waited,
        "turned_away": tally.turned_away,
        "total_wait": round(tally.total_wait, 3),
        "longest_wait": round(tally.longest_wait, 3),
    }
