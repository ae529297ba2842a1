"""The options of `distributed_lock`, checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from ..contract.messages import EXCLUSIVE, SHARED
from ..exceptions import InvalidLock
from ..utils.durations import SHORTEST_LEASE, Duration, to_seconds

OnBusy = Literal["raise", "skip", "retry"] | Callable[..., Any]
OnLost = Literal["raise", "log"]
OnUnavailable = Literal["raise", "run"]

HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY")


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
    methods: frozenset[str] | None = None  # None: all
    replica_reads: bool = False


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
    replica_reads: bool


class LockOptions(LeaseOptions, total=False):
    """All but `on_busy`, on which a decorated function's type depends."""

    shared: bool
    limit: int | None
    on_unavailable: OnUnavailable
    methods: Collection[str] | None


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
    methods: Collection[str] | None = None,
    replica_reads: bool = False,
) -> Options:
    if on_busy not in ("raise", "skip", "retry") and not callable(on_busy):
        raise InvalidLock(
            f"on_busy must be 'raise', 'skip', 'retry' or a callable, not {on_busy!r}."
        )
    if on_busy != "raise" and wait == math.inf:
        raise InvalidLock("With wait=math.inf, on_busy would never apply. Use one of them.")
    if wait is None and on_busy not in ("raise", "retry"):
        wait = 0
    _check_flags(until_commit=until_commit, shared=shared, replica_reads=replica_reads)
    if on_lost not in ("raise", "log"):
        raise InvalidLock(f"on_lost must be 'raise' or 'log', not {on_lost!r}.")
    if on_unavailable not in ("raise", "run"):
        raise InvalidLock(f"on_unavailable must be 'raise' or 'run', not {on_unavailable!r}.")
    mode = _mode(shared, limit)
    if fenced is not False:
        _check_fenced(fenced, mode, on_lost, on_unavailable, until_commit)
    if not isinstance(using, str):
        raise InvalidLock(f"using must be an alias in REDISLOCK, not {using!r}.")
    least = _if_given("min_hold", min_hold) or 0.0
    most = _if_given("max_hold", max_hold, least=SHORTEST_LEASE)
    if most is not None and least > most:
        raise InvalidLock(f"min_hold ({least:g} s) must not be longer than max_hold ({most:g} s).")
    return Options(
        ttl=_if_given("ttl", ttl, least=SHORTEST_LEASE),
        wait=_if_given("wait", wait, endless=True),
        on_busy=on_busy,
        min_hold=least,
        max_hold=most,
        until_commit=until_commit,
        mode=mode,
        using=using,
        on_lost="log" if on_unavailable == "run" else on_lost,
        fenced=fenced,
        stuck_after=_if_given("stuck_after", stuck_after, endless=True),
        on_unavailable=on_unavailable,
        methods=None if methods is None else _check_methods(methods),
        replica_reads=replica_reads,
    )


# `with distributed_lock(...)` gives the same options at each turn.
remembered_options = functools.lru_cache(maxsize=256, typed=True)(check_options)


def _if_given(option: str, duration: Duration | None, **limits: Any) -> float | None:
    return None if duration is None else to_seconds(option, duration, **limits)


def _check_flags(**flags: object) -> None:
    for option, value in flags.items():
        if not isinstance(value, bool):
            raise InvalidLock(f"{option} must be True or False, not {value!r}.")


def _check_methods(methods: object) -> frozenset[str]:
    """A misspelt method would leave the view without its lock, so only known ones pass."""
    if isinstance(methods, str) or not (isinstance(methods, Collection) and methods):
        raise InvalidLock(f'methods must be a list such as ["POST"], not {methods!r}.')
    for method in methods:
        if not (isinstance(method, str) and method.upper() in HTTP_METHODS):
            raise InvalidLock(f"methods has {method!r}. Use any of {', '.join(HTTP_METHODS)}.")
    return frozenset(method.upper() for method in methods)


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
