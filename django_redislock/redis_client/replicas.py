"""Making sure that a write counts, though a replica may take the primary's place.

A number in REPLICAS is strict: so many replicas must acknowledge each write. With "auto",
a write counts in one of three ways:

1. A replica acknowledges it. One that has been promoted acknowledges nothing.
2. None does, but a fresh look-up still finds this primary. A replica that has crashed and one
   that is being promoted across a partition are equally silent, and only a look-up tells them
   apart. A new primary grants nothing for the grace, which outlasts the time for which this
   write makes a holder sure.
3. The primary has no replica, and has had none lately.

There is no I/O here but through the wire, so the simulation runs this code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..contract.messages import TIMEOUT, Unacknowledged
from ..exceptions import LockUnavailable
from .errors import Demoted, Refused
from .script import Command
from .wire import REPLICATION, Wire, parse_info

SILENT_FROM = 3  # whole seconds since its last acknowledgement. A replica sends one each second.

_LONGEST_WAIT = TIMEOUT / 2
_PLACEHOLDER_WAIT = 0.1
_COUNT_EVERY = 1.0
_ASK_AGAIN_AFTER = 30.0  # where the server refuses INFO or WAIT, or hides its replicas
_FRESH_FOR = 0.2  # within the quarter second by which the grace outlasts a holder's being sure
_FAILOVER_TAKES = 60.0  # at most, from when the last replica left


class Replica(NamedTuple):
    offset: int  # of the last write that it acknowledged
    is_silent: bool
    is_placeholder: bool  # Redis Enterprise lists one, whether or not there is a replica


def online_replicas(info: dict[str, str]) -> list[Replica]:
    replicas = []
    for number in range(int(info.get("connected_slaves", 0))):
        pairs = (pair.partition("=") for pair in info.get(f"slave{number}", "").split(","))
        fields = {name: value for name, _, value in pairs}
        is_placeholder = fields.get("ip") == "0.0.0.0" and fields.get("port") == "0"
        # One that is still loading its copy, maybe for minutes, is listed as online too.
        is_loading = fields.get("offset") == "0" and info.get("master_repl_offset") != "0"
        if fields.get("state") == "online" and (is_placeholder or not is_loading):
            is_silent = int(fields.get("lag", 0)) >= SILENT_FROM
            replicas.append(Replica(int(fields.get("offset", 0)), is_silent, is_placeholder))
    return replicas


class Replicas:
    def __init__(self, wanted: int | None, clock: Callable[[], float]) -> None:
        """`wanted` is None for "auto"."""
        # While none is needed and no count is due, `call` would add nothing to the commands.
        self.needed = 1 if wanted is None else wanted
        self.count_at = -math.inf if wanted is None else math.inf
        self._strict = wanted is not None
        self._clock = clock
        self._waits = bool(wanted)  # WAIT goes with each write
        self._offset = 0  # the primary's, at the last count
        self._looked_up_at = -math.inf  # when the last look-up that found this primary began
        self._look_up_until = -math.inf

    async def call(
        self, wire: Wire, commands: Sequence[Command], timeout: float
    ) -> tuple[list[Any], LockUnavailable | None]:
        """The commands' results, and why their writes don't count, if they don't.

        WAIT goes on the connection that wrote, since it counts no other's writes.
        """
        began = self._clock()
        wait = min(timeout / 2, _LONGEST_WAIT)
        if self._waits:
            *results, reply = await wire.call([*commands, self._wait(wait)], timeout)
        elif began >= self.count_at:
            # INFO goes first, or our own write could make a new replica seem to be behind.
            info, *results = await wire.call([REPLICATION, *commands], timeout)
            # Another call may have probed meanwhile. Slow ones would keep each other probing.
            was_probed = self._clock() < self.count_at
            replicas = self._count(info)
            if not replicas or (was_probed and replicas[0].is_placeholder):
                return results, await self._go_on_alone(wire, began)
            if replicas[0].is_placeholder:  # only WAIT can tell, so the count is still due
                wait = min(wait, _PLACEHOLDER_WAIT)
                self.count_at = began
            else:
                self._waits = True
            [reply] = await wire.call([self._wait(wait)], timeout)
        else:
            results = await wire.call(commands, timeout)
            return results, await self._go_on_alone(wire, began)
        needed = self.needed or 1
        if isinstance(reply, int) and reply >= needed:
            self.needed = needed
            self._waits = True
            return results, None
        return results, await self._after_failed_wait(wire, reply, began, timeout)

    def _wait(self, seconds: float) -> Command:
        return (b"WAIT", b"%d" % (self.needed or 1), b"%d" % math.ceil(seconds * 1e3))

    def _count(self, reply: object) -> list[Replica]:
        """Learn from INFO. Returns the replicas that are worth waiting for."""
        if isinstance(reply, LockUnavailable) and not isinstance(reply, Refused):
            return []  # the next call counts again
        info = parse_info(reply)
        now = self._clock()
        if info.get("role") == "slave":  # so that is why it has no replicas
            raise Demoted("Redis became a replica before the write was acknowledged.")
        replicas = online_replicas(info)
        is_hidden = not info or any(replica.is_placeholder for replica in replicas)
        self.count_at = now + (_ASK_AGAIN_AFTER if is_hidden else _COUNT_EVERY)
        if replicas and not is_hidden:
            self._look_up_until = now + _FAILOVER_TAKES
        self.needed = int(self._look_up_until > -math.inf)
        # One that answers but stays behind would make every WAIT time out, as a silent one does.
        goal = self._offset
        self._offset = int(info.get("master_repl_offset", 0))
        if is_hidden:
            return replicas
        return [one for one in replicas if one.offset >= goal and not one.is_silent]

    async def _after_failed_wait(
        self, wire: Wire, reply: int | LockUnavailable, began: float, timeout: float
    ) -> LockUnavailable | None:
        if isinstance(reply, Refused):
            if self._strict:
                return LockUnavailable(f"{reply} (REPLICAS is {self.needed}, which needs WAIT).")
            self.needed = 0
            self._waits = False
            self._look_up_until = -math.inf
            self.count_at = self._clock() + _ASK_AGAIN_AFTER
            return None
        if isinstance(reply, LockUnavailable):
            return Unacknowledged(f"The replicas that REPLICAS asks for can't be asked. {reply}")
        if self._strict:
            return Unacknowledged(
                f"Only {reply} of the {self.needed} replicas that REPLICAS asks for acknowledged "
                "the write."
            )
        if self._waits:
            self._waits = False
            self._look_up_until = self._clock() + _FAILOVER_TAKES
        self._count(*await wire.call([REPLICATION], timeout))
        return await self._go_on_alone(wire, began)

    async def _go_on_alone(self, wire: Wire, began: float) -> LockUnavailable | None:
        """Why a write that no replica has acknowledged doesn't count, if it doesn't."""
        if not self.needed or self._looked_up_at >= began - _FRESH_FOR:
            return None
        now = self._clock()
        if not await wire.look_up():
            return Unacknowledged(
                "No replica acknowledged the write, and a look-up could not confirm that this "
                'Redis is still the primary. REPLICAS is "auto", which asks for one or the other.'
            )
        self._looked_up_at = max(self._looked_up_at, now)
        if now > self._look_up_until and not self._waits:
            self.needed = 0
            self._look_up_until = -math.inf
        return None
