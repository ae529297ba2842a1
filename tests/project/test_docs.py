"""The docs' examples run, and their links lead somewhere."""

import inspect
import re
import subprocess
import sys

import pytest
from django.dispatch import Signal

import django_redislock
from django_redislock import signals

from ..support.children import ROOT, program_environment
from ..support.manual import DOCS, README, examples

PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
TESTED_ELSEWHERE = [README, DOCS / "recipes.md"]  # by test_packaging.py and test_recipes.py
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page not in TESTED_ELSEWHERE]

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


def run(*args, cwd):
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=program_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    program = [SET_UP, *(example + CHECK_SETTINGS for example in examples(page))]
    (tmp_path / "example.py").write_text("\n".join(program))
    run("example.py", cwd=tmp_path)


def test_the_example_tests_pass(tmp_path):
    (tmp_path / "test_example.py").write_text("\n".join(examples(DOCS / "testing.md")))
    assert "3 passed" in run("-m", "pytest", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_links_every_page():
    for page in DOCS.glob("*.md"):
        assert f"(docs/{page.name})" in README.read_text()


def test_the_reference_has_every_option_member_and_signal():
    names = [
        *inspect.signature(django_redislock.distributed_lock).parameters,
        *dir(django_redislock.Lock),
        *dir(django_redislock.Lease),
        *(name for name, value in vars(signals).items() if isinstance(value, Signal)),
    ]
    code = " ".join(re.findall("`(.*?)`", (DOCS / "reference.md").read_text()))
    assert {name for name in names if name[0] != "_"} <= set(re.findall(r"\w+", code))


def test_the_protocols_words_stay_off_the_users_pages():
    for page in set(PAGES) - {DOCS / "protocol.md"}:
        assert not re.findall(r"\b(roll.call|tickets?|registry|rests)\b", page.read_text()), page
