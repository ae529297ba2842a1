"""System checks. They need no running Redis."""

from __future__ import annotations

import itertools
from typing import Any

from django.core.checks import CheckMessage, Error, Warning

from . import conf
from .backends import create_backend
from .exceptions import LockMisconfigured


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    try:
        aliases = conf.configured()
    except LockMisconfigured as error:
        return [Error(str(error), id="django_redislock.E001")]
    messages: list[CheckMessage] = []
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


def _contains(outer: conf.Config, inner: conf.Config) -> bool:
    """Equal prefixes are fine: those aliases share their locks."""
    return (
        outer.cache == inner.cache
        and outer.key_prefix != inner.key_prefix
        and inner.key_prefix.startswith(outer.key_prefix)
    )
