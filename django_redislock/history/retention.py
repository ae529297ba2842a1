"""What a history drops to stay within its age and its size.

Each kind of event has room of its own, so timeouts can't push a lost lease out. Within a kind
the key with the most events gives way, so a storm on one key can't push another's events out.
Likewise the hour with the most keys loses its least contended ones, and so does the key with the
most names in an hour.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from .events import Kind, read_events
from .store import HOUR, CountedBy, HistoryStore, Tally

MOST_EVENTS = 1000  # of each kind
MOST_TALLIES = 10_000  # by key, and as many by name
# Trimming reads everything, so it makes room for many writes at once.
_SHARE_KEPT = 0.8


def trim_events(store: HistoryStore, kind: Kind, oldest: float) -> None:
    events = read_events(store, kind)
    recent = [id_ for id_, event in events.items() if event.time.timestamp() >= oldest]
    recent.sort(key=lambda id_: events[id_].time, reverse=True)
    kept = _fair_share({id_: events[id_].key for id_ in recent}, MOST_EVENTS)
    if surplus := events.keys() - kept:
        store.remove_events(kind, list(surplus))


def trim_tallies(store: HistoryStore, by: CountedBy, oldest: float) -> None:
    def group_of(tally: Tally) -> Hashable:
        return tally.hour if by == "key" else (tally.hour, tally.key)

    tallies = {tally.id: tally for tally in store.tallies(by)}
    recent = [id_ for id_, tally in tallies.items() if tally.hour + HOUR > oldest]
    recent.sort(key=lambda id_: (tallies[id_].callers, tallies[id_].hour), reverse=True)
    kept = _fair_share({id_: group_of(tallies[id_]) for id_ in recent}, MOST_TALLIES)
    if surplus := tallies.keys() - kept:
        store.remove_tallies(by, list(surplus))


def _fair_share(groups: Mapping[str, Hashable], most: int) -> set[str]:
    """The ids to keep, of ids with their groups: each group's first, then each one's second..."""
    seen: Counter[Hashable] = Counter()
    ranks = {}
    for id_, group in groups.items():
        seen[group] += 1
        ranks[id_] = seen[group]
    if len(ranks) <= most:
        return set(ranks)
    return set(sorted(ranks, key=ranks.__getitem__)[: int(most * _SHARE_KEPT)])
