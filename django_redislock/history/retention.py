"""What a history drops to stay within its age and its size.

Each kind of event has room of its own, so timeouts can't push a lost lease out. Within a kind
the key with the most events gives way, so a storm on one key can't push another's events out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from .events import Kind, read_events
from .store import HOUR, HistoryStore

MOST_EVENTS = 1000  # of each kind
MOST_TALLIES = 10_000
# Trimming reads everything, so it makes room for many writes at once.
_SHARE_KEPT = 0.8


def trim_events(store: HistoryStore, kind: Kind, oldest: float) -> None:
    events = sorted(read_events(store, kind).items(), key=lambda item: item[1].time, reverse=True)
    recent = [(id_, event.key) for id_, event in events if event.time.timestamp() >= oldest]
    kept = _fair_share(recent, MOST_EVENTS)
    if surplus := [id_ for id_, _ in events if id_ not in kept]:
        store.remove_events(kind, surplus)


def trim_tallies(store: HistoryStore, oldest: float) -> None:
    """The hour with the most keys loses its least contended ones."""
    tallies = sorted(store.tallies(), key=lambda tally: (tally.callers, tally.hour), reverse=True)
    recent = [(tally.id, tally.hour) for tally in tallies if tally.hour + HOUR > oldest]
    kept = _fair_share(recent, MOST_TALLIES)
    if surplus := [id_ for tally in tallies if (id_ := tally.id) not in kept]:
        store.remove_tallies(surplus)


def _fair_share(rows: Iterable[tuple[str, Hashable]], most: int) -> set[str]:
    """The ids to keep, of ids with their groups: each group's first, then each one's second..."""
    seen: Counter[Hashable] = Counter()
    ranks = {}
    for id_, group in rows:
        seen[group] += 1
        ranks[id_] = seen[group]
    if len(ranks) <= most:
        return set(ranks)
    return set(sorted(ranks, key=ranks.__getitem__)[: int(most * _SHARE_KEPT)])
