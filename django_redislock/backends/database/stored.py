"""One lock as a statement has read it, and what must be written for the changes made to it.

There are two ways to write its row. The *whole row* can say anything, but only if nobody else has
written since the read. *Edits* replace parts of its text, and work whatever others have done. They
can change a ticket that is there and add a tombstone, but can't add a holder.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from ...contract.messages import LONGEST_DELAY, Intent
from ...exceptions import LockUnavailable
from .tickets import EMPTY, FORMAT, SECOND, Row, StoredEpoch, Ticket, to_json

_TOMBSTONE_LASTS = int(LONGEST_DELAY * SECOND)
_NO_EPOCH = StoredEpoch()
_Kind = Literal["left", "revoked"]  # of a tombstone


class Edit(NamedTuple):
    """A replacement in the row's text."""

    old: str
    new: str


class StoredLock:
    """One name's tickets, as they are at `now`. Those that have expired are left out."""

    def __init__(
        self,
        name: str,
        now: int,
        row: Row,
        line: Iterable[Ticket] = (),
        epoch: StoredEpoch = _NO_EPOCH,
    ) -> None:
        """`line` has the live waiters at the front, and those that the requests are about."""
        stored = json.loads(row.tickets) if row.tickets else EMPTY
        if stored["format"] != FORMAT:
            raise LockUnavailable(
                f"Lock {name!r} has format {stored['format']}, and this release knows {FORMAT}."
            )
        self._stored = stored
        self.name = name
        self.now = now
        self.fence = row.fence
        self.written_at = row.expires  # of a row that is empty, and 0 if there is none
        self.is_recovering = now < epoch.opens
        self._epoch_id = epoch.id
        self._first_fence = epoch.opens  # no grant of this epoch has a lower one

        # Tombstones, by id, with their ends: of tickets that must not come back, and of holders
        # whose lock was taken from them.
        self.left: dict[str, int] = {id_: end for id_, end in stored["left"].items() if end > now}
        self.revoked = {id_: end for id_, end in stored["revoked"].items() if end > now}

        self.holders: dict[str, Ticket] = {}
        self.unconfirmed: dict[str, Ticket] = {}
        self.expired: list[Ticket] = []  # holders that were left out
        self.waiters: dict[str, Ticket] = {}  # in order of arrival
        self._stored_fields: dict[str, dict[str, Any]] = {}  # by id
        for fields in stored["tickets"]:
            self._load(fields, row)
        self._waits_in_row = set(self.waiters)  # release 0.3 keeps its line there
        self._is_used_by_0_3 = any("epoch" not in fields for fields in stored["tickets"])
        waiters = sorted([*self.waiters.values(), *line], key=attrgetter("since", "id"))
        self.waiters = {one.id: one for one in waiters if one.id not in self.holders}

        # What is to be written to the row.
        self.needs_whole_row = False
        self.promised = False  # someone will rely on the change, so it must survive a crash
        self._edited: dict[str, Ticket] = {}  # by id
        self._new_tombstones: dict[_Kind, dict[str, int]] = {}
        # What is to be written to the line.
        self.joined: list[Ticket] = []
        self.checked_in: list[str] = []
        self.departed: list[str] = []
        self._arrivals: list[Intent] = []  # all that asked and were not in line
        self.displaced: list[str] = []  # holders that others have taken it from, or taken it over

    def _load(self, fields: dict[str, Any], row: Row) -> None:
        ticket = Ticket.load(fields)
        self._stored_fields[ticket.id] = fields
        is_holding = ticket.state == "holding"
        if is_holding and ticket.id in self.left:  # a late request has slipped in before an edit
            return
        if is_holding and not ticket.fence:  # see `first_ticket`
            ticket.fence = row.fence
            ticket.expires = row.expires
            ticket.renewed = row.expires - ticket.ttl
            ticket.since = ticket.renewed
        is_unconfirmed = is_holding and ticket.epoch not in (0, self._epoch_id)
        if ticket.expires < self.now:
            if not (ticket.state == "waiting" or ticket.offered or is_unconfirmed):
                self.expired.append(ticket)
        elif ticket.state == "waiting":
            self.waiters[ticket.id] = ticket
        elif is_unconfirmed:
            self.unconfirmed[ticket.id] = ticket
        else:
            self.holders[ticket.id] = ticket

    def _add_tombstone(self, kind: _Kind, id_: str, start: int = 0) -> None:
        end = max(start, self.now) + _TOMBSTONE_LASTS
        tombstones = self.left if kind == "left" else self.revoked
        tombstones[id_] = end
        self._new_tombstones.setdefault(kind, {})[id_] = end
        self.needs_whole_row |= not self.written_at  # there is no row to edit

    # What is to be written.

    @property
    def changed(self) -> bool:
        """Whether its row is to be written."""
        return self.needs_whole_row or bool(self._edited or self._new_tombstones)

    def _stored_holders(self) -> Iterator[Ticket]:
        return itertools.chain(self.holders.values(), self.unconfirmed.values())

    def as_row(self) -> Row:
        waiters = [one for one in self.waiters.values() if one.id in self._waits_in_row]
        tickets = [*self._stored_holders(), *waiters]
        ends = [*(one.expires for one in tickets), *self.left.values(), *self.revoked.values()]
        if not ends:
            return Row("", self.fence, self.now)
        is_alone = len(ends) == len(tickets) == 1 and tickets[0].state == "holding"
        text = to_json(EMPTY | {"tickets": tickets, "left": self.left, "revoked": self.revoked})
        return Row(text, self.fence, max(ends), tickets[0].id if is_alone else "")

    def as_edits(self) -> list[Edit]:
        """Unless it `needs_whole_row`, these hold whatever has become of the other tickets."""
        edits = [
            Edit(to_json(self._stored_fields[id_]), to_json(ticket))
            for id_, ticket in self._edited.items()
        ]
        return edits + [self._edit_for_tombstones(kind) for kind in self._new_tombstones]

    def edited_until(self) -> int:
        """Not for tombstones, as the row's expiry may be a holder's own (see `first_ticket`)."""
        return max((ticket.expires for ticket in self._edited.values()), default=0)

    def _edit_for_tombstones(self, kind: _Kind) -> Edit:
        """It puts the new ones ahead of any others, whichever those are by now."""
        key = f'"{kind}":'  # no label can have this text, since its quotes would be escaped
        new = to_json(self._new_tombstones[kind])
        if not self._stored[kind]:
            return Edit(key + "{}", key + new)
        return Edit(key + '{"', key + new.removesuffix("}") + ',"')
