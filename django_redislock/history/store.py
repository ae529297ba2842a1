"""What a backend provides to keep a history. It only stores: `retention.py` sets the bounds."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

HOUR = 3600


@dataclass(slots=True)
class Tally:
    """The contention for one key in one hour. Times are seconds."""

    hour: int  # its start, as a Unix time
    key: str  # printable, and at most 200 characters
    waited: int = 0  # callers that got the lock after a wait
    turned_away: int = 0  # callers that did not get it, with or without a wait
    total_wait: float = 0
    longest_wait: float = 0

    @property
    def id(self) -> str:
        return digest(self.hour, self.key)

    @property
    def callers(self) -> int:
        return self.waited + self.turned_away

    def add(self, other: Tally) -> None:
        self.waited += other.waited
        self.turned_away += other.turned_away
        self.total_wait += other.total_wait
        self.longest_wait = max(self.longest_wait, other.longest_wait)


class HistoryStore(ABC):
    """One alias's history, shared by all processes. A failure raises `LockUnavailable`.

    An event is ASCII text. Its kind is a word of at most 16 letters, and an id is 32 hex digits.
    """

    @abstractmethod
    def add_events(self, kind: str, events: Mapping[str, str]) -> int:
        """Store those whose id is new, and return how many of this kind are stored now."""

    @abstractmethod
    def events(self, kind: str) -> dict[str, str]:
        """All of this kind, by id."""

    @abstractmethod
    def remove_events(self, kind: str, ids: Sequence[str]) -> None: ...

    @abstractmethod
    def add_tallies(self, tallies: Sequence[Tally]) -> int:
        """Add each atomically to the stored one with its id, and return how many are stored now."""

    @abstractmethod
    def tallies(self) -> list[Tally]: ...

    @abstractmethod
    def remove_tallies(self, ids: Sequence[str]) -> None: ...


def digest(*parts: object) -> str:
    """An id that every process derives alike."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
