"""What a decorated function takes, and where it is written."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import MethodType
from typing import Any

from .lookups import view_class_of

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default it evaluates annotations, whose names may exist only for a type checker.
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature

_VIEW_SIGNATURE = _signature(lambda request, *args, **kwargs: None)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature that calls really have, where Django's wrappers claim one with `self`."""
    signature = _signature(function)
    if "self" not in signature.parameters:
        return signature
    if method := bound_method_in(function):
        return _signature(method)
    # as_view() copies the attributes of a decorated dispatch().
    return _VIEW_SIGNATURE if view_class_of(function) else signature


def bound_method_in(function: Callable[..., Any]) -> MethodType | None:
    """Look through decorators, and through the partial that method_decorator passes."""
    inner = inspect.unwrap(function, stop=lambda f: isinstance(f, functools.partial | MethodType))
    if isinstance(inner, functools.partial) and not (inner.args or inner.keywords):
        inner = inner.func
    return inner if isinstance(inner, MethodType) else None


def whereabouts(function: Any) -> str:
    """The function's name, file and line, for an error that may be shown with no traceback."""
    inner = inspect.unwrap(function)
    if isinstance(inner, functools.partial):
        return whereabouts(inner.func)
    if getattr(inner, "__module__", None) == "django.utils.decorators":
        # On import, method_decorator tries the decorator on a stand-in of its own.
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if not frame.f_globals.get("__name__", "").startswith(("django.", "django_redislock.")):
                return f"method_decorator ({frame.f_code.co_filename}, line {line})"
    if not hasattr(inner, "__qualname__"):
        inner = type(inner).__call__
    code = getattr(inner, "__code__", None)
    place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
    return f"{inner.__qualname__}{place}"


class Binder:
    """Gives a call's arguments by name, with the defaults, and with those that `**kwargs` takes.

    A decorator below ours may supply arguments, or take some of its own. `Signature.bind` would
    refuse such a call, and before Python 3.13 even some that are right. So it serves only to
    explain a call whose name can't be made.
    """

    def __init__(self, signature: inspect.Signature) -> None:
        parameters = signature.parameters.values()

        def named(*kinds: object) -> list[str]:
            return [one.name for one in parameters if one.kind in kinds]

        self._names = set(signature.parameters)
        self._defaults = {
            one.name: one.default for one in parameters if one.default is not one.empty
        }
        self._positional = named(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._keywords = named(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self._star = named(Parameter.VAR_POSITIONAL)
        self._double_star = named(Parameter.VAR_KEYWORD)

    def can_supply(self, name: str) -> bool:
        return name in self._names or bool(self._double_star)

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        arguments = {**self._defaults, **kwargs}
        for name in self._double_star:
            rest = {key: kwargs[key] for key in kwargs if key not in self._keywords}
            # A positional-only parameter keeps its default, whatever keywords are given.
            arguments.update({key: self._defaults[key] for key in rest if key in self._defaults})
            arguments[name] = rest
        for name in self._star:
            arguments[name] = tuple(args[len(self._positional) :])
        arguments.update(zip(self._positional, args, strict=False))
        return arguments
