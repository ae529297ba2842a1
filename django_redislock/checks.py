"""System checks. They need no running Redis."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage, Error, Warning

from . import conf
from .backends import create_backend
from .backends.base import BaseBackend
from .exceptions import LockMisconfigured


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    try:
        aliases = conf.configured()
    except LockMisconfigured as error:
        return [Error(str(error), id="django_redislock.E001")]
    messages: list[CheckMessage] = []
    if "default" not in aliases:
        messages.append(
            Warning(
                "REDISLOCK has no 'default' alias, so a lock without `using` will fail.",
                hint='Add "default": {} to it, or rename an alias.',
                id="django_redislock.W002",
            )
        )
    configs = []
    for alias in aliases:
        try:
            configs.append(create_backend(alias).config)
        except LockMisconfigured as error:
            messages.append(Error(str(error), id="django_redislock.E002"))
    for outer, inner in itertools.permutations(configs, 2):
        if _contains(outer, inner):
            messages.append(
                Warning(
                    f"The KEY_PREFIX of REDISLOCK[{inner.alias!r}] starts with that of "
                    f"{outer.alias!r}, which will take its keys for locks of its own.",
                    hint="Choose prefixes such as 'lock:' and 'job-lock:'.",
                    id="django_redislock.W001",
                )
            )
    return messages


def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    from .testing import FakeBackend  # it imports django.test, which a server has no use for

    return [
        Error(
            f"REDISLOCK[{backend.config.alias!r}] uses FakeBackend, whose locks do not exclude "
            "other processes.",
            hint='Replace BACKEND with "LOCATION": "redis://<your server>:6379/0", leave it '
            f'out to use the cache\'s Redis, or set it to "{conf.DATABASE_BACKEND}".',
            id="django_redislock.E003",
        )
        for backend in _working_backends()
        if isinstance(backend, FakeBackend)
    ]


def _working_backends() -> Iterator[BaseBackend]:
    """`check_settings` reports the others."""
    with contextlib.suppress(LockMisconfigured):
        for alias in conf.configured():
            with contextlib.suppress(LockMisconfigured):
                yield create_backend(alias)


def _contains(outer: conf.Config, inner: conf.Config) -> bool:
    """Equal prefixes are fine: those aliases share their locks."""
    return (
        (outer.location or outer.cache) == (inner.location or inner.cache)
        and outer.key_prefix != inner.key_prefix
        and inner.key_prefix.startswith(outer.key_prefix)
    )
