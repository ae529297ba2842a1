"""Templates and callables as keys. A template is compiled once, so that a call pays little."""

from __future__ import annotations

import functools
import inspect
import operator
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from django.db.models import Model

from ..exceptions import InvalidLock, LockNameTooLong
from .keys import Names, Verbatim, check_names, verbatim
from .lookups import as_its_field_reads_it, view_behind, view_class_of
from .signatures import (
    Args,
    Kwargs,
    Reader,
    argument_reader,
    bound_method_in,
    signature_of,
    whereabouts,
)
from .values import CONVERSIONS, kind_of, text_of

NameMaker = Callable[[Args, Kwargs], Names]
_Renderer = Callable[[Args, Kwargs], str]

_FIELD = re.compile(r"([^.[]*)((?:\.[^.[]+|\[[^]]+\])*)")
_STEP = re.compile(r"\.([^[]+)|\[([^]]+)\]")
_URL_ARGUMENT = re.compile(r"(\w+)|(?:.+\.)?\w*kwargs\[(\w+)\]")


class _Field(NamedTuple):
    path: str  # as written, such as "request.user.pk"
    root: str
    steps: tuple[Callable[[Any], Any], ...]
    conversion: str | None
    spec: str


def lock_name(template: str | Model, /, **values: object) -> str:
    """The name that a decorator makes from this template and these arguments."""
    if isinstance(template, Model):
        return check_names(template)[0]
    if not isinstance(template, str):
        raise InvalidLock(f"lock_name() takes a template as text, not {kind_of(template)}.")
    return verbatim(check_names(_compile_for_keywords(template)((), values))[0])


@functools.lru_cache(maxsize=1024, typed=True)
def _compile_for_keywords(template: str) -> _Renderer:
    def reader(field: _Field) -> Reader:
        return _follow(field, lambda args, kwargs: kwargs[field.root])

    return _compile(template, reader)


def name_maker(key: Names | Callable[..., Any], function: Callable[..., Any]) -> NameMaker:
    """Check a decorator's key against the function, and return what names each call."""
    signature = signature_of(function)
    method = bound_method_in(function)
    find_self = argument_reader("self", signature) if "self" in signature.parameters else None
    if method and not find_self:
        find_self = lambda args, kwargs: method.__self__  # noqa: E731
    find_view = find_self
    if view_class_of(function):
        find_view = lambda args, kwargs: view_behind(function, args[0], kwargs)  # noqa: E731
    if callable(key):
        return _from_callable(key, find_view)

    def reader(field: _Field) -> Reader:
        root = (field.root == "self" and find_self) or argument_reader(field.root, signature)
        if not root:
            raise _no_such_parameter(field, signature)
        return _through_the_model(field, _follow(field, root), find_view)

    try:
        renderers = [_compile(template, reader) for template in key]
    except InvalidLock as error:
        raise InvalidLock(f"{whereabouts(function)}: {error}") from None
    only = renderers[0] if len(renderers) == 1 else None

    def name(args: Args, kwargs: Kwargs) -> Names:
        try:
            return check_names(only(args, kwargs) if only else [r(args, kwargs) for r in renderers])
        except LockNameTooLong:
            raise
        except InvalidLock as error:
            signature.bind(*args, **kwargs)  # a wrong call is a TypeError, as without a lock
            raise InvalidLock(f"{whereabouts(function)}: {error}") from error.__cause__

    if any(field for template in key for _, field in _parts(template)):
        return name
    constant = name((), {})
    return lambda args, kwargs: constant


def _from_callable(key: Callable[..., Any], find_view: Reader | None) -> NameMaker:
    def name(args: Args, kwargs: Kwargs) -> Names:
        if find_view and kwargs:
            view = find_view(args, kwargs)
            kwargs = {k: as_its_field_reads_it(view, k, value) for k, value in kwargs.items()}
        return check_names(key(*args, **kwargs))

    return name


def _no_such_parameter(field: _Field, signature: inspect.Signature) -> InvalidLock:
    return InvalidLock(
        f"The key uses {{{field.root}}}, which is not a parameter of the function "
        f"({', '.join(signature.parameters)}). "
        "Use one of those, or double a brace that is meant as text."
    )


def _follow(field: _Field, root: Reader) -> Reader:
    steps = field.steps

    def read(args: Args, kwargs: Kwargs) -> Any:
        value = root(args, kwargs)
        for step in steps:
            value = step(value)
        return value

    return read if steps else root


def _through_the_model(field: _Field, read: Reader, find_view: Reader | None) -> Reader:
    """For `{pk}`, `{kwargs[pk]}` and `{self.kwargs[pk]}`, if this turns out to be a view."""
    if not (find_view and (match := _URL_ARGUMENT.fullmatch(field.path))):
        return read
    argument = match[1] or match[2]
    return lambda args, kwargs: as_its_field_reads_it(
        find_view(args, kwargs), argument, read(args, kwargs)
    )


def _compile(template: str, reader: Callable[[_Field], Reader]) -> _Renderer:
    pieces = [(text, field and _compile_field(field, reader)) for text, field in _parts(template)]

    def render(args: Args, kwargs: Kwargs) -> str:
        name = ""
        for text, insert in pieces:
            name += text + insert(args, kwargs) if insert else text
        return name

    return render


def _compile_field(field: _Field, reader: Callable[[_Field], Reader]) -> _Renderer:
    read, spec = reader(field), _compile(field.spec, reader)
    bare = not (field.conversion or field.spec)

    def insert(args: Args, kwargs: Kwargs) -> str:
        try:
            value = read(args, kwargs)
        except (AttributeError, LookupError, TypeError) as error:
            raise InvalidLock(
                f"The key uses {{{field.path}}}, which this call does not supply "
                f"({type(error).__name__}: {error}). Correct the template, or use a callable."
            ) from error
        if bare and (type(value) is str or type(value) is int):
            return str(value)
        try:
            return text_of(value, field.conversion, spec(args, kwargs))
        except InvalidLock as error:
            raise type(error)(f"{{{field.path}}} can't be part of a lock name. {error}") from None

    return insert


def _parts(template: str) -> list[tuple[str, _Field | None]]:
    """Each stretch of text, with the field that follows it."""
    if type(template) is Verbatim or not ("{" in template or "}" in template):
        return [(str.__str__(template), None)]
    return _parse(template)


@functools.lru_cache(maxsize=1024)  # method_decorator decorates anew for each request
def _parse(template: str) -> list[tuple[str, _Field | None]]:
    try:
        return [
            (text, None if path is None else _parse_field(path, conversion, spec or ""))
            for text, path, spec, conversion in string.Formatter().parse(template)
        ]
    except ValueError as error:
        raise InvalidLock(
            f"The key {template!r} is not a valid template: {error}. "
            "Double a brace that is meant as text."
        ) from None


def _parse_field(path: str, conversion: str | None, spec: str) -> _Field:
    if not (match := _FIELD.fullmatch(path)):
        raise ValueError(f"{{{path}}} is not a name followed by .attribute or [item]")
    if not match[1] or match[1].isdecimal():
        raise ValueError("name each parameter, as in {order_id}")
    if conversion and conversion not in CONVERSIONS:
        raise ValueError(f"it has !{conversion}. Use !s, !r or !a")
    steps = tuple(
        operator.attrgetter(attributes)
        if attributes
        else operator.itemgetter(int(item) if item.isdecimal() else item)
        for attributes, item in _STEP.findall(match[2])
    )
    return _Field(path, match[1], steps, conversion, spec)
