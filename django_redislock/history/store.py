"""What a backend provides to keep a history. It only stores: `retention.py` sets the bounds."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

HOUR = 3600

# Contention is counted twice. A project has few keys, so the tallies by key can have every caller.
# Names have no bound, so the tallies by name may leave some out, without making a total wrong.
CountedBy = Literal["key", "name"]


@dataclass(slots=True)
class Tally:
    """The contention in one hour for one key, or for one of its names. Times are seconds."""

    hour: int  # its start, as a Unix time
    key: str  # printable, and at most 200 characters
    waited: int = 0  # callers that got the lock after a wait
    turned_away: int = 0  # callers that did not get it, with or without a wait
    total_wait: float = 0
    longest_wait: float = 0
    name: str = ""  # empty in a tally by key

    @property
    def id(self) -> str:
        return digest(self.hour, self.subject)

    @property
    def subject(self) -> str:
        """The key and the name, as one text that any store can hold."""
        return f"{self.key}\t{json.dumps(self.name)}" if self.name else self.key

    @classmethod
    def from_stored(
        cls,
        hour: int,
        subject: str,
        waited: int,
        turned_away: int,
        total_wait: float,
        longest_wait: float,
    ) -> Tally:
        key, _, quoted_name = subject.partition("\t")
        name = json.loads(quoted_name) if quoted_name else ""
        return cls(hour, key, waited, turned_away, total_wait, longest_wait, name)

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
    def add_tallies(self, by: CountedBy, tallies: Sequence[Tally]) -> int:
        """Add each atomically to the stored one with its id, and return how many are stored now."""

    @abstractmethod
    def tallies(self, by: CountedBy) -> list[Tally]: ...

    @abstractmethod
    def remove_tallies(self, by: CountedBy, ids: Sequence[str]) -> None: ...


def hour_of(timestamp: float) -> int:
    """The start of the hour that this moment lies in."""
    return int(timestamp) // HOUR * HOUR


def digest(*parts: object) -> str:
    """An id that every process derives alike."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
