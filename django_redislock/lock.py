"""`distributed_lock`: the description of a lock, and the ways to take it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Coroutine
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, TypeVar, overload

from django.core.management.base import BaseCommand
from django.db.models import Model

from .backends import get_backend
from .core.ports import ASYNC, BLOCKING, Port, run_blocking
from .core.process import keeper_of
from .decorators.call import Key
from .decorators.decorator import decorate, refuse_a_task
from .exceptions import InvalidLock, LockBusy
from .leases.acquire import LeaseRequest
from .leases.async_scope import AsyncScope
from .leases.blocks import ContextManager
from .leases.coverage import are_kept_in_this_thread, outside_scopes
from .leases.handover import read_token
from .leases.labels import call_site, label_for
from .leases.lease import Lease
from .leases.options import (
    LockOptions,
    OnBusy,
    OnLost,
    OnUnavailable,
    Options,
    check_options,
    remembered_options,
)
from .leases.scope import Scope
from .names import Names, check_names, in_namespace, refuse_templates
from .orm.transaction import kept_in_any_thread
from .utils.durations import Duration

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")
Command = TypeVar("Command", bound=BaseCommand)
Target = TypeVar("Target", bound=Callable[..., Any])
Keys = str | Model | Collection[str | Model]

_NO_KEY = 'distributed_lock needs a key: write @distributed_lock("name"), with the parentheses.'


@overload
def distributed_lock(
    key: Keys | Callable[..., Keys], *, on_busy: Literal["skip"], **options: Unpack[LockOptions]
) -> SkippingLock: ...


@overload
def distributed_lock(
    key: Keys | Callable[..., Keys], *, on_busy: OnBusy = ..., **options: Unpack[LockOptions]
) -> Lock: ...


def distributed_lock(
    key: Keys | Callable[..., Keys] | None = None,
    *,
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
) -> Lock:
    """Describe a lock, for use as a decorator, in `with` or `async with`, or by `acquire()`.

    key: a name or a model instance, or a list of them. On a decorator, a `str.format`
        template over the function's parameters, or a callable that takes the same arguments.
    ttl: the lease, renewed while held. A crashed holder blocks others this long.
    wait: how long to queue. 0 tries once, and `math.inf` waits without end.
    on_busy: for a decorator, "raise", "skip", a callable that supplies the result, or "retry",
        with which a task of Celery or django.tasks is sent again for later.
    min_hold: after success, the lock stays taken until this long after it was acquired.
    max_hold: the lease ends this long after it was acquired.
    until_commit: keep the lock until the enclosing transaction ends.
    shared: be a reader, which excludes only exclusive holders.
    limit: be one of at most this many holders.
    using: the alias in `REDISLOCK`, which also has the defaults for `ttl` and `wait`.
    on_lost: "raise", or "log" to let the work go on, and write, after the lease is lost.
    fenced: True or a database's alias, which then refuses an overtaken holder's commits.
    stuck_after: when the holder is listed as stuck. `math.inf` suits a leader.
    on_unavailable: "raise", or "run" to go ahead without the lock when Redis is down, on a
        lease that is lost from the start. It implies on_lost="log".
    methods: for a decorated view, the HTTP methods that take the lock. By default, all do.
    replica_reads: let the routers choose a replica for reads, as they do outside the lock.
    """
    if key is None or isinstance(key, type):
        raise InvalidLock(_NO_KEY)
    given = (ttl, wait, on_busy, min_hold, max_hold, until_commit, shared, limit, using)
    more = (on_lost, fenced, stuck_after, on_unavailable, methods, replica_reads)
    # A closure is not remembered, since it may hold anything.
    check: Callable[..., Options] = check_options if callable(on_busy) else remembered_options
    try:
        options = check(*given, *more)
    except TypeError:  # one can't be hashed
        options = check_options(*given, *more)
    return Lock(key if callable(key) else check_names(key), options)


class Lock(ContextManager[Lease]):
    """Immutable, so threads and tasks may share it. Each acquisition has its own `Lease`."""

    __slots__ = ("_key", "_options")

    def __init__(self, key: Key, options: Options) -> None:
        self._key = key
        self._options = options

    def __repr__(self) -> str:
        return f"<Lock {self._key!r}>"

    def __call__(self, target: Target = None, /, *args: object, **kwargs: object) -> Target:  # type: ignore[assignment]
        if args or kwargs or not (callable(target) or isinstance(target, classmethod | property)):
            refuse_a_task(target)
            # A bare @distributed_lock took the function for its key, and this is a call of it.
            raise InvalidLock(_NO_KEY if callable(self._key) else "Only a function can be locked.")
        return decorate(target, self._key, self._options)  # type: ignore[no-any-return]

    def acquire(self) -> Lease:
        """Take the lock, contending even with an enclosing scope. Keep the result."""
        return run_blocking(self._take(BLOCKING))

    async def aacquire(self) -> Lease:
        return await self._take(ASYNC)

    def try_acquire(self) -> Lease | None:
        """Like `acquire()`, but None if the lock is busy. It waits only if `wait` was given."""
        return run_blocking(_none_if_busy(self._take(BLOCKING, only_tries=True)))

    async def atry_acquire(self) -> Lease | None:
        return await _none_if_busy(self._take(ASYNC, only_tries=True))

    def attempt(self) -> Attempt:
        """For `with` or `async with`. The block always runs, and gets None if the lock is busy.

        It waits only if `wait` was given.
        """
        return Attempt(self)

    def locked(self) -> bool:
        """Whether anyone has any of the names, in any mode. That may change at once."""
        return run_blocking(self._is_taken(BLOCKING))

    async def alocked(self) -> bool:
        return await self._is_taken(ASYNC)

    def owned(self) -> bool:
        """Whether this code is inside scopes of all the names, or its transaction keeps them.

        A lock that is known to be lost is not owned. It makes no request.
        """
        return run_blocking(self._is_owned(BLOCKING))

    async def aowned(self) -> bool:
        return await self._is_owned(ASYNC)

    def _open(self, scope: Scope) -> Lease:
        return run_blocking(self._take(BLOCKING, scope))

    def _aopen(self, scope: AsyncScope) -> Coroutine[Any, Any, Lease]:
        return self._take(ASYNC, scope)

    def _take(
        self, port: Port, scope: Scope | None = None, *, only_tries: bool = False
    ) -> Coroutine[Any, Any, Lease]:
        options = self._options
        if options.on_busy != "raise":
            raise InvalidLock(
                "on_busy works only on a decorator. Here, use attempt() or catch LockBusy."
            )
        if options.methods:
            raise InvalidLock("methods works only on a decorated view. Here, test request.method.")
        site = call_site(3 if scope else 2)  # a scope is opened through __enter__
        wait = (options.wait or 0) if only_tries else options.wait
        request = LeaseRequest(self._names(), options, wait=wait, label=label_for(site), key=site)
        return request.acquire(port, scope)

    async def _is_taken(self, port: Port) -> bool:
        backend = get_backend(self._options.using)
        return await port.call(backend.any_taken, await self._stored_names(port))

    async def _is_owned(self, port: Port) -> bool:
        keeper = keeper_of(get_backend(self._options.using))
        others = outside_scopes(keeper, await self._stored_names(port))
        if others and kept_in_any_thread(keeper, others):
            return await port.call_in_orm_thread(are_kept_in_this_thread, keeper, others)
        return not others

    async def _stored_names(self, port: Port) -> Names:
        config = get_backend(self._options.using).config
        if config.namespace:
            return await port.call_in_orm_thread(in_namespace, self._names(), config)
        return self._names()

    def _names(self) -> Names:
        if callable(self._key):
            raise InvalidLock("A callable key works only on a decorator. Here, give the name.")
        refuse_templates(self._key)
        return self._key


if TYPE_CHECKING:

    class SkippingLock(Lock):
        """What a type checker sees of a `Lock` with `on_busy="skip"`, whose calls may give None."""

        @overload  # type: ignore[override]
        def __call__(self, target: type[Command], /) -> type[Command]: ...

        @overload
        def __call__(
            self, target: Callable[P, Coroutine[Any, Any, T]], /
        ) -> Callable[P, Coroutine[Any, Any, T | None]]: ...

        @overload
        def __call__(self, target: Callable[P, T], /) -> Callable[P, T | None]: ...

        def __call__(self, target: Any, /) -> Any: ...


async def _none_if_busy(taking: Coroutine[Any, Any, Lease]) -> Lease | None:
    try:
        return await taking
    except LockBusy:
        return None


def resume(token: str) -> Lease:
    """Take over the lock of `lease.hand_over()`. A token works once, and else raises `LockLost`."""
    return run_blocking(_resume(token, BLOCKING))


async def aresume(token: str) -> Lease:
    return await _resume(token, ASYNC)


def _resume(token: str, port: Port) -> Coroutine[Any, Any, Lease]:
    source = read_token(token)
    request = LeaseRequest(
        source.names,
        source.options,
        wait=source.options.wait,
        label=label_for(call_site(2)),
        key=source.key,
        has_namespace=True,
        source=source,
    )
    return request.acquire(port)


class Attempt(ContextManager[Lease | None]):
    __slots__ = ("_lock",)

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    def __bool__(self) -> NoReturn:
        raise InvalidLock(
            "attempt() takes nothing by itself. Write `with lock.attempt() as lease:`, and test "
            "`lease` in the block. Or write `if lease := lock.try_acquire():`."
        )

    def _open(self, scope: Scope) -> Lease | None:
        return run_blocking(_none_if_busy(self._lock._take(BLOCKING, scope, only_tries=True)))

    def _aopen(self, scope: AsyncScope) -> Coroutine[Any, Any, Lease | None]:
        return _none_if_busy(self._lock._take(ASYNC, scope, only_tries=True))
