"""Signals, each sent for one lock name. A receiver that raises is logged and ignored.

All carry `name` and `using`. Times are seconds.
"""

from __future__ import annotations

import threading
from typing import Any

from django.db import connections
from django.dispatch import Signal

from .utils.threads import is_ours

lock_acquired = Signal()  # key, label, id, fence, waited
lock_released = Signal()  # key, label, id, fence, waited, held
lock_lost = Signal()  # key, label, id, fence, waited, held
lock_busy = Signal()  # key, label, holder, waited
lock_unavailable = Signal()  # key, label, error, waited
lock_force_released = Signal()  # holder, by


def send(signal: Signal, **details: Any) -> None:
    try:
        signal.send_robust(None, **details)
    finally:
        if signal.receivers and is_ours(threading.current_thread()):
            connections.close_all()  # no request ever ends on our threads
