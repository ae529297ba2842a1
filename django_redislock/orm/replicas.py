"""A holder reads what the last one wrote, which a replica may not have yet.

So a router of ours stands ahead of the project's. Under a lock, it sends a read to the database
that the project would write it to, if the one that the project chose is a copy of that. Any other
stays where it is, such as a warehouse that is only read. `using()` never asks a router.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from django.db import connections, router
from django.db.utils import ConnectionRouter

_NO_SHARED_NAME = ("", None, ":memory:")

_needs_fresh_reads: Callable[[], bool] = bool


def read_from_the_primary_when(needs_fresh_reads: Callable[[], bool]) -> None:
    global _needs_fresh_reads
    _needs_fresh_reads = needs_fresh_reads


def project_has_routers() -> bool:
    return bool(router.routers)


def install_router() -> None:
    """Call it for each lock, since Django rebuilds its list whenever a test changes the setting."""
    routers = router.routers
    if routers and type(routers[0]) is not PrimaryReadRouter:
        theirs = [one for one in routers if type(one) is not PrimaryReadRouter]
        router.routers = [PrimaryReadRouter(), *theirs]


class PrimaryReadRouter:
    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        if not _needs_fresh_reads():
            return None
        project = ConnectionRouter([one for one in router.routers if one is not self])
        chosen = project.db_for_read(model, **hints)
        if not _has_a_copy(chosen):
            return chosen
        try:
            primary = project.db_for_write(model, **hints)
        except Exception:  # that is how a router says that a model is never written
            return chosen
        return primary if _are_copies(chosen, primary) else chosen


def _has_a_copy(alias: str) -> bool:
    return any(other != alias and _are_copies(alias, other) for other in connections.settings)


def _are_copies(one: str, other: str) -> bool:
    if one not in connections.settings or other not in connections.settings:
        return False
    if _original_of(one) == _original_of(other):
        return True
    first = connections.settings[one]
    second = connections.settings[other]
    if first["NAME"] in _NO_SHARED_NAME:
        return False
    return (first["ENGINE"], str(first["NAME"])) == (second["ENGINE"], str(second["NAME"]))


def _original_of(alias: str) -> str:
    return connections.settings[alias].get("TEST", {}).get("MIRROR") or alias
