"""Templates and callables as keys.

A template is filled in by `string.Formatter`, from the call's arguments by name. It differs from
`str.format` in one way: `values.py` writes each value, so that equal values give one name.
"""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from django.db.models import Model

from ..exceptions import InvalidLock, LockNameTooLong
from .keys import Names, Verbatim, check_names, verbatim
from .lookups import as_its_field_reads_it, view_behind, view_class_of
from .signatures import Args, Binder, Kwargs, bound_method_in, signature_of, whereabouts
from .values import CONVERSIONS, kind_of, text_of

NameMaker = Callable[[Args, Kwargs], Names]

_FIELD = re.compile(r"([^.[]*)(?:\.[^.[]+|\[[^]]+\])*")
# `{pk}`, `{kwargs[pk]}` and `{self.kwargs[pk]}`
_URL_ARGUMENT = re.compile(r"(\w+)|(?:.+\.)?\w*kwargs\[(\w+)\]")

_MOST_TEMPLATES = 10_000  # a program may build one for each call
_decorators_templates: set[str] = set()


def lock_name(template: str | Model, /, **values: object) -> str:
    """The name that a decorator makes from this template and these arguments."""
    if isinstance(template, Model):
        return check_names(template)[0]
    if not isinstance(template, str):
        raise InvalidLock(f"lock_name() takes a template as text, not {kind_of(template)}.")
    parameters_in(template)
    return verbatim(check_names(_NameFormatter().fill_in(template, values))[0])


def refuse_templates(names: Names) -> None:
    """Outside a decorator, braces are text. But a decorator's own template is surely a mistake."""
    if _decorators_templates.isdisjoint(names):
        return
    for name in names:
        if name in _decorators_templates and type(name) is not Verbatim:
            raise InvalidLock(
                f"{name!r} is a decorator's template, and only a decorator fills one in. Here it "
                f"would be another lock. Write lock_name({name!r}, ...) with the values.",
                name=name,
            )


def name_maker(key: Names | Callable[..., Any], function: Callable[..., Any]) -> NameMaker:
    """Check a decorator's key against the function, and return what names each call."""
    namer = _CallNamer(function)
    if callable(key):
        return functools.partial(namer.by_callable, key)
    templates = [template for template in key if namer.check(template)]
    if not templates:
        constant = check_names([_NameFormatter().fill_in(name, {}) for name in key])
        return lambda args, kwargs: constant
    if len(_decorators_templates) < _MOST_TEMPLATES:
        _decorators_templates.update(templates)
    return functools.partial(namer.by_templates, key)


class _CallNamer:
    """For one decorated function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._signature = signature_of(function)
        self._binder = Binder(self._signature)
        self._is_method = list(self._signature.parameters)[:1] == ["self"]
        self._method = bound_method_in(function)
        self._is_as_view = bool(view_class_of(function))

    def check(self, template: str) -> bool:
        """Returns whether it has any field."""
        try:
            used = parameters_in(template)
            for name in used:
                self._check_parameter(name)
        except InvalidLock as error:
            raise InvalidLock(f"{whereabouts(self._function)}: {error}") from None
        return bool(used)

    def _check_parameter(self, name: str) -> None:
        is_bound_self = name == "self" and self._method
        if not (is_bound_self or self._binder.can_supply(name)):
            raise InvalidLock(
                f"The key uses {{{name}}}, which is not a parameter of the function "
                f"({', '.join(self._signature.parameters)}). "
                "Use one of those, or double a brace that is meant as text."
            )

    def by_templates(self, templates: Names, args: Args, kwargs: Kwargs) -> Names:
        arguments = self._binder.bind(args, kwargs)
        if self._method:
            arguments.setdefault("self", self._method.__self__)
        formatter = _NameFormatter(self._view(args, kwargs))
        try:
            names = [formatter.fill_in(template, arguments) for template in templates]
            return check_names(names[0] if len(names) == 1 else names)
        except LockNameTooLong:
            raise
        except InvalidLock as error:
            self._signature.bind(*args, **kwargs)  # a wrong call is a TypeError, as without a lock
            raise InvalidLock(f"{whereabouts(self._function)}: {error}") from error.__cause__

    def by_callable(self, key: Callable[..., Any], args: Args, kwargs: Kwargs) -> Names:
        view = self._view(args, kwargs) if kwargs else None
        if view is not None:
            kwargs = {name: as_its_field_reads_it(view, name, kwargs[name]) for name in kwargs}
        return check_names(key(*args, **kwargs))

    def _view(self, args: Args, kwargs: Kwargs) -> Any:
        """What may turn out to be a class-based view."""
        if self._is_as_view:
            return view_behind(self._function, args[0], kwargs)
        if self._is_method and args:
            return args[0]
        return self._method.__self__ if self._method else None


@dataclass(slots=True)
class _Field:
    path: str  # as written, such as "request.user.pk"
    value: Any
    conversion: str | None = None


class _NameFormatter(string.Formatter):
    def __init__(self, view: Any = None) -> None:
        self._view = view

    def fill_in(self, template: str, arguments: Mapping[str, Any]) -> str:
        if type(template) is Verbatim:
            return str.__str__(template)
        return self.vformat(template, (), arguments)

    def get_field(self, field_name: str, args: Args, kwargs: Kwargs) -> tuple[_Field, str]:
        try:
            value, parameter = super().get_field(field_name, args, kwargs)
            if self._view is not None and (match := _URL_ARGUMENT.fullmatch(field_name)):
                value = as_its_field_reads_it(self._view, match[1] or match[2], value)
        except (AttributeError, LookupError, TypeError) as error:
            raise InvalidLock(
                f"The key uses {{{field_name}}}, which this call does not supply "
                f"({type(error).__name__}: {error}). Correct the template, or use a callable."
            ) from error
        return _Field(field_name, value), parameter

    def convert_field(self, value: _Field, conversion: str | None) -> _Field:
        value.conversion = conversion
        return value

    def format_field(self, value: _Field, format_spec: str) -> str:
        if type(value.value) in (str, int) and not (value.conversion or format_spec):
            return str(value.value)
        try:
            return text_of(value.value, value.conversion, format_spec)
        except InvalidLock as error:
            raise type(error)(f"{{{value.path}}} can't be part of a lock name. {error}") from None


@functools.lru_cache(maxsize=1024, typed=True)  # method_decorator decorates anew for each request
def parameters_in(template: str) -> tuple[str, ...]:
    """Raises `InvalidLock` if it isn't a valid template."""
    if type(template) is Verbatim:
        return ()
    try:
        fields = [one for _, *one in string.Formatter().parse(template) if one[0] is not None]
        outer = [_parameter_of(path or "", conversion) for path, _, conversion in fields]
    except ValueError as error:
        raise InvalidLock(
            f"The key {template!r} is not a valid template: {error}. "
            "Double a brace that is meant as text."
        ) from None
    in_formats = [name for _, spec, _ in fields if spec for name in parameters_in(spec)]
    return (*outer, *in_formats)


def _parameter_of(path: str, conversion: str | None) -> str:
    match = _FIELD.fullmatch(path)
    if not match:
        raise ValueError(f"{{{path}}} is not a name followed by .attribute or [item]")
    if not match[1] or match[1].isdecimal():
        raise ValueError("name each parameter, as in {order_id}")
    if conversion and conversion not in CONVERSIONS:
        raise ValueError(f"it has !{conversion}. Use !s, !r or !a")
    return match[1]
