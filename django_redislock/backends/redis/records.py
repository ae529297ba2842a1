"""The registry's records, as the scripts report them."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contract.info import HolderInfo, LockInfo, WaiterInfo
from ...contract.messages import EXCLUSIVE, SHARED

_compact_json = json.JSONEncoder(separators=(",", ":")).encode


class About(NamedTuple):
    """What a ticket's record says of its caller. It is stored as a JSON list, in this order.

    The scripts don't parse it. They look only at how its text ends (see hand_over.lua):

    - A lock in transit has its proof once more, as the last item. No other list ends in a string.
    - A provisional adopter has the hand-over after `finishing`, in the place of `worked_for`.
    """

    host: str
    pid: int
    label: str
    max_hold: float | None
    listening: bool  # its process was subscribed, so the server can tell whether that is alive
    stuck_after: float | None = None
    proof: str | None = None
    finishing: bool = False
    worked_for: Any = None  # with a proof: the seconds from the grant to the hand-over

    def encode(self, adopts: bool) -> str:
        """Items at the end are left out where nothing needs them."""
        if self.proof:
            return _compact_json([*self, self.proof])
        if self.finishing or adopts:
            last = "finishing"
        elif self.stuck_after is not None:
            last = "proof"
        else:
            last = "listening"
        return _compact_json(self[: self._fields.index(last) + 1])


@functools.lru_cache(maxsize=512)
def _read_about(text: str) -> About:
    return About(*json.loads(text)[: len(About._fields)])


@dataclass(slots=True)
class Record:
    """A ticket as records.lua stores it, with times in seconds from now."""

    id: str
    state: str
    mode: str
    expires_in: float
    ttl: float
    age: float
    renewed_ago: float
    fence: int
    about: About

    @classmethod
    def parse(cls, line: str, now: int) -> Record:
        id_, state, mode, expires, ttl, since, renewed, fence, _, _, _, about = line.split(" ", 11)
        return cls(
            id=id_,
            state=state,
            mode=mode,
            expires_in=(int(expires) - now) / 1000,
            ttl=int(ttl) / 1000,
            age=(now - int(since)) / 1000,
            renewed_ago=(now - int(renewed)) / 1000,
            fence=int(fence),
            about=_read_about(about),
        )

    @property
    def listening(self) -> bool:
        return self.about.listening

    @property
    def process(self) -> str:
        return self.id.partition("-")[0]

    @property
    def mode_name(self) -> str:
        return self.mode if self.mode in (EXCLUSIVE, SHARED) else "semaphore"

    def as_holder(
        self, alive: bool | None = None, expires: bool = True, epoch_id: int = 0
    ) -> HolderInfo:
        about = self.about
        renewed_ago = self.renewed_ago
        if about.proof and about.worked_for is not None:  # a flush doesn't reset this
            renewed_ago = max(self.age - about.worked_for, 0)
        return HolderInfo(
            id=self.id,
            host=about.host,
            pid=about.pid,
            label=about.label,
            held_for=self.age,
            expires_in=self.expires_in if expires else None,
            fence=self.fence,
            renewed_ago=renewed_ago,
            ttl=self.ttl,
            max_hold=about.max_hold,
            alive=alive,
            resting=self.state == "resting" and not about.proof,
            in_transit=bool(about.proof),
            stuck_after=about.stuck_after,
            finishing=about.finishing,
            restored=self.fence < epoch_id,  # both are the server's time, in microseconds
        )

    def as_waiter(self) -> WaiterInfo:
        about = self.about
        return WaiterInfo(self.id, about.host, about.pid, about.label, self.mode_name, self.age)


def parse_holder(detail: bytes, epoch_id: int = 0, is_subscribed: bool = False) -> HolderInfo:
    """From `describe_holder` in holders.lua."""
    now, _, line = detail.decode().partition(" ")
    record = Record.parse(line, int(now))
    return record.as_holder(alive=is_subscribed or None, epoch_id=epoch_id)


def count_waiters(lock_record: bytes) -> int:
    """From `encode_lock` in records.lua."""
    return int(lock_record.split()[4])


@dataclass
class Reading:
    """What inspect.lua says about one lock."""

    name: str
    key_expires_in: float | None
    size: int
    foreign_id: str | None
    complete: bool
    records: list[Record]

    @classmethod
    def parse(cls, name: str, text: bytes, now: int) -> Reading:
        head, *lines = text.decode().split("\n")
        key_ttl, size, foreign_id, ending = head.split()
        return cls(
            name,
            int(key_ttl) / 1000 if int(key_ttl) >= 0 else None,
            int(size),
            None if foreign_id == "-" else foreign_id,
            ending == "end",
            [Record.parse(line, now) for line in lines],
        )

    @property
    def is_taken(self) -> bool:
        return bool(self.foreign_id) or any(
            record.state != "waiting" and record.expires_in >= 0 for record in self.records
        )

    def as_lock(self, alias: str, alive: dict[str, bool]) -> LockInfo | None:
        if not self.is_taken:
            return None
        live = [record for record in self.records if record.expires_in >= 0]
        held = [record for record in live if record.state != "waiting"]
        queue = tuple(record.as_waiter() for record in live if record.state == "waiting")
        if self.foreign_id:
            holder = HolderInfo(self.foreign_id, expires_in=self.key_expires_in)
            return LockInfo(self.name, alias, "foreign", None, (holder,), len(queue), queue)
        expires = self.key_expires_in is not None
        holders = tuple(
            record.as_holder(alive.get(record.process) if record.listening else None, expires)
            for record in held
        )
        limit = int(held[0].mode) if held[0].mode.isdecimal() else None
        return LockInfo(self.name, alias, held[0].mode_name, limit, holders, len(queue), queue)
