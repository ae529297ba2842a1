"""The URL argument by which a class-based view finds its row.

`/orders/1/` and `/orders/01/` reach one row, so they must take one lock.
"""

from __future__ import annotations

import functools
from typing import Any

from django.core.exceptions import FieldDoesNotExist, SynchronousOnlyOperation, ValidationError

from .values import text_of


def view_class_of(function: object) -> Any:
    """The class behind what `as_view()` returned. DRF's view sets have it under `cls`."""
    found = getattr(function, "view_class", None) or getattr(function, "cls", None)
    return found if hasattr(found, "as_view") else None


def view_behind(function: Any, request: object, kwargs: object) -> Any:
    """An instance like the one that `as_view()`'s function is about to make."""
    options = getattr(function, "view_initkwargs", None) or getattr(function, "initkwargs", {})
    view = view_class_of(function)(**options)
    view.request = request
    view.args = ()
    view.kwargs = kwargs
    return view


def as_its_field_reads_it(view: Any, argument: str, value: Any) -> Any:
    """The standard spelling of a view's lookup argument. Any other value is left alone."""
    if not isinstance(value, str) or not hasattr(type(view), "as_view"):
        return value
    path = _lookup_path(view, argument)
    model = path and _model_of(view)
    if not model:
        return value
    field, lookup = _field_at(model, path)
    if field is None or lookup not in ("", "exact", "iexact"):
        return value
    try:
        text = text_of(field.to_python(value))
    except (ValidationError, ValueError):  # it matches no row, and the view will say so
        return value
    return text.lower() if lookup == "iexact" else text


def _lookup_path(view: Any, argument: str) -> str | None:
    if field := getattr(view, "lookup_field", None):  # Django REST framework
        return field if argument == (getattr(view, "lookup_url_kwarg", None) or field) else None
    if argument == getattr(view, "pk_url_kwarg", None):
        return "pk"
    return view.get_slug_field() if argument == getattr(view, "slug_url_kwarg", None) else None


def _model_of(view: Any) -> Any:
    serializer = getattr(getattr(view, "serializer_class", None), "Meta", None)
    for source in (getattr(view, "queryset", None), view, serializer):
        if hasattr(model := getattr(source, "model", None), "_meta"):
            return model
    try:
        return view.get_queryset().model
    except SynchronousOnlyOperation:  # the decorator tries again in a thread
        raise
    except Exception:  # it has no model, or will fail in the same way when it looks for its row
        return None


@functools.lru_cache(maxsize=1024)
def _field_at(model: Any, path: str) -> tuple[Any, str]:
    """The last field on a path such as `owner__email__iexact`, and what follows it."""
    field = None
    steps = path.split("__")
    while model and steps:
        try:
            field = model._meta.pk if steps[0] == "pk" else model._meta.get_field(steps[0])
        except FieldDoesNotExist:
            break
        model = field.related_model
        del steps[0]
    return getattr(field, "target_field", field), "__".join(steps)
