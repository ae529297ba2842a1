"""The docs' examples run, and their links lead somewhere."""

import inspect
import re
import subprocess
import sys

import pytest
from django.dispatch import Signal

import django_redislock
from django_redislock import conf, signals

from ..support.children import ROOT, program_environment
from ..support.manual import DOCS, README, examples

CONTRIBUTING = ROOT / "CONTRIBUTING.md"
MANUAL = sorted(DOCS.glob("*.md"))
INTERNALS = sorted(DOCS.glob("internals/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", CONTRIBUTING, *MANUAL, *INTERNALS]
# test_packaging.py runs the README's, and test_recipes.py checks what the manual's do.
WITH_EXAMPLES = [page for page in MANUAL + INTERNALS if examples(page)]

SET_UP = """
import django, django.core.management
django.setup()
django.core.management.call_command("migrate", run_syncdb=True, verbosity=0)
__name__ = "tests.app.example"  # a model needs an app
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


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "shop").mkdir()
    [tenants, _] = examples(DOCS / "choosing.md", "Tenants")
    (tmp_path / "shop" / "tenants.py").write_text(tenants)
    program = [SET_UP, *(example + CHECK_SETTINGS for example in examples(page))]
    (tmp_path / "example.py").write_text("\n".join(program))
    run("example.py", cwd=tmp_path)


@pytest.mark.slow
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


@pytest.mark.parametrize(("index", "pages"), [(README, MANUAL), (CONTRIBUTING, INTERNALS)])
def test_every_page_is_listed(index, pages):
    for page in pages:
        assert f"({page.relative_to(ROOT).as_posix()})" in index.read_text()


@pytest.mark.parametrize("page", [CONTRIBUTING, *INTERNALS], ids=lambda page: page.name)
def test_the_files_and_targets_that_a_page_names_exist(page):
    text = page.read_text()
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.py|\w+\.lua)?|tests/[\w/]+)`", text):
        assert (ROOT / path).exists() or (ROOT / "django_redislock" / path).exists(), path
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)


@pytest.mark.slow
def test_the_simulations_commands_run():
    [typed] = examples(DOCS / "internals" / "checking.md", language="console")
    for line in typed.splitlines():
        [arguments] = re.findall(r'^make simulate ARGS="(.*?)"', line)
        briefly = ["--failures", "1"] if "fails" in line else ["--seeds", "1"]
        command = [sys.executable, "-m", "tests.simulation", *arguments.split(), *briefly]
        done = subprocess.run([*command, "--jobs", "1"], cwd=ROOT, capture_output=True, text=True)
        assert (done.returncode, "grants" in done.stdout) == (int("fails" in line), True), done


def test_the_reference_has_every_option_setting_member_and_signal():
    names = [
        *inspect.signature(django_redislock.distributed_lock).parameters,
        *conf.DEFAULTS,
        *dir(django_redislock.Lock),
        *dir(django_redislock.Lease),
        *(name for name, value in vars(signals).items() if isinstance(value, Signal)),
    ]
    code = " ".join(re.findall("`(.*?)`", (DOCS / "reference.md").read_text()))
    assert {name for name in names if name[0] != "_"} <= set(re.findall(r"\w+", code))


def test_the_protocols_words_stay_off_the_users_pages():
    words = r"\b(roll.call|tickets?|registry|rests|epochs?|in doubt)\b"
    for page in set(PAGES) - set(INTERNALS):
        assert not re.findall(words, page.read_text()), page
