"""The options of `distributed_lock`, checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from ..contract.messages import EXCLUSIVE, SHARED
from ..exceptions import InvalidLock
from ..utils.durations import SHORTEST_LEASE, Duration, to_seconds

OnBusy = Literal["raise", "skip", "retry"] | Callable[..., Any]
OnLost = Literal["raise", "log"]
OnUnavailable = Literal["raise", "run"]


@dataclass(frozen=True, slots=True)
class Options:
    ttl: float | None = None  # None: as the alias says
    wait: float | None = None
    on_busy: OnBusy = "raise"
    min_hold: float = 0
    max_hold: float | None = None
    until_commit: bool = True
    mode: str = EXCLUSIVE
    using: str = "default"
    on_lost: OnLost = "raise"
    fenced: bool | str = False
    stuck_after: float | None = None
    on_unavailable: OnUnavailable = "raise"


class LeaseOptions(TypedDict, total=False):
    """The arguments of `check_options` that `@unique` passes on."""

    ttl: Duration | None
    wait: Duration | None
    min_hold: Duration | None
    max_hold: Duration | None
    until_commit: bool
    using: str
    on_lost: OnLost
    fenced: bool | str
    stuck_after: Duration | None


def check_options(
    ttl: Duration | None = None,
    wait: Duration | None = None,
    on_busy: OnBusy = "raise",
    min_hold: Duration | None = None,
    max_hold: Duration | None = None,
    until_commit: bool = True,
    shared: bool = False,
    limit: int | None = None,
    using: str = "default",
    on_lost: OnLost = "raise",
    fenced: bool | str = False,
    stuck_after: Duration | None = None,
    on_unavailable: OnUnavailable = "raise",
) -> Options:
    if on_busy not in ("raise", "skip", "retry") and not callable(on_busy):
        raise InvalidLock(
            f"on_busy must be 'raise', 'skip', 'retry' or a callable, not {on_busy!r}."
        )
    if on_busy != "raise" and wait == math.inf:
        raise InvalidLock("With wait=math.inf, on_busy would never apply. Use one of them.")
    if wait is None and on_busy not in ("raise", "retry"):
        wait = 0
    if not isinstance(until_commit, bool):
        raise InvalidLock(f"until_commit must be True or False, not {until_commit!r}.")
    if not isinstance(shared, bool):
        raise InvalidLock(f"shared must be True or False, not {shared!r}.")
    if on_lost not in ("raise", "log"):
        raise InvalidLock(f"on_lost must be 'raise' or 'log', not {on_lost!r}.")
    if on_unavailable not in ("raise", "run"):
        raise InvalidLock(f"on_unavailable must be 'raise' or 'run', not {on_unavailable!r}.")
    mode = _mode(shared, limit)
    if fenced is not False:
        _check_fenced(fenced, mode, on_lost, on_unavailable, until_commit)
    if not isinstance(using, str):
        raise InvalidLock(f"using must be an alias in REDISLOCK, not {using!r}.")
    least = 0.0 if min_hold is None else to_seconds("min_hold", min_hold)
    most = None if max_hold is None else to_seconds("max_hold", max_hold, least=SHORTEST_LEASE)
    if most is not None and least > most:
        raise InvalidLock(f"min_hold ({least:g} s) must not be longer than max_hold ({most:g} s).")
    return Options(
        None if ttl is None else to_seconds("ttl", ttl, least=SHORTEST_LEASE),
        None if wait is None else to_seconds("wait", wait, endless=True),
        on_busy,
        least,
        most,
        until_commit,
        mode,
        using,
        "log" if on_unavailable == "run" else on_lost,
        fenced,
        None if stuck_after is None else to_seconds("stuck_after", stuck_after, endless=True),
        on_unavailable,
    )


# `with distributed_lock(...)` gives the same options at each turn.
remembered_options = functools.lru_cache(maxsize=256, typed=True)(check_options)


def _check_fenced(
    fenced: object, mode: str, on_lost: OnLost, on_unavailable: OnUnavailable, until_commit: bool
) -> None:
    if not (fenced and isinstance(fenced, bool | str)):
        raise InvalidLock(f"fenced must be True, False or an alias in DATABASES, not {fenced!r}.")
    if mode != EXCLUSIVE:
        raise InvalidLock("fenced admits one holder's commits, so leave out shared and limit.")
    if on_lost == "log":
        raise InvalidLock("fenced refuses a lost holder's commits, and on_lost='log' allows them.")
    if on_unavailable == "run":
        raise InvalidLock("fenced needs the lock, and on_unavailable='run' goes ahead without it.")
    if not until_commit:
        raise InvalidLock("fenced checks the lock at the commit, so leave out until_commit=False.")


def _mode(shared: bool, limit: int | None) -> str:
    if limit is None:
        return SHARED if shared else EXCLUSIVE
    if shared:
        raise InvalidLock(
            "shared=True admits any number of readers, and limit caps the holders. Use one of them."
        )
    if not isinstance(limit, int) or isinstance(limit, bool) or limit < 1:
        raise InvalidLock(f"limit must be a whole number from 1, not {limit!r}.")
    return f"{limit:d}"
