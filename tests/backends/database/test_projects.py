"""`DatabaseBackend` in a fresh project: with its one setting, and under its test runners."""

import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from django_redislock.conf import DATABASE_BACKEND

from ...support.children import ROOT
from ...support.databases import shared, stores
from ...support.postgres import connect
from ...support.servers import free_port
from ...support.waiting import wait_until

pytestmark = pytest.mark.slow

SETTINGS = f"""
INSTALLED_APPS += ["django_redislock"]
REDISLOCK = {{"default": {{"BACKEND": "{DATABASE_BACKEND}"}}}}
"""

VIEWS = """
import pathlib, time
from django.http import HttpResponse
from django_redislock import distributed_lock

@distributed_lock("report", wait=0)
def report(request):
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return HttpResponse("done")

urlpatterns += [path("report", report)]
"""

LOG_IN = """
from django.contrib.auth.models import User
from django.test import Client
client = Client()
client.force_login(User.objects.create_superuser("admin"))
print(client.cookies["sessionid"].value)
"""

TESTS = """
import threading
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django_redislock import LockBusy, distributed_lock, list_locks

leaked = []

class Checks:
    def check(self):
        assert list_locks() == []
        with distributed_lock("nightly", wait=0, min_hold=600):
            pass
        leaked.append(distributed_lock("leaked", wait=0).acquire())
        names = []
        thread = threading.Thread(target=lambda: names.extend(x.name for x in list_locks()))
        thread.start(), thread.join()
        assert names == ["leaked", "nightly"]

    test_once = test_again = check

class InATransaction(Checks, TestCase): pass
class WithCommits(Checks, TransactionTestCase): pass
class WithoutADatabase(Checks, SimpleTestCase): pass

def test_marked(db): Checks().check()
def test_unmarked(): Checks().check()
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self._how = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
        del self._how["env"]["DJANGO_SETTINGS_MODULE"]
        self.run("-m", "django", "startproject", "fresh", ".")
        self.add("fresh/settings.py", SETTINGS)

    def add(self, path, text):
        with Path(self.folder, path).open("a") as file:
            file.write(text)

    def start(self, *args):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([sys.executable, *args], **output, **self._how)

    def run(self, *args, status=0):
        program = self.start(*args)
        output = program.communicate()[0]
        assert program.returncode == status, output
        return output


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_runserver_and_a_command_exclude_each_other(project, cleanup, threads):
    def get(path):
        request = urllib.request.Request(f"http://{address}/{path}", headers={"Cookie": cookie})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as page:
                return page.read().decode()
        except urllib.error.URLError:
            return None

    project.add("fresh/urls.py", VIEWS)
    project.run("manage.py", "migrate")
    cookie = "sessionid=" + project.run("manage.py", "shell", "-c", LOG_IN).split()[-1]
    address = f"127.0.0.1:{free_port()}"
    server = cleanup.enter_context(project.start("manage.py", "runserver", "--noreload", address))
    cleanup.callback(server.kill)
    wait_until(lambda: get("admin/"), 60, pause=0.1)

    response = threads.submit(get, "report")
    wait_until((project.folder / "began").exists)
    command = ("manage.py", "redislock", "run", "--wait", "0", "report", "--", "echo", "ran")
    assert "held by GET fresh.urls.report" in project.run(*command, status=75)
    assert "fresh.urls.report" in get("admin/django_redislock/lock/")
    (project.folder / "go").touch()
    assert response.result() == "done"
    assert project.run(*command) == "ran\n"


DJANGO = ("manage.py", "test", "--noinput")
PYTEST = ("-m", "pytest", "--ds", "fresh.settings", "-p", "no:cacheprovider", "tests.py")


@pytest.mark.parametrize("kind", stores("sqlite", "postgresql"))
@pytest.mark.parametrize(
    "runner",
    [DJANGO, (*DJANGO, "--parallel", "2"), PYTEST, (*PYTEST, "-n", "2")],
    ids=["django", "django-parallel", "pytest", "pytest-parallel"],
)
def test_each_of_a_projects_tests_starts_with_no_locks(
    project, request, kind, runner, django_db_blocker
):
    if kind == "postgresql":
        with django_db_blocker.unblock():
            entry = shared(kind, request.config)
        project.add("fresh/settings.py", f"DATABASES = {{'default': {entry | {'NAME': 'real'}}}}\n")
    project.add("tests.py", TESTS)
    output = project.run(*runner)
    assert "8 passed" in output or "Ran 6 tests" in output
    assert list(project.folder.glob("*.locks")) == []
    if kind == "postgresql":
        with connect(entry["PORT"]) as admin:
            left = admin.execute("SELECT datname FROM pg_database WHERE datname LIKE 'test%'")
            assert left.fetchall() == []
