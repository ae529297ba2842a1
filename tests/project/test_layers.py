"""Imports point one way, and the core's decisions have no I/O."""

import ast
import graphlib
import importlib.util

import pytest

from ..support.children import ROOT

PACKAGE = ROOT / "django_redislock"
ADAPTERS = ("admin", "beat", "management", "middleware", "tasks", "telemetry", "testing")


def imports_of(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("api", (*ADAPTERS, "backends.redis")),
        ("orm", (*ADAPTERS, "api", "backends.redis")),
        ("core", (*ADAPTERS, "api", "orm", "backends.redis")),
        ("backends", (*ADAPTERS, "api", "orm", "core")),
        ("utils", (*ADAPTERS, "api", "orm", "core", "backends")),
    ],
)
def test_a_layer_imports_nothing_above_it(layer, forbidden):
    prefixes = tuple(f"django_redislock.{name}" for name in forbidden)
    imported = [name for path in (PACKAGE / layer).rglob("*.py") for name in imports_of(path)]
    assert imported
    assert [name for name in imported if name.startswith(prefixes)] == []


@pytest.mark.parametrize("module", ["ticket", "epoch", "schedule", "table"])
def test_decisions_need_no_clock_thread_or_socket(module):
    imported = set(imports_of(PACKAGE / "core" / f"{module}.py"))
    assert not {name.split(".")[0] for name in imported} & {
        "time",
        "threading",
        "asyncio",
        "socket",
    }
    assert not [name for name in imported if name.startswith("django_redislock.utils")]


@pytest.mark.slow
def test_no_modules_import_each_other_in_a_circle():
    """Not even for a type checker. A package may import its own modules, and they their package."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    needs = {
        module: {one for name in imports_of(path) for one in (name, name.rpartition(".")[0])}
        & paths.keys()
        for module, path in paths.items()
    }
    assert any(needs.values())
    graphlib.TopologicalSorter(needs).prepare()
