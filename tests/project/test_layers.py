"""Imports point one way, and the core's decisions have no I/O."""

import ast
import graphlib
import importlib.util
import re

import pytest

from ..support.children import ROOT

PACKAGE = ROOT / "django_redislock"
LAYOUT = (ROOT / "CONTRIBUTING.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
ALLOWED_UPWARDS = {
    ("decorators/decorator.py", "tasks"),  # late, for an on_busy
    ("exceptions.py", "contract"),  # for the type checker alone
}


def parts_in(text):
    return re.findall(r"`(\w+)(?:/|\.py)`", text)


def rows_of_the_layout():
    """The number of each part's row in the table, from the top."""
    first_cells = re.findall(r"^\| (`.*?) \|", LAYOUT, re.MULTILINE)
    return {part: row for row, cell in enumerate(first_cells) for part in parts_in(cell)}


def imports_of(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def own_imports():
    """Each of the package's files, with each name in the package that it imports."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            if package == PACKAGE.name:
                yield path.relative_to(PACKAGE), rest


def part_of(path):
    return path.parts[0].removesuffix(".py")


def test_the_layout_lists_every_part():
    parts = {part_of(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py")}
    assert rows_of_the_layout().keys() == parts | {"lua"}


def test_a_part_imports_only_from_the_rows_below_it():
    rows = rows_of_the_layout()
    upwards = set()
    for path, name in own_imports():
        importer = part_of(path)
        imported = name.partition(".")[0]
        if imported not in rows:  # a public name
            imported = "__init__"
        if imported != importer and rows[imported] <= rows[importer]:
            upwards.add((path.as_posix(), imported))
    assert upwards == ALLOWED_UPWARDS


def test_only_the_fakes_know_a_particular_backend():
    particular = ("backends.redis", "backends.database")
    importers = {part_of(path) for path, name in own_imports() if name.startswith(particular)}
    assert importers == {"backends", "testing"}


def test_the_tests_folders_mirror_the_package():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/__init__.py")}
    across = re.findall(r"`tests/(\w+)/`", LAYOUT)
    assert folders - rows_of_the_layout().keys() == set(across)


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
