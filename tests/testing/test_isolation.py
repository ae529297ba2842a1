"""Each of a project's tests starts with no fake locks, whatever runs it."""

import os
import subprocess
import sys

import pytest

from ..support.children import ROOT

IN_SETTINGS = 'REDISLOCK = {"default": {"BACKEND": "django_redislock.testing.FakeBackend"}}'

JOB = """
from django.test import SimpleTestCase
from django_redislock import distributed_lock, list_locks

leaked = []

def check(*expected):
    assert [lock.name for lock in list_locks()] == list(expected)
    assert distributed_lock("job", on_busy="skip", min_hold=300)(lambda: "ran")() == "ran"
    leaked.append(distributed_lock("leaked", wait=0).acquire())
"""

CLASS = """
class Jobs(SimpleTestCase):
    def test_one(self): check()
    def test_two(self): check()
"""

DECORATED = f"""
from django_redislock.testing import fake_locks

@fake_locks(WAIT=0){CLASS}"""

FUNCTIONS = """
def test_one(): check()
def test_two(): check()
"""

HELD_FOR_THE_CLASS = """
from django_redislock.testing import held_elsewhere

class Jobs(SimpleTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.held = held_elsewhere("held")
        cls.held.__enter__()

    @classmethod
    def tearDownClass(cls):
        cls.held.__exit__(None, None, None)
        assert not distributed_lock("held").locked()

    def test_one(self): check("held")
    def test_two(self): check("held")
"""

RUNNERS = {"django": (["django", "test"], "Ran 2 tests"), "pytest": (["pytest", "-q"], "2 passed")}


@pytest.mark.parametrize(
    ("runner", "setting", "tests"),
    [
        pytest.param("django", "", DECORATED, id="django-decorated"),
        pytest.param("django", IN_SETTINGS, CLASS, id="django-settings"),
        pytest.param("django", IN_SETTINGS, HELD_FOR_THE_CLASS, id="django-held_elsewhere"),
        pytest.param("pytest", IN_SETTINGS, FUNCTIONS, id="pytest-settings"),
        pytest.param("pytest", "", DECORATED, id="pytest-decorated", marks=pytest.mark.slow),
    ],
)
def test_no_lock_is_left_for_the_next_test(tmp_path, runner, setting, tests):
    (tmp_path / "settings.py").write_text(f"SECRET_KEY = 'tests'\n{setting}")
    (tmp_path / "test_jobs.py").write_text(JOB + tests)
    command, summary = RUNNERS[runner]
    run = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=tmp_path,
        env={"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": os.fspath(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (run.returncode, summary in run.stdout) == (0, True), run.stdout
