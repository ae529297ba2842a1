"""One call of a decorated function: its lock's names and label, and its body inside a scope."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeGuard

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.core.management.base import BaseCommand
from django.http import HttpResponseBase, StreamingHttpResponse

from ..backends import get_backend
from ..core.ports import ASYNC, BLOCKING, Port, run_blocking
from ..exceptions import LockBusy
from ..leases.acquire import acquire
from ..leases.async_scope import AsyncScope
from ..leases.busy import HolderIsDead
from ..leases.labels import is_own_earlier_run, label_for
from ..leases.options import Options
from ..leases.runners import on_event_loop
from ..leases.scope import Scope
from ..names import Names, bound_method_in, name_maker, signature_of
from .commands import running_a_command
from .streaming import Requests, keep_until_closed, requests_of_this_thread

logger = logging.getLogger("django_redislock")

Args = Sequence[Any]
Key = Names | Callable[..., Any]

_HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")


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


class Call:
    """A subclass can change how the lock is taken, and what happens when it can't be."""

    __slots__ = ("_instance", "args", "kwargs", "locked", "result")

    def __init__(self, locked: LockedFunction, args: Args, kwargs: dict[str, Any]) -> None:
        self.locked, self.args, self.kwargs = locked, args, kwargs
        self.result: Any = None  # of a call whose body doesn't run
        # Django's @no_translations hides the signature of a command's handle().
        has_self = args and (locked.is_method or issubclass(type(args[0]), BaseCommand))
        self._instance = args[0] if has_self else locked.bound_to

    async def start(self, scope: Scope, port: Port) -> bool:
        """Take the lock and open the scope. Or return False, and the caller gets `result`."""
        locked, options, label = self.locked, self.locked.options, self.label()
        try:
            names = locked.names(self.args, self.kwargs)
        except SynchronousOnlyOperation:  # such as request.user, which loads on first use
            names = await port.call_in_orm_thread(locked.names, self.args, self.kwargs)
        try:
            try:
                await acquire(names, options, options.wait, label, locked.key, port, scope)
            except LockBusy as busy:
                if not is_own_earlier_run(busy.holder, label):
                    raise
                await acquire(names, options, None, label, locked.key, port, scope)
        except LockBusy as busy:
            if callable(options.on_busy):
                self.result = options.on_busy(busy, *self.args, **self.kwargs)
            elif options.on_busy == "skip" and not isinstance(busy, HolderIsDead):
                logger.warning("Skipped %s: %s", locked.path, busy)
                history = get_backend(options.using).history
                history.record_skip(busy.name, label, locked.key, busy.holder)
            else:
                raise
            return False
        return True

    def run(self) -> Any:
        locked, instance = self.locked, self._instance
        # Off the event loop, a wrapper around an async function may run the coroutine to its end.
        if (locked.wraps_async and on_event_loop()) or (
            locked.name == "dispatch" and getattr(instance, "view_is_async", False)
        ):
            return self.arun()
        if isinstance(instance, BaseCommand):
            with running_a_command(locked.options):
                return self._run()
        return self._run()

    def _run(self) -> Any:
        scope = Scope()
        try:
            if not run_blocking(self.start(scope, BLOCKING)):
                return self.result
            try:
                result = self.locked.function(*self.args, **self.kwargs)
                if isinstance(result, HttpResponseBase):
                    _note_response(result, scope, requests_of_this_thread)
                elif inspect.iscoroutine(result) and scope.state:
                    scope.state.cancel_min_hold()  # the work has not run, so lock it when it does
                    result = self._await_locked(result)
            except BaseException as error:
                scope.exit(error)
                raise
            scope.exit(None)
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
                return await _resolve(self.result)
            try:
                result = await _resolve(work or self.locked.function(*self.args, **self.kwargs))
                if isinstance(result, HttpResponseBase):
                    streams = isinstance(result, StreamingHttpResponse)
                    requests = await sync_to_async(requests_of_this_thread)() if streams else None
                    _note_response(result, scope, lambda: requests)
            except BaseException as error:
                await scope.aexit(error)
                raise
            await scope.aexit(None)
            return result
        except BaseException:
            scope.abandon()
            raise

    def label(self) -> str:
        locked, instance = self.locked, self._instance
        if isinstance(instance, BaseCommand):
            return label_for(f"command {type(instance).__module__.rpartition('.')[2]}")
        label = locked.path
        if instance is not None and not isinstance(instance, type):
            label = f"{type(instance).__module__}.{type(instance).__qualname__}.{locked.name}"
        if (at := locked.request_at) is not None:
            request = self.args[at] if at < len(self.args) else self.kwargs.get("request")
            if (method := getattr(request, "method", None)) in _HTTP_METHODS:
                label = f"{method} {label}"
        return label_for(label)


def _is_template(key: Key) -> TypeGuard[Names]:
    """A finished name that has braces, as from `lock_name()`, is a subclass of str."""
    return not callable(key) and any(type(name) is str and "{" in name for name in key)


async def _resolve(result: Any) -> Any:
    """A plain function, such as a mixin's `dispatch`, may answer at once or with a coroutine."""
    return await result if inspect.isawaitable(result) else result


def _note_response(
    response: HttpResponseBase, scope: Scope, find_requests: Callable[[], Requests | None]
) -> None:
    if response.status_code >= 500 and scope.state:  # a failure, which the client may retry
        scope.state.cancel_min_hold()
    if isinstance(response, StreamingHttpResponse):
        keep_until_closed(response, scope, find_requests())
