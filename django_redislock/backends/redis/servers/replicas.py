"""Having a server's replicas acknowledge writes, as REPLICAS asks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ....exceptions import LockUnavailable
from ...messages import TIMEOUT, Unacknowledged
from .connection import Demoted, Wire
from .identity import REPLICATION, online_replicas, parse_info
from .script import Command

_COUNT_EVERY = 1.0


class Replicas:
    def __init__(self, wanted: int | None, clock: Callable[[], float], online: int | None = 0):
        """With `wanted` at None, one replica is waited for while there is one."""
        self.needed = min(online or 0, 1) if wanted is None else wanted
        self._follows = wanted is None and online is not None
        self._count_at = -math.inf if self._follows else math.inf
        self._clock = clock

    def matter(self) -> bool:
        """False while `call` would add nothing to the commands."""
        return self.needed > 0 or self._count_at <= self._clock()

    async def call(
        self, wire: Wire, commands: Sequence[Command], timeout: float
    ) -> tuple[list[Any], LockUnavailable | None]:
        """The commands' results, and why their writes don't count, if they don't.

        WAIT goes on the connection that wrote, since it counts no other's writes.
        """
        needed, counting = self.needed, self._clock() >= self._count_at
        extra = [*[self._wait(needed, timeout)] * bool(needed), *[REPLICATION] * counting]
        results = await wire.call([*commands, *extra], timeout)
        if counting:
            self._count(results.pop())
        if needed:
            confirmed = results.pop()
        elif self.needed:  # one has just come online
            [confirmed] = await wire.call([self._wait(self.needed, timeout)], timeout)
        else:
            return results, None
        if self._follows and isinstance(confirmed, LockUnavailable):  # WAIT isn't allowed
            self.needed, self._follows, self._count_at = 0, False, math.inf
        elif self._follows and not confirmed and not counting:
            self._count(*await wire.call([REPLICATION], timeout))
        if not self.needed:
            return results, None
        if isinstance(confirmed, LockUnavailable):
            return results, confirmed
        if confirmed >= self.needed:
            return results, None
        return results, Unacknowledged(
            f"Only {confirmed} of the {self.needed} replicas that REPLICAS asks for acknowledged "
            "the write."
        )

    def _wait(self, needed: int, timeout: float) -> Command:
        return (b"WAIT", b"%d" % needed, b"%d" % math.ceil(min(timeout, TIMEOUT) / 2 * 1e3))

    def _count(self, reply: object) -> None:
        info = parse_info(reply)
        if info.get("role") == "slave":  # so that is why it has no replicas
            raise Demoted("Redis became a replica before the write was acknowledged.")
        self.needed = min(online_replicas(info) or 0, 1)
        self._count_at = self._clock() + _COUNT_EVERY
