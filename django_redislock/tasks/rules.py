"""What our decorators have said about a task's function."""

from __future__ import annotations

import inspect
import string
from collections.abc import Callable
from typing import Any

from ..decorators.call import Key, LockedFunction
from ..leases.options import Options
from ..names import Args, Kwargs, parameters_in
from .merging import spelled

# Attributes of our wrappers. Decorators between ours and the task's pass them on with `wraps`.
RULES = "redislock_unique"
MAY_COME_BACK = "redislock_may_come_back"


class Rules(LockedFunction):
    """Those of `@unique`."""

    def __init__(
        self,
        function: Callable[..., Any],
        key: Key,
        options: Options,
        *,
        delay: float,
        max_delay: float | None,
        expires: float,
    ) -> None:
        super().__init__(function, key, options)
        self.delay = delay
        self.max_delay = max_delay
        self.expires = expires
        self.has_callable_key = callable(key)
        templates = () if callable(key) else key
        self._named = {name for template in templates for name in _whole_parameters(template)}

    def unnamed_arguments(self, args: Args, kwargs: Kwargs, implicit: int) -> Kwargs:
        """Those that no template has whole, but for defaults and the first `implicit` ones.

        A callable key is trusted to have named all that matter. A wrong call raises `TypeError`.
        """
        given = self.signature.bind(*args, **kwargs).arguments
        if self.has_callable_key:
            return {}
        unnamed = {}
        for position, parameter in enumerate(self.signature.parameters.values()):
            if parameter.name not in given or parameter.name in self._named:
                continue
            value = given[parameter.name]
            if parameter.kind is parameter.VAR_KEYWORD:
                unnamed.update({name: value[name] for name in value.keys() - self._named})
            elif parameter.kind is parameter.VAR_POSITIONAL:
                if rest := value[max(implicit - position, 0) :]:
                    unnamed[f"*{parameter.name}"] = rest
            elif position >= implicit and not _is_default(value, parameter):
                unnamed[parameter.name] = value
        return unnamed


def rules_of(function: Callable[..., object]) -> Rules | None:
    return getattr(function, RULES, None)


def may_come_back(function: Callable[..., object]) -> bool:
    """A worker spends nothing on the messages of other tasks."""
    return hasattr(function, MAY_COME_BACK)


def _whole_parameters(template: str) -> set[str]:
    """As in `{pk}`. `{row[id]}` and `{day:%Y}` give one name to arguments that differ."""
    parameters = parameters_in(template)
    if not parameters:  # its braces may be text
        return set()
    return {
        field
        for _, field, format_spec, conversion in string.Formatter().parse(template)
        if field and field in parameters and not (format_spec or conversion)
    }


def _is_default(value: object, parameter: inspect.Parameter) -> bool:
    has_default = parameter.default is not parameter.empty
    return has_default and spelled(value) == spelled(parameter.default)
