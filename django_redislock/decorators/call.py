"""One call of a decorated function: its lock's names and label, and its body inside a scope.

What the body returns may be work that has yet to run. A generator or a streaming response takes
the lease along. A coroutine from a plain function takes the lock anew, once it is awaited.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Coroutine
from types import AsyncGeneratorType, GeneratorType
from typing import Any, TypeGuard

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.core.management.base import BaseCommand
from django.http import StreamingHttpResponse

from ..core.ports import ASYNC, BLOCKING, Port, run_blocking
from ..exceptions import InvalidLock, LockBusy
from ..leases.acquire import LeaseRequest
from ..leases.async_scope import AsyncScope
from ..leases.busy import skip_or_raise
from ..leases.labels import is_own_earlier_run, label_for
from ..leases.options import HTTP_METHODS, Options
from ..leases.outcome import ending_of
from ..leases.runners import on_event_loop
from ..leases.scope import Scope
from ..leases.steps import take_over
from ..names import Args, Kwargs, Names, bound_method_in, name_maker, signature_of
from .commands import running_a_command
from .generators import locked_async_generator, locked_generator
from .streaming import Requests, keep_until_closed, requests_of_this_thread

Key = Names | Callable[..., Any]

_GOES_ON_IN_STEPS = (GeneratorType, AsyncGeneratorType, StreamingHttpResponse)


class LockedFunction:
    """What is known of a decorated function before it is called."""

    def __init__(self, function: Callable[..., Any], key: Key, options: Options) -> None:
        self.function = function
        self.options = options
        self.names = name_maker(key, function)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.path = f"{function.__module__}.{getattr(function, '__qualname__', self.name)}"
        self.key = ", ".join(key) if _is_template(key) else self.path  # for metrics
        self.signature = signature_of(function)
        parameters = list(self.signature.parameters)
        self.request_at = parameters.index("request") if "request" in parameters else None
        self.is_method = parameters[:1] == ["self"]
        self.wraps_async = iscoroutinefunction(inspect.unwrap(function))
        self.bound_to = getattr(bound_method_in(function), "__self__", None)

    def is_exempt(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether `methods` lets this call run without the lock."""
        methods = self.options.methods
        if methods is None:
            return False
        # A method such as form_valid() has the request only through its view.
        view = args[0] if args and self.is_method else self.bound_to
        for candidate in (kwargs.get("request"), *args[:2], getattr(view, "request", None)):
            if candidate is not None and hasattr(candidate, "META"):
                return candidate.method not in methods
        raise InvalidLock(f"methods is for views, and {self.path} was called without a request.")


