"""Lock names, and the templates and callables that make them from a call."""

from .keys import Names, check_names, in_namespace
from .signatures import Args, Kwargs, bound_method_in, signature_of
from .templates import NameMaker, lock_name, name_maker, parameters_in, refuse_templates

__all__ = [
    "Args",
    "Kwargs",
    "NameMaker",
    "Names",
    "bound_method_in",
    "check_names",
    "in_namespace",
    "lock_name",
    "name_maker",
    "parameters_in",
    "refuse_templates",
    "signature_of",
]
