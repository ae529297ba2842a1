"""What a decorated function takes, and where it is written."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

from .lookups import view_class_of

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Reader = Callable[[Args, Kwargs], Any]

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


def argument_reader(name: str, signature: inspect.Signature) -> Reader | None:
    """What finds one argument of a call, far faster than `bind()`. None if there is no such."""
    parameters = signature.parameters
    parameter = parameters.get(name)
    if parameter is None:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return (lambda args, kwargs: kwargs[name]) if takes_any else None
    position, default = list(parameters).index(name), parameter.default
    if parameter.kind is parameter.VAR_POSITIONAL:
        return lambda args, kwargs: args[position:]
    if parameter.kind is parameter.VAR_KEYWORD:
        kinds = (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        named = {p.name for p in parameters.values() if p.kind in kinds}
        return lambda args, kwargs: {k: v for k, v in kwargs.items() if k not in named}
    if parameter.kind is parameter.KEYWORD_ONLY:
        position = sys.maxsize
    by_keyword = parameter.kind is not parameter.POSITIONAL_ONLY

    def read(args: Args, kwargs: Kwargs) -> Any:
        if position < len(args):
            return args[position]
        if by_keyword and name in kwargs:
            return kwargs[name]
        if default is inspect.Parameter.empty:
            raise TypeError(f"missing a required argument: {name!r}")
        return default

    return read
