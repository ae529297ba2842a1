"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

from .support.children import ROOT, program_environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

SET_UP = """
import django, django.core.management
django.setup()
django.core.management.call_command("migrate", run_syncdb=True, verbosity=0)
"""

CHECK_SETTINGS = """
if example := {name: globals()[name] for name in ("CACHES", "REDISLOCK") if name in globals()}:
    from django.test import override_settings
    from django_redislock.checks import check_settings

    redis_cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": "unix:///nowhere"}
    with override_settings(**{"CACHES": {"default": redis_cache}, "REDISLOCK": {}, **example}):
        assert check_settings() == [], check_settings()
"""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(*args, cwd):
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=program_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    program = [SET_UP, *(example + CHECK_SETTINGS for example in examples(page))]
    (tmp_path / "example.py").write_text("\n".join(program))
    run("example.py", cwd=tmp_path)


def test_the_example_tests_pass(tmp_path):
    (tmp_path / "test_example.py").write_text("\n".join(examples(ROOT / "docs" / "testing.md")))
    assert "3 passed" in run("-m", "pytest", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
