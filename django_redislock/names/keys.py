"""From a key to the names that are stored."""

from __future__ import annotations

from collections.abc import Sequence, Set

from django.db.models import Model, QuerySet

from ..conf import Config
from ..exceptions import InvalidLock, LockMisconfigured, LockNameTooLong
from ..utils.text import to_bytes
from .values import kind_of, text_of

Names = tuple[str, ...]

MAX_NAMES = 100_000
MAX_NAME_BYTES = 1024
_ALWAYS_FITS = MAX_NAME_BYTES // 4  # characters


class Verbatim(str):
    """A finished name with braces in it, which a decorator must not take for a template."""


def verbatim(name: str) -> str:
    return Verbatim(name) if "{" in name or "}" in name else name


def check_names(key: object) -> Names:
    """Names in the order in which every caller takes them, which rules out deadlock."""
    if type(key) is str and 0 < len(key) <= _ALWAYS_FITS:
        return (key,)
    if isinstance(key, str | Model):
        return (_check_name(key),)
    if not isinstance(key, Sequence | Set) or isinstance(key, bytes):
        hint = " To lock each of its rows, put it in list()." if isinstance(key, QuerySet) else ""
        raise InvalidLock(
            "A lock's key must be text, a model instance or a list of those, "
            f"not {kind_of(key)}.{hint}"
        )
    if not key:
        raise InvalidLock("The list of lock names is empty. Give at least one.")
    if len(key) > MAX_NAMES:
        raise InvalidLock(
            f"The list has {len(key):,} lock names, and the limit is {MAX_NAMES:,}. "
            "Work in batches, or take one lock for the whole."
        )
    return tuple(sorted({_check_name(name) for name in key}))


def in_namespace(names: Names, config: Config) -> Names:
    """The names as they are stored. Call it where the caller's current tenant can be seen."""
    if config.namespace is None:
        return names
    namespace = config.namespace()
    if not isinstance(namespace, str):
        raise LockMisconfigured(
            f"REDISLOCK[{config.alias!r}]: the NAMESPACE function returned {kind_of(namespace)}. "
            'It must return text: the current tenant, or "" where locks are global.'
        )
    if not (prefix := text_of(namespace)):
        return names
    return tuple([_check_name(f"{prefix}:{name}") for name in names])


def _check_name(name: object) -> str:
    if type(name) is not str and type(name) is not Verbatim:
        if isinstance(name, Model):
            name = verbatim(text_of(name))
        elif isinstance(name, str):
            name = text_of(name)  # plain text, also from an enum or a SafeString
        else:
            raise InvalidLock(f"A lock name must be text or a model instance, not {kind_of(name)}.")
    if not name:
        raise InvalidLock("The lock name is empty. Give one such as 'invoice:42'.")
    if len(name) > _ALWAYS_FITS and (size := len(to_bytes(name))) > MAX_NAME_BYTES:
        raise LockNameTooLong(
            f"The lock name is {size} bytes long, and the limit is {MAX_NAME_BYTES}. "
            "Use an id or a hash in place of the long part."
        )
    return name
