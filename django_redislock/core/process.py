"""This process's keepers, through forks and up to its exit."""

from __future__ import annotations

import os
import random
import threading
import time

from ..backends.base import BaseBackend
from ..utils.clock import monotonic
from ..utils.threads import Mutex, register_at_fork
from .keeper import Keeper
from .ports import ThreadDriver
from .ticket import RELEASE_UNSENT, TO_PARK, Ticket

_LONGEST_EXIT_DELAY = 3.0

_keepers: list[Keeper] = []


def keeper_of(backend: BaseBackend) -> Keeper:
    """A backend belongs to one process, so a forked child gets ids and tickets of its own."""
    if isinstance(keeper := backend.observer, Keeper):
        return keeper
    driver = ThreadDriver()
    keeper = Keeper(backend, driver.draw_id(), monotonic, driver, random.Random())
    if backend.attach(keeper):
        _keepers[:] = [*(other for other in _keepers if not other.stopped), keeper]
    return keeper_of(backend)


def _stop_inherited_keepers() -> None:
    """Greenlets outlive a fork, and an inherited socket would keep the parent 'alive'."""
    while _keepers:
        keeper = _keepers.pop()
        keeper.mutex = Mutex(threading.RLock())  # another thread may have held it
        keeper.stopped = True
        keeper.backend.close()


register_at_fork(after_in_child=_stop_inherited_keepers)


def finish_releases() -> None:
    """Wait for those that the keeper has yet to send, as for a task that was cancelled.

    In an outage, only a lock that is to stay taken is waited for. The others will expire.
    """
    give_up_at = monotonic() + _LONGEST_EXIT_DELAY
    for keeper in _keepers:
        while keeper.backend.pid == os.getpid() and monotonic() < give_up_at:
            if not any(map(_is_worth_waiting_for, list(keeper.table.tickets.values()))):
                break
            time.sleep(0.01)


def _is_worth_waiting_for(ticket: Ticket) -> bool:
    return ticket.state in (TO_PARK if ticket.tracker.failing else RELEASE_UNSENT)
