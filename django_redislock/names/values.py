"""The text of a value in a lock name: the same for equal values, in every process.

Processes of different releases must agree on it, so it is part of the stored format.
"""

from __future__ import annotations

import dataclasses
import datetime as dt
import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Set
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import Manager, Model
from django.utils.datastructures import MultiValueDict
from django.utils.functional import LazyObject, Promise

from ..exceptions import InvalidLock, LockNameTooLong
from ..utils.text import to_bytes

CONVERSIONS: dict[str, Callable[[object], str]] = {"s": str, "r": repr, "a": ascii}

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+[>,;]")
_MOST_DIGITS = 1024  # no name is longer, and 1E+999999999 must not be written out
_AS_THEY_ARE = {str, int, bool, type(None), bytes, UUID, dt.date, dt.timedelta}


class _Spelled(str):
    """A container or a dataclass, written out. Unlike text, it needs no quotes."""

    __repr__ = str.__str__


def text_of(value: Any, conversion: str | None = None, spec: str = "") -> str:
    """What `{value!conversion:spec}` puts in a name."""
    try:
        standard = _standard(value)
    except RecursionError:
        raise LockNameTooLong("The value contains itself, or is nested too deeply.") from None
    if isinstance(standard, Model):
        label, pk = _row(standard)
        standard = f"{label}:{pk}"
    if conversion:
        text = CONVERSIONS[conversion](standard)
        if not isinstance(standard, str) and _ADDRESS.search(text):
            raise InvalidLock(
                f"!{conversion} on {kind_of(value)} gives an address that differs between "
                f"processes. Leave !{conversion} out."
            )
        standard = text
    try:
        return str.__str__(format(standard, spec))
    except (TypeError, ValueError) as error:
        raise InvalidLock(
            f"The format {spec!r} does not suit {kind_of(value)} ({error}). "
            "Correct the format, or leave it out."
        ) from error


def kind_of(value: object) -> str:
    if isinstance(value, Promise):
        return "lazy text"
    return "None" if value is None else f"a value of type {value.__class__.__name__}"


def _standard(value: Any) -> Any:
    """The one value that stands for all that are equal to this one."""
    if type(value) in _AS_THEY_ARE or isinstance(value, Model):
        return value
    if isinstance(value, LazyObject):  # isinstance() has set it up, and it has no public way in
        return _standard(value._wrapped)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float | Decimal):
        return _number(Decimal(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dt.datetime | dt.time):
        return _in_utc(value)
    if isinstance(value, Mapping):
        pairs = value.lists() if isinstance(value, MultiValueDict) else value.items()
        entries = sorted([f"{_item(key)}: {_item(item)}" for key, item in pairs])
        return _Spelled(f"{{{', '.join(entries)}}}")
    if isinstance(value, Set):
        return _Spelled(f"{{{', '.join(sorted(map(_item, value)))}}}" if value else "set()")
    if isinstance(value, list | tuple):  # alike, as a task queue turns one into the other
        return _Spelled(f"[{', '.join(map(_item, value))}]")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _dataclass(value)
    _refuse_unless_its_text_is_its_own(value)
    return value


def _item(value: Any) -> str:
    """Inside a container, text is quoted and other things are marked, so none can pose."""
    value = _standard(value)
    if isinstance(value, Model):
        label, pk = _row(value)
        return f"{label}({_item(pk)})"
    if isinstance(value, str):
        return repr(value)
    if value is None or isinstance(value, int | float | Decimal | bytes | type):
        return text_of(value)
    # Not by their own classes, which freezegun replaces.
    if isinstance(value, dt.datetime):
        return f"datetime('{value}')"
    if isinstance(value, dt.date):
        return f"datetime.date({value.year}, {value.month}, {value.day})"
    return f"{type(value).__name__}({str(value)!r})"


def _number(number: Decimal) -> float | Decimal:
    if not number:
        return Decimal(0)
    if number.is_nan():
        raise InvalidLock("NaN is equal to nothing, so it can't name a lock.")
    if abs(number.adjusted()) > _MOST_DIGITS:
        raise LockNameTooLong(f"The number has over {_MOST_DIGITS} digits.")
    if number.is_finite() and number == int(number):
        return Decimal(int(number))
    if number == Decimal(float(number)):
        return float(number)
    return Decimal(f"{number:f}".rstrip("0"))  # normalize() would round it


def _in_utc(moment: dt.datetime | dt.time) -> dt.datetime | dt.time:
    if moment.utcoffset() is None:
        return moment
    if isinstance(moment, dt.time):
        return dt.datetime.combine(dt.date(2000, 1, 2), moment).astimezone(dt.timezone.utc).timetz()
    try:
        return moment.astimezone(dt.timezone.utc)
    except OverflowError:
        raise InvalidLock(f"{moment} is outside the years that UTC can express.") from None


def _dataclass(value: Any) -> _Spelled:
    parts = []
    for field in dataclasses.fields(value):
        if field.compare:
            text = _item(getattr(value, field.name))
            if not field.repr:  # it may be a secret, and names are logged
                text = "#" + hashlib.sha256(to_bytes(text)).hexdigest()[:32]
            parts.append(f"{field.name}={text}")
    return _Spelled(f"{type(value).__qualname__}({', '.join(parts)})")


def _refuse_unless_its_text_is_its_own(value: object) -> None:
    if isinstance(value, Promise):
        raise InvalidLock(
            "Lazy text, such as a translation, differs with the active language. "
            "Use text that is never translated, such as a code or a slug."
        )
    if isinstance(value, Manager):
        raise InvalidLock(
            "A manager's text doesn't say whose rows it has. "
            "Use the model instance that it belongs to."
        )
    # A repr() is for debugging: it may be cut short, or hold an address or a changing field.
    has_text = isinstance(value, type) or type(value).__str__ is not object.__str__
    if not has_text or _ADDRESS.search(str(value)):
        raise InvalidLock(
            f"A value of type {type(value).__name__} has no text that is sure to be the same in "
            "every process. Use a stable attribute of it, such as its id, or a callable as the key."
        )


def _row(instance: Model) -> tuple[str, Any]:
    """The label of the row's first table, and its primary key there."""
    label, fields = _first_table(instance._meta.model)
    parts = []
    for field in fields:
        if (part := getattr(instance, field.attname)) is None:
            raise InvalidLock(f"An unsaved {instance._meta.label} has no name yet. Save it first.")
        try:
            parts.append(field.to_python(part))  # an instance keeps "07" as it was given
        except ValidationError:
            raise InvalidLock(f"{part!r} is no primary key of a {label}. Save it first.") from None
    if len(parts) > 1:
        return label, _Spelled(f"({', '.join(map(_item, parts))})")
    return label, parts[0] if type(parts[0]) is int else text_of(parts[0])


@functools.lru_cache(maxsize=1024)
def _first_table(model: Any) -> tuple[str, list[Any]]:
    """A proxy, and a child in multi-table inheritance, are the same row as their parent."""
    meta = model._meta.concrete_model._meta
    fields = meta.pk_fields
    while links := list(meta.parents.values()):
        link = meta.pk
        if link not in links:  # the child has a primary key of its own
            link = links[0]
            fields = [link]
        meta = link.related_model._meta.concrete_model._meta
    return meta.label, fields
