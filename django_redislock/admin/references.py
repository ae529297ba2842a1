"""Locks in links and forms. A name may have anything in it, so it travels as plain ASCII."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from django.core.exceptions import BadRequest
from django.http import QueryDict

from ..contract.info import HolderInfo, LockInfo
from ..utils.text import from_bytes, to_bytes

_UNREADABLE = "The selection of locks can't be read."


class Shown(NamedTuple):
    """A lock with the holders that were on the operator's screen."""

    using: str
    name: str
    holder_ids: list[str]


class Address(NamedTuple):
    using: str
    name: str


def to_field(locks: Iterable[LockInfo]) -> str:
    return json.dumps([(lock.using, lock.name, [h.id for h in lock.holders]) for lock in locks])


def from_fields(values: Iterable[str]) -> list[Shown]:
    try:
        locks = [Shown(*one) for value in values for one in json.loads(value)]
        texts = [text for using, name, ids in locks for text in (using, name, *ids)]
    except (TypeError, ValueError):
        raise BadRequest(_UNREADABLE) from None
    if not all(isinstance(text, str) for text in texts):
        raise BadRequest(_UNREADABLE)
    return locks


def fingerprint(lock: LockInfo, holder: HolderInfo) -> str:
    """A short hash of a holder. For "Select all", a page carries one for each listed holder."""
    text = json.dumps([lock.using, lock.name, holder.id])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def to_query(using: str, name: str) -> dict[str, str]:
    # Quoted once more than the URL does it, because Django replaces bytes that are not UTF-8.
    return {"using": using, "name": quote(to_bytes(name), safe=":")}


def from_query(query: QueryDict) -> Address:
    name = from_bytes(unquote_to_bytes(query.get("name", "")))
    return Address(query.get("using", "default"), name)
