"""Which requests merge: those whose marks have one name. That name is a stored format."""

from __future__ import annotations

import hashlib
import json
import pickle
import sys
import uuid
from collections.abc import Mapping, Set

from django.db import connections

from ..names import Kwargs, Names

_PICKLE_PROTOCOL = 4  # fixed, so that all versions of Python agree


def mark_name(names: Names, prefix: str, task: str, variant: str = "") -> str:
    """`names` are as stored, and `prefix` is their namespace.

    Tasks, tenants and variants that share a lock have a mark each, since none does another's work.
    """
    name = names[0]
    if len(names) > 1:
        name += f"+{_digest(json.dumps(names))}"
    name += f"#queued:{task}{variant}"
    if not prefix and (schema := _tenants_schema()):
        name += f"@{schema}"
    return name


def variant_of(arguments: Kwargs, options: Kwargs) -> str:
    """What tells a call from others with its lock: its other arguments, and the queue's options."""
    if not (arguments or options):
        return ""
    return f"({_digest(spelled([arguments, options]))})"


def spelled(value: object) -> str:
    """Text that differs for values that differ. Equal ones nearly always have the same."""
    if value is None or type(value) in (str, int, float, bool):
        return ascii(value)
    if isinstance(value, Mapping):
        entries = sorted(f"{spelled(key)}: {spelled(item)}" for key, item in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, Set):
        return f"set({', '.join(sorted(map(spelled, value)))})"
    if isinstance(value, list | tuple):  # alike, as a queue turns one into the other
        return f"[{', '.join(map(spelled, value))}]"
    try:
        return f"<{pickle.dumps(value, _PICKLE_PROTOCOL).hex()}>"  # its repr() may leave parts out
    except Exception:  # it can't be compared, so it merges with nothing
        return f"<{uuid.uuid4()}>"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _tenants_schema() -> str:
    """The current schema of django-tenants, unless that is the public one."""
    utils = sys.modules.get("django_tenants.utils")
    if not utils:
        return ""
    connection = connections[utils.get_tenant_database_alias()]
    schema = getattr(connection, "schema_name", "")
    return "" if schema == utils.get_public_schema_name() else schema
