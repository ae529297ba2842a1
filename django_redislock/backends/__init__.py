"""One backend for each process and alias."""

from __future__ import annotations

import os
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from .. import conf
from ..exceptions import LockMisconfigured
from .base import BaseBackend

# By pid, since a forked child must not use its parent's ids, sockets or leases.
_backends: dict[tuple[int, str], BaseBackend] = {}


def get_backend(alias: str = "default") -> BaseBackend:
    key = (os.getpid(), alias)
    # A new backend has started nothing, so the loser of a race is simply dropped.
    return _backends.get(key) or _backends.setdefault(key, create_backend(alias))


def create_backend(alias: str) -> BaseBackend:
    config = conf.load(alias)
    try:
        backend_class = import_string(config.backend)
    except ImportError as error:
        raise LockMisconfigured(
            f"REDISLOCK[{alias!r}]: BACKEND {config.backend!r} cannot be imported: {error}"
        ) from error
    if not (isinstance(backend_class, type) and issubclass(backend_class, BaseBackend)):
        raise LockMisconfigured(
            f"REDISLOCK[{alias!r}]: BACKEND {config.backend!r} is not a lock backend. "
            "Leave it out, and name the cache's alias in CACHE."
        )
    return backend_class(config)


def retire_backends(kind: type[BaseBackend] = BaseBackend) -> None:
    """The next lock gets a new backend. Locks that are held stay on the old one."""
    for key, backend in list(_backends.items()):
        if isinstance(backend, kind):
            _backends.pop(key, None)
            backend.retired = True
            backend.history.close()
            if not backend.observer:  # else its keeper closes it, after the last ticket
                backend.close()


@receiver(setting_changed)
def _reset(*, setting: str, **kwargs: Any) -> None:
    if setting in ("REDISLOCK", "CACHES"):
        retire_backends()
