"""System checks. They need no running Redis."""

from __future__ import annotations

from typing import Any

from django.core.checks import CheckMessage, Error

from . import conf
from .backends import create_backend
from .exceptions import LockMisconfigured


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    try:
        aliases = conf.configured()
    except LockMisconfigured as error:
        return [Error(str(error), id="django_redislock.E001")]
    errors: list[CheckMessage] = []
    for alias in aliases:
        try:
            create_backend(alias)
        except LockMisconfigured as error:
            errors.append(Error(str(error), id="django_redislock.E002"))
    return errors
