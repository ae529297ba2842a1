"""Doing something after the commit, as if it were done at the call.

A request in a transaction is sent by a commit hook. By then its caller may have left the tenant's
block, so `CallersContext` brings that back. And one publish that fails must not drop the others.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Callable, Sequence
from typing import Any

from django.db import connections

from ..orm.transaction import CheckedHook, Connection

logger = logging.getLogger("django_redislock")


def after_commit(
    open_on: Sequence[Connection], check: Callable[[], object], action: Callable[[], object]
) -> None:
    """Act once all these connections have committed. An error of `check` stops a commit."""
    uncommitted = list(open_on)

    def committed() -> None:
        uncommitted.pop()
        if not uncommitted:
            action()

    for connection in open_on:
        connection.on_commit(_Hook(check, committed))


class _Hook(CheckedHook):
    """Django drops the hooks that follow an error, so errors are left for our last one to raise."""

    def __init__(self, check: Callable[[], object], action: Callable[[], object]) -> None:
        self._check: Callable[[], object] | None = check
        self._action = action
        self._last: _Hook | None = None  # of its commit, unless that is this one
        self._error: Exception | None = None

    def before_commit(self, hooks: Sequence[CheckedHook]) -> None:
        check = self._check
        self._check = None  # TestCase keeps a hook for later commits too
        if check:
            check()
            last = next(hook for hook in reversed(hooks) if isinstance(hook, _Hook))
            self._last = None if last is self else last

    def __call__(self) -> None:
        try:
            self._action()
        except Exception as error:
            last = self._last or self
            is_raised_here = last is self and not self._error
            if not is_raised_here:
                logger.exception("A task could not be queued after the commit.")
            last._error = last._error or error
        if self._error:
            raise self._error


class CallersContext:
    """Its context variables, and the tenants that django-tenants keeps on its connections."""

    def __init__(self) -> None:
        # Ours say which locks and transactions are open, which must not be turned back.
        self._variables = {
            variable: value
            for variable, value in contextvars.copy_context().items()
            if not variable.name.startswith("django_redislock")
        }
        self._tenants = _tenants()

    def run(self, function: Callable[..., object], *args: Any) -> None:
        contextvars.copy_context().run(self._run, function, *args)

    def _run(self, function: Callable[..., object], *args: Any) -> None:
        for variable, value in self._variables.items():
            variable.set(value)
        with contextlib.ExitStack() as stack:
            for connection, tenant in _tenants().items():
                callers = self._tenants.get(connection, tenant)
                if callers != tenant:
                    stack.callback(connection.set_tenant, *tenant)
                    connection.set_tenant(*callers)
            function(*args)


def _tenants() -> dict[Connection, tuple[Any, bool]]:
    opened: Sequence[Connection] = connections.all(initialized_only=True)
    return {
        connection: (connection.tenant, connection.include_public_schema)
        for connection in opened
        if hasattr(connection, "set_tenant")
    }
