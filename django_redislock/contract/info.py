"""What is known about a lock. Times are seconds by the server's clock; None is unknown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..utils.text import printable

_HOLDER_JSON = ("id", "host", "pid", "label", "held_for", "expires_in", "fence")


class FoundNames(NamedTuple):
    names: list[str]
    complete: bool  # False if the search for foreign keys was cut short


# Not frozen, which would add a twentieth to the time of a try at a busy lock.
@dataclass(unsafe_hash=True)
class HolderInfo:
    id: str
    host: str | None = None
    pid: int | None = None
    label: str | None = None
    held_for: float | None = None
    expires_in: float | None = None
    fence: int | None = None
    renewed_ago: float | None = None
    ttl: float | None = None
    max_hold: float | None = None
    alive: bool | None = None
    resting: bool = False
    stuck: str | None = None
    stuck_after: float | None = None  # None: as the alias says
    # Handed over, and not yet resumed. `renewed_ago` is then the time since the hand-over.
    in_transit: bool = False
    finishing: bool = False  # its work has committed, and it only runs its on_commit hooks
    # Only in a "busy" reply: granted before the store last forgot, so maybe released since.
    restored: bool = False
    heard_at: float | None = None  # where `alive` can't be told: it rises while its process runs
    deadlock: tuple[str, ...] = ()  # the circle of locks that it waits through, ending with its own
    silent_for: float | None = None  # where `alive` can't be told: since its last sign of life

    def __str__(self) -> str:
        if self.host is None:
            return "another program"
        return printable(f"{self.label} on {self.host} (pid {self.pid})")

    @property
    def is_at_work(self) -> bool:
        """Whether code should be running under it, and renewing it."""
        return not self.resting and not self.in_transit

    def matches(self, text: str) -> bool:
        """Whether the text is its whole id or pid, or part of its label or host, in any case."""
        text = text.casefold()
        is_its_pid = self.pid is not None and text == str(self.pid)
        if is_its_pid or text == self.id.casefold():
            return True
        parts = (self.label or "", self.host or "")
        return any(text in form.casefold() for part in parts for form in (part, printable(part)))

    def as_json(self) -> dict[str, Any]:
        fields = {field: getattr(self, field) for field in _HOLDER_JSON}
        return fields | {"in_transit_for": self.renewed_ago if self.in_transit else None}


@dataclass(frozen=True)
class WaiterInfo:
    id: str
    host: str
    pid: int
    label: str
    mode: str
    waiting_for: float


@dataclass(frozen=True)
class LockInfo:
    name: str
    using: str
    mode: str  # "exclusive", "shared", "semaphore" or "foreign"
    limit: int | None
    holders: tuple[HolderInfo, ...]
    waiters: int
    queue: tuple[WaiterInfo, ...]

    @property
    def stuck(self) -> str | None:
        """Why the lock is stuck, in words, or None."""
        return next((holder.stuck for holder in self.holders if holder.stuck), None)

    @property
    def resting(self) -> bool:
        """The work is done, and only `min_hold` keeps the lock taken."""
        return bool(self.holders) and all(holder.resting for holder in self.holders)

    @property
    def foreign(self) -> bool:
        """Another program set the key. It may be a lock, or any other data."""
        return self.mode == "foreign"

    def with_holders(self, wanted: Callable[[HolderInfo], object]) -> LockInfo:
        """The same lock, with only some of its holders."""
        return replace(self, holders=tuple(filter(wanted, self.holders)))

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "mode": self.mode,
            "waiters": self.waiters,
            "stuck": self.stuck,
            "holders": [holder.as_json() for holder in self.holders],
        }
