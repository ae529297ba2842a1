"""The `REDISLOCK` setting."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.cache.backends.base import default_key_func
from django.utils.module_loading import import_string

from .exceptions import InvalidLock, LockMisconfigured
from .utils.durations import SHORTEST_LEASE, to_seconds

DEFAULTS: dict[str, Any] = {
    "BACKEND": "django_redislock.backends.redis.RedisBackend",
    "CACHE": "default",
    "DATABASE": "default",
    "LOCATION": None,
    "OPTIONS": {},
    "KEY_PREFIX": None,
    "NAMESPACE": None,
    "TTL": 30,
    "WAIT": 10,
    "STUCK_AFTER": 600,
    "REPLICAS": "auto",
    "HISTORY": timedelta(days=7),
}

DATABASE_BACKEND = "django_redislock.backends.database.DatabaseBackend"

_BACKENDS_WITHOUT_CACHE = (DATABASE_BACKEND, "django_redislock.testing.FakeBackend")
_PLAIN_KEY_FUNCTIONS = (
    None,
    "",
    default_key_func,
    "django.core.cache.backends.base.default_key_func",
)


@dataclass(frozen=True)
class Config:
    alias: str
    backend: str
    cache: str
    key_prefix: str
    ttl: float
    wait: float
    stuck_after: float
    replicas: int | None  # None is "auto"
    namespace: Callable[[], object] | None = None
    # In place of the cache's, if there is a location. They may hold passwords.
    location: tuple[str, ...] = field(default=(), repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    history: float = 0  # for how many seconds events are kept
    database: str = "default"  # for DatabaseBackend: an alias in DATABASES


def configured() -> Mapping[str, Mapping[str, Any]]:
    """Each alias with its options, as they are written in the settings."""
    aliases = getattr(settings, "REDISLOCK", None)
    if aliases in (None, {}):
        return {"default": {}}
    if not isinstance(aliases, Mapping):
        raise LockMisconfigured(
            f'REDISLOCK must be a dict such as {{"default": {{"TTL": 30}}}}, not {aliases!r}.'
        )
    for alias, options in aliases.items():
        if not isinstance(options, Mapping):
            option = alias if alias in DEFAULTS else "TTL"
            raise LockMisconfigured(
                f"REDISLOCK[{alias!r}] must be a dict. Like CACHES, the setting maps aliases to "
                f'options: write REDISLOCK = {{"default": {{"{option}": ...}}}}.'
            )
    return aliases


def load(alias: str) -> Config:
    aliases = configured()
    if alias not in aliases:
        raise LockMisconfigured(
            f"REDISLOCK has no alias {alias!r}. Add it, or use one of: "
            f"{', '.join(map(repr, aliases))}."
        )
    try:
        return _parse(alias, aliases[alias])
    except InvalidLock as error:
        raise LockMisconfigured(f"REDISLOCK[{alias!r}]: {error}") from None


def _parse(alias: str, written: Mapping[str, Any]) -> Config:
    for name in written:
        if name not in DEFAULTS:
            close = difflib.get_close_matches(str(name).upper(), DEFAULTS, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(DEFAULTS)}."
            raise InvalidLock(f"there is no setting {name!r}. {fix}")
    # None is what os.environ.get() gives for a variable that is not set.
    given = {name: value for name, value in written.items() if value is not None}
    options = DEFAULTS | given
    for name in ("BACKEND", "CACHE", "DATABASE", "KEY_PREFIX"):
        if not isinstance(options[name], str | None):
            raise InvalidLock(f"{name} must be text, not {options[name]!r}.")
    if "DATABASE" in given and options["BACKEND"] == DEFAULTS["BACKEND"]:
        raise InvalidLock(f'DATABASE has no effect on Redis. Add "BACKEND": "{DATABASE_BACKEND}".')
    cache = settings.CACHES.get(options["CACHE"], {})
    if not isinstance(cache, Mapping):
        raise InvalidLock(f"CACHES[{options['CACHE']!r}] must be a dict with BACKEND and LOCATION.")
    location = _location(given)
    uses_cache = not location and options["BACKEND"] not in _BACKENDS_WITHOUT_CACHE
    if uses_cache and cache.get("KEY_PREFIX") and "KEY_PREFIX" not in given:
        raise _prefix_is_needed(options["CACHE"], cache["KEY_PREFIX"])
    return Config(
        alias=alias,
        backend=options["BACKEND"],
        cache=options["CACHE"],
        key_prefix=given.get("KEY_PREFIX", "lock:"),
        ttl=to_seconds("TTL", options["TTL"], least=SHORTEST_LEASE),
        wait=to_seconds("WAIT", options["WAIT"], endless=True),
        stuck_after=to_seconds("STUCK_AFTER", options["STUCK_AFTER"], endless=True),
        replicas=_replicas(options["REPLICAS"]),
        namespace=_namespace(options["NAMESPACE"], options["CACHE"], cache),
        location=location,
        options=_connection_options(options["OPTIONS"]),
        history=to_seconds("HISTORY", options["HISTORY"]),
        database=options["DATABASE"],
    )


def _prefix_is_needed(cache_alias: str, cache_prefix: object) -> InvalidLock:
    option = json.dumps({"KEY_PREFIX": f"{cache_prefix}:lock:"})
    if getattr(settings, "REDISLOCK", None):
        fix = f"Add {option[1:-1]} to this alias"
    else:
        fix = f'Add REDISLOCK = {{"default": {option}}} to your settings'
    return InvalidLock(
        f"the cache {cache_alias!r} has a KEY_PREFIX, and locks have none. If they followed a "
        "prefix that changes with a release, old and new processes would hold one lock at once. "
        f"{fix}, which keeps today's keys, and never change it."
    )


def _location(given: Mapping[str, Any]) -> tuple[str, ...]:
    if "LOCATION" not in given:
        if given.get("OPTIONS"):
            raise InvalidLock("OPTIONS needs a LOCATION. Without one, the cache's OPTIONS apply.")
        return ()
    if "CACHE" in given:
        raise InvalidLock("CACHE and LOCATION each name a server. Keep one of them.")
    urls = given["LOCATION"]
    if isinstance(urls, str):
        urls = urls.split(",")
    if not (
        isinstance(urls, list | tuple)
        and urls
        and all(isinstance(url, str) and "://" in url for url in urls)
    ):
        raise InvalidLock(
            "LOCATION must be a URL such as 'redis://127.0.0.1:6379/0', or a list of them."
        )
    # django-valkey's spelling of the same protocol.
    return tuple(re.sub("^valkey", "redis", url.strip()) for url in urls)


def _connection_options(options: object) -> Mapping[str, Any]:
    if not isinstance(options, Mapping):
        raise InvalidLock(f"OPTIONS must be a dict, not a {type(options).__name__}.")
    for name in options:
        if not str(name).isupper():
            raise InvalidLock(
                f"OPTIONS has {name!r}, which django-redis would ignore. Its options are in "
                "capitals, and those of redis-py go in OPTIONS['CONNECTION_POOL_KWARGS']."
            )
    return options


def _replicas(value: object) -> int | None:
    text = str(value).strip().lower()
    if text != "auto" and not text.isdecimal():
        raise InvalidLock(f"REPLICAS must be a whole number from 0, or 'auto', not {value!r}.")
    return None if text == "auto" else int(text)


def _namespace(
    value: object, cache_alias: str, cache: Mapping[str, Any]
) -> Callable[[], object] | None:
    if value is None and cache.get("KEY_FUNCTION") not in _PLAIN_KEY_FUNCTIONS:
        raise InvalidLock(
            f"the cache {cache_alias!r} has a KEY_FUNCTION, which may keep tenants apart, but "
            "locks don't use it. Set NAMESPACE to the dotted path of a function that returns the "
            'current tenant, or to "" if locks are global.'
        )
    if value is None or value == "":
        return None
    wanted = "It must be the dotted path of a function that returns the current tenant."
    try:
        function = import_string(value) if isinstance(value, str) else value
    except (ImportError, TypeError, ValueError) as error:
        raise InvalidLock(f"NAMESPACE {value!r} cannot be imported: {error}. {wanted}") from None
    if not callable(function):
        raise InvalidLock(f"NAMESPACE {value!r} is not a function. {wanted}")
    return function  # type: ignore[no-any-return]
