"""Who holds a lock, and who is next. Nothing here has a clock or does I/O.

A waiter whose turn has come is *admitted*, which keeps rivals behind it until it asks again or its
short lease ends. It is made a holder in its absence only if it shares the lock: when someone behind
it gets there first, or for a reader, whenever the row is written whole.

After a failover the row may be an old one. A holder's ticket from an earlier epoch is then
*unconfirmed*: its process may be about to renew it, or may have released it. Nothing is granted
while the epoch's grace lasts. After that, the first grant drops the unconfirmed tickets.

The Lua scripts have the same rules, and `tests/backends/test_rules.py` compares the two.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...contract.info import HolderInfo, LockInfo
from ...contract.messages import EXCLUSIVE, SHARED, Intent, Verdict
from .stored import StoredLock
from .tickets import SECOND, WAITER_LEASE, Ticket, lease_of

FRONT_OF_LINE = 16  # only so many waiters are read, and so admitted at once

_CHECK_IN_AFTER = 0.6 * SECOND  # waiters ask more often than their lease needs a write


class Answer(NamedTuple):
    verdict: Verdict
    fence: int = 0
    holder: HolderInfo | None = None
    is_next: bool = False  # of a waiter: no other is ahead of it


class Lock(StoredLock):
    # Requests.

    def ask(self, intent: Intent, may_queue: bool) -> Answer:
        if intent.id in self.left:
            return Answer("gone")
        if ticket := self.holders.get(intent.id):
            return self._grant(ticket)
        is_new = intent.id not in self.waiters
        if is_new:
            self.waiters[intent.id] = Ticket.waiter(intent, self.now)
            self._arrivals.append(intent)
        ticket = self.waiters[intent.id]
        admitted = self.admitted()
        if ticket not in admitted and (may_queue or self.is_recovering):
            if is_new:
                self.joined.append(ticket)
                self._queue_in_row_too(ticket)
            self._check_in(ticket)
            is_next = next(iter(self.waiters)) == ticket.id
            return Answer("recovering" if self.is_recovering else "queued", is_next=is_next)
        if is_new:
            del self.waiters[ticket.id]
        self._leave_line(ticket.id)
        if ticket not in admitted:
            return self._refuse()
        for ahead in admitted[: admitted.index(ticket)]:
            self._offer(ahead)
        self._make_holder(ticket)
        return self._grant(ticket)

    def adopt(self, intent: Intent, sender_id: str, proof: str) -> Answer:
        """Take over a lock that is in transit.

        The reply can be lost, and the token must then work again. So the adopter keeps the
        sender's ticket until it first renews its own.
        """
        if intent.id in self.left:
            return Answer("gone")
        if self.is_recovering:
            return Answer("recovering")
        if ticket := self.holders.get(intent.id):
            return self._grant(ticket)
        earlier_try = self.unconfirmed.get(intent.id)
        if earlier_try and earlier_try.sender and self._has_room(earlier_try):
            self.holders[earlier_try.sender.id] = earlier_try.sender
        with_proof = (one for one in self.holders.values() if (one.sender or one).proof == proof)
        holder = self.holders.get(sender_id) or next(with_proof, None)
        if not holder:
            return Answer("gone")
        sender = holder.sender or holder
        is_silent_adopter = holder.sender and holder.renewed + holder.ttl < self.now
        if holder.state == "holding" and not is_silent_adopter:
            return Answer("unsent")
        if sender.expires < self.now or sender.proof != proof:
            return Answer("gone")
        del self.holders[holder.id]
        self._add_tombstone("left", holder.id)
        self.displaced.append(holder.id)
        ticket = Ticket.waiter(intent, self.now)
        self._make_holder(ticket)
        ticket.sender = sender
        ticket.expires = sender.expires
        return self._grant(ticket)

    def renew(self, intent: Intent) -> Answer:
        if intent.state == "waiting":
            stands = self._keep_waiting(intent)
        elif intent.state == "expiring":
            self._shorten(intent)
            stands = False
        else:
            stands = self._keep_holding(intent)
        if stands:
            return Answer("stands")
        if intent.id in self.revoked:
            return Answer("revoked")
        return Answer("freed" if intent.id in self.left else "gone")

    def unlock(self, intent: Intent) -> Answer:
        self._leave_line(intent.id)
        ticket = self.holders.pop(intent.id, None) or self.unconfirmed.pop(intent.id, None)
        if ticket:
            was_held = self._let_go(ticket, intent)
        else:
            # Nothing is granted during the grace, so a holder that was forgotten is still alone.
            was_held = self.is_recovering and self._may_come_back(intent)
        if intent.tombstone and intent.id not in self.left:
            self._add_tombstone("left", intent.id)
        if was_held:
            return Answer("freed")
        return Answer("revoked" if intent.id in self.revoked else "gone")

    def revoke(self, holder_id: str) -> bool:
        ticket = self.holders.pop(holder_id, None) or self.unconfirmed.pop(holder_id, None)
        if not ticket:
            return False
        # A holder that is at work may ask after its lock until its lease ends.
        start = ticket.expires if ticket.state == "holding" else self.now
        self._add_tombstone("revoked", ticket.id, start)
        self.displaced.append(ticket.id)
        self.needs_whole_row = True
        self.promised = True
        return True

    def mark_passed_on(self, ticket: Ticket) -> None:
        ticket.passed_on = True
        self._edited[ticket.id] = ticket

    # Waiters.

    def admitted(self) -> list[Ticket]:
        """The waiters whose turn has come."""
        if self.is_recovering or not self.waiters:
            return []
        admitted: list[Ticket] = []
        first = next(iter(self.holders.values()), None)
        for ticket in itertools.islice(self.waiters.values(), FRONT_OF_LINE):
            if first and not _fits(ticket, first, len(self.holders) + len(admitted)):
                break
            first = first or ticket
            admitted.append(ticket)
        return admitted

    def called(self) -> list[str]:
        """The ids of those who need only ask."""
        offered = [ticket for ticket in self.holders.values() if ticket.offered]
        return [ticket.id for ticket in (*offered, *self.admitted())]

    def bring_readers_along(self) -> None:
        """As its row is written whole anyway. A far reader would lose race after race for it."""
        for ticket in self.admitted():
            if ticket.mode == SHARED:
                self._offer(ticket)

    def keep_only_arrivals(self) -> None:
        """The write of its row has lost a race. Newcomers then join the line, so none starves."""
        self.joined = [Ticket.waiter(intent, self.now) for intent in self._arrivals]
        self.checked_in = []
        self.departed = []

    def _offer(self, ticket: Ticket) -> None:
        """Bring along one who was ahead. It may be dead, so its lease is still a waiter's."""
        expires = min(ticket.expires, self.now + ticket.ttl)
        self._leave_line(ticket.id)
        self._make_holder(ticket)
        ticket.expires = expires
        ticket.offered = True
        ticket.epoch = self._epoch_id

    def _refuse(self) -> Answer:
        ticket = self.occupants()[0]
        holder = ticket.as_holder(self.now)
        holder.restored = 0 < ticket.fence < self._first_fence
        return Answer("busy", holder=holder)

    def _leave_line(self, id_: str) -> None:
        if self.waiters.pop(id_, None):
            self.departed.append(id_)
            self.needs_whole_row |= id_ in self._waits_in_row

    def _queue_in_row_too(self, ticket: Ticket) -> None:
        """Processes of release 0.3 know no other line, and would pass the lock round for ever."""
        if self._is_used_by_0_3 or ticket.id in self._waits_in_row:
            self._waits_in_row.add(ticket.id)
            self.needs_whole_row = True

    def _keep_waiting(self, intent: Intent) -> bool:
        """False also if its turn has come, so that it asks."""
        ticket = self.waiters.get(intent.id)
        if not ticket:
            return False
        self._check_in(ticket)
        return ticket not in self.admitted()

    def _check_in(self, ticket: Ticket) -> None:
        if self.now - ticket.renewed > _CHECK_IN_AFTER:
            ticket.renewed = self.now
            ticket.expires = self.now + WAITER_LEASE
            self.checked_in.append(ticket.id)
            self._queue_in_row_too(ticket)

    # Holders.

    def _has_room(self, ticket: Ticket) -> bool:
        first = next(iter(self.holders.values()), None)
        return not first or _fits(ticket, first, len(self.holders))

    def _make_holder(self, ticket: Ticket) -> None:
        # The clock keeps fences rising after the row has been swept, or lost in a failover.
        self.fence = max(self.fence + 1, self.now)
        ticket.fence = self.fence
        ticket.state = "holding"
        ticket.since = self.now
        ticket.expires = self.now  # until its grant gives it a lease
        self.holders[ticket.id] = ticket
        self.unconfirmed.clear()
        self.needs_whole_row = True

    def _grant(self, ticket: Ticket) -> Answer:
        self._confirm(ticket, ticket.ttl)
        if ticket.offered:
            ticket.offered = False
            self.departed.append(ticket.id)  # an offer of release 0.3's leaves it in our line
        return Answer("granted", ticket.fence)

    def _keep_holding(self, intent: Intent) -> bool:
        ticket = self.holders.get(intent.id) or self._put_back(intent)
        if not ticket or ticket.fence > intent.fence:  # a delayed request was granted anew
            return False
        if ticket.state == "resting" and intent.state == "holding":
            return False  # the renewal comes late
        if intent.state != ticket.state or ticket.sender:  # its earlier expiry no longer counts
            ticket.state = intent.state
            ticket.expires = self.now
        if intent.fence > ticket.fence:  # names that are taken together share the highest
            ticket.fence = intent.fence
            ticket.since = self.now - int(intent.age * SECOND)
            self.fence = max(self.fence, intent.fence)
        ticket.proof = intent.proof
        ticket.finishing = intent.terms.finishing
        ticket.sender = None
        self._confirm(ticket, lease_of(intent))
        return True

    def _confirm(self, ticket: Ticket, lease: int) -> None:
        ticket.renewed = self.now
        ticket.expires = max(ticket.expires, self.now + lease)
        ticket.epoch = self._epoch_id
        self._edited[ticket.id] = ticket
        self.promised = True

    def _shorten(self, intent: Intent) -> None:
        ticket = self.holders.get(intent.id)
        lease = lease_of(intent)
        if ticket and ticket.state == "holding" and self.now + lease < ticket.expires:
            ticket.ttl = lease
            ticket.expires = self.now + lease
            self._edited[ticket.id] = ticket

    def _let_go(self, ticket: Ticket, intent: Intent) -> bool:
        """Whether the ticket that has been taken out was the grant that its caller knows."""
        # An edit can't take a ticket out of the text, so it leaves one that has long expired.
        self._edited[ticket.id] = replace(ticket, expires=0, offered=True)
        sender = ticket.sender
        if sender and not intent.fence and sender.expires >= self.now and self._has_room(sender):
            self.holders[sender.id] = sender  # the adopter's work never began
            self.needs_whole_row = True
            return False
        if 0 < intent.fence < ticket.fence:
            # A delayed request was granted anew, so the caller's own grant had ended before.
            self._add_tombstone("revoked", intent.id)
            return False
        return True

    # Recovery.

    def _may_come_back(self, intent: Intent) -> bool:
        """Whether its process vouches for a ticket, and the row has nothing against it."""
        has_tombstone = intent.id in self.revoked or intent.id in self.left
        was_overtaken = intent.terms.mode == EXCLUSIVE and self.fence > intent.fence
        return intent.restore and not has_tombstone and not was_overtaken

    def _put_back(self, intent: Intent) -> Ticket | None:
        """After the grace, only a ticket that is still there shows that nobody has come between."""
        ticket = self.unconfirmed.get(intent.id)
        if not (self._may_come_back(intent) and (ticket or self.is_recovering)):
            return None
        if not ticket:
            ticket = Ticket.waiter(intent, self.now)
            ticket.state = "holding"
            ticket.ttl = int(intent.terms.ttl * SECOND)
            ticket.expires = self.now
        if ticket.fence > intent.fence or not self._make_room(ticket, intent.fence):
            return None
        self.unconfirmed.pop(ticket.id, None)
        self._leave_line(ticket.id)  # where it stood before its grant
        self.holders[ticket.id] = ticket
        self.needs_whole_row = True
        return ticket

    def _make_room(self, ticket: Ticket, fence: int) -> bool:
        """What the old rows have brought back gives way to a holder that was granted later."""
        others = [one for one in self._stored_holders() if one.id != ticket.id]
        rivals = [one for one in others if not ticket.can_share_with(one)]
        if not all(self._gives_way(one, fence) for one in rivals):
            return False
        for rival in rivals:
            self.holders.pop(rival.id, None)
            self.unconfirmed.pop(rival.id, None)
        for other in list(self.holders.values()):  # of a semaphore
            if not self._has_room(ticket) and self._gives_way(other, fence):
                del self.holders[other.id]
        return self._has_room(ticket)

    def _gives_way(self, ticket: Ticket, fence: int) -> bool:
        is_at_work = ticket.state == "holding" and ticket.epoch == self._epoch_id
        return ticket.fence < fence and not is_at_work

    # What others see.

    def occupants(self) -> list[Ticket]:
        """Those who have the lock, or are about to."""
        if self.is_recovering:
            return list(self._stored_holders())
        return [*self.holders.values(), *self.admitted()]

    def describe(self, alias: str, heard_at: Callable[[str], int]) -> LockInfo:
        """Of a lock that has occupants. `heard_at` gives the last sign of life for an id."""
        occupants = self.occupants()
        holders = tuple(one.as_holder(self.now, heard_at(one.id)) for one in occupants)
        inside = {one.id for one in occupants}
        waiters = [one for one in self.waiters.values() if one.id not in inside]
        first = occupants[0]
        return LockInfo(
            name=self.name,
            using=alias,
            mode=first.mode_name,
            limit=int(first.mode) if first.mode.isdecimal() else None,
            holders=holders,
            waiters=len(waiters),
            queue=tuple(one.as_waiter(self.now) for one in waiters),
        )


def _fits(ticket: Ticket, first: Ticket, inside: int) -> bool:
    """Whether it may join so many holders, who all have the mode of the first."""
    return ticket.can_share_with(first) and (ticket.mode == SHARED or inside < int(ticket.mode))