class Call:
    """A subclass can change how the lock is taken, and what happens when it can't be."""

    __slots__ = ("_instance", "args", "kwargs", "locked", "result")

    def __init__(self, locked: LockedFunction, args: Args, kwargs: dict[str, Any]) -> None:
        self.locked = locked
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None  # of a call whose body doesn't run
        # Django's @no_translations hides the signature of a command's handle().
        has_self = args and (locked.is_method or issubclass(type(args[0]), BaseCommand))
        self._instance = args[0] if has_self else locked.bound_to

    # Taking the lock.

    async def start(self, scope: Scope, port: Port) -> bool:
        """Take the lock and open the scope. Or return False, and the caller gets `result`."""
        locked = self.locked
        label = self.label()
        try:
            names = locked.names(self.args, self.kwargs)
        except SynchronousOnlyOperation:  # such as request.user, which loads on first use
            names = await port.call_in_orm_thread(locked.names, self.args, self.kwargs)

        def request(wait: float | None) -> LeaseRequest:
            return LeaseRequest(names, locked.options, wait=wait, label=label, key=locked.key)

        try:
            try:
                await request(locked.options.wait).acquire(port, scope)
            except LockBusy as busy:
                if not is_own_earlier_run(busy.holder, label):
                    raise
                await request(wait=None).acquire(port, scope)
        except LockBusy as busy:
            await self.when_busy(busy, port)
            return False
        return True

    async def when_busy(self, busy: LockBusy, port: Port) -> None:
        """Set `result` as `on_busy` says, or raise `busy`."""
        locked = self.locked
        on_busy = locked.options.on_busy
        if callable(on_busy):
            self.result = on_busy(busy, *self.args, **self.kwargs)
        else:
            label = self.label()
            skip_or_raise(busy, locked.options, work=locked.path, label=label, key=locked.key)

    def label(self) -> str:
        locked = self.locked
        instance = self._instance
        if isinstance(instance, BaseCommand):
            return label_for(f"command {type(instance).__module__.rpartition('.')[2]}")
        label = locked.path
        if instance is not None and not isinstance(instance, type):
            label = f"{type(instance).__module__}.{type(instance).__qualname__}.{locked.name}"
        if (at := locked.request_at) is not None:
            request = self.args[at] if at < len(self.args) else self.kwargs.get("request")
            if (method := getattr(request, "method", None)) in HTTP_METHODS:
                label = f"{method} {label}"
        return label_for(label)

    # Running the body.

    def run(self) -> Any:
        if self._is_going_to_be_awaited():
            return self.arun()
        if isinstance(self._instance, BaseCommand):
            with running_a_command(self.locked.options):
                return self._run()
        return self._run()

    def _is_going_to_be_awaited(self) -> bool:
        # Off the event loop, a wrapper around an async function may run the coroutine to its end.
        if self.locked.wraps_async and on_event_loop():
            return True
        return self.locked.name == "dispatch" and getattr(self._instance, "view_is_async", False)

    def _run(self) -> Any:
        scope = Scope()
        try:
            if not run_blocking(self.start(scope, BLOCKING)):
                return self.result
            try:
                result = self.locked.function(*self.args, **self.kwargs)
                if isinstance(result, _GOES_ON_IN_STEPS):
                    result = _pass_lease_to(result, scope, requests_of_this_thread())
                elif inspect.iscoroutine(result) and scope.state:
                    scope.state.cancel_min_hold()  # the work has not run, so lock it when it does
                    result = self._await_locked(result)
            except BaseException as error:
                scope.exit(ending_of(error))
                raise
            scope.exit(ending_of(result=result))
            return result
        except BaseException:
            scope.abandon()
            raise

    async def _await_locked(self, work: Coroutine[Any, Any, Any]) -> Any:
        with contextlib.closing(work):  # it never starts if the lock can't be had
            return await self.arun(work)

    async def arun(self, work: Any = None) -> Any:
        scope = AsyncScope()
        try:
            if not await self.start(scope, ASYNC):
                return await resolve(self.result)
            try:
                result = await resolve(work or self.locked.function(*self.args, **self.kwargs))
                if isinstance(result, StreamingHttpResponse):
                    requests = await sync_to_async(requests_of_this_thread)()
                    result = _pass_lease_to(result, scope, requests)
                elif isinstance(result, _GOES_ON_IN_STEPS):
                    result = _pass_lease_to(result, scope, requests=None)
            except BaseException as error:
                await scope.aexit(ending_of(error), error)
                raise
            await scope.aexit(ending_of(result=result))
            return result
        except BaseException:
            scope.abandon()
            raise


def _is_template(key: Key) -> TypeGuard[Names]:
    """A finished name that has braces, as from `lock_name()`, is a subclass of str."""
    return not callable(key) and any(type(name) is str and "{" in name for name in key)


async def resolve(result: Any) -> Any:
    """A plain function, such as a mixin's `dispatch`, may answer at once or with a coroutine."""
    return await result if inspect.isawaitable(result) else result


def _pass_lease_to(work: Any, scope: Scope, requests: Requests | None) -> Any:
    """Returns what the caller gets in its place."""
    steps = take_over(scope)
    if not steps:
        return work
    if isinstance(work, GeneratorType):
        return locked_generator(work, steps)
    if isinstance(work, AsyncGeneratorType):
        return locked_async_generator(work, steps)
    keep_until_closed(work, steps, requests)
    return work
