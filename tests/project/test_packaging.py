"""The package works once it is installed, far from the checkout."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from importlib.metadata import distributions
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest

from django_redislock import get_lock

from ..support.children import ROOT
from ..support.manual import README, examples
from ..support.servers import free_port, require
from ..support.waiting import wait_until

PROGRAM = """
import sys
import django, redis
from django.conf import settings
import django_redislock

cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": sys.argv[1]}
settings.configure(INSTALLED_APPS=["django_redislock"], CACHES={"default": cache})
django.setup()
client = redis.Redis.from_url(sys.argv[1])
with django_redislock.distributed_lock("a") as lease:
    assert client.get("lock:a") == lease.id.encode()
assert not client.exists("lock:a")
assert not {"celery", "fakeredis", "pytest", "rest_framework"} & set(sys.modules)
print(django_redislock.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_under(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.fixture
def source(tmp_path):
    """A copy, so that the build leaves nothing in the checkout and finds nothing stale."""
    source = tmp_path / "source"
    for folder in ("django_redislock", "example_project", "tests"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    return source


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = [require(shutil.which("git"), "git"), "-c", "user.name=tests", "-c", "user.email="]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("package", "with_redis"),
    [(wheel, True), pytest.param(git_url, False, marks=pytest.mark.slow)],
)
def test_an_installed_copy_is_complete_and_the_readme_gets_it_working(
    package, with_redis, source, server, tmp_path, monkeypatch, cleanup
):
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):  # as set inside a git hook
        monkeypatch.delenv(name, raising=False)
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package(source))

    assert files_under(site / "django_redislock") == files_under(source / "django_redislock")
    assert [path.name for path in site.iterdir() if not path.suffix] == ["django_redislock"]
    (installed,) = distributions(path=[str(site)])
    always = [line.partition(">")[0] for line in installed.requires if "extra" not in line]
    assert always == ["Django", "django-redis", "redis"]

    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    imported = run(sys.executable, "-c", PROGRAM, server.url, cwd=tmp_path)
    assert imported.startswith(str(site))

    project = paste_the_readme(tmp_path, server.url if with_redis else None)
    address = type_the_readmes_commands(project, cleanup)
    use_the_site(address)
    assert bool(get_lock("restock")) == with_redis


def paste_the_readme(folder, redis_url):
    """Into a new project. Each example's first line names its file."""
    run(sys.executable, "-m", "django", "startproject", "mysite", cwd=folder)
    project = folder / "mysite"
    [startapp] = re.findall(r"`python (manage.py startapp \w+)`", README.read_text())
    run(sys.executable, *startapp.split(), cwd=project)
    for example in examples(README):
        if not redis_url:
            example = re.sub(r"^CACHES = .*", "", example, flags=re.M | re.S)
        elif "DatabaseBackend" in example:
            continue
        path = project / example.splitlines()[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(example.replace("redis://localhost:6379/0", str(redis_url)))
    return project


def type_the_readmes_commands(project, cleanup):
    [typed, _] = examples(README, "A command, and the admin", "console")
    migrate, createsuperuser, restock, listing, runserver = (
        [sys.executable, *shlex.split(line.removesuffix("&"))[1:]] for line in typed.splitlines()
    )

    def start(*command):
        process = cleanup.enter_context(subprocess.Popen(command, cwd=project))
        cleanup.callback(process.kill)
        return process

    run(*migrate, cwd=project)
    answers = {"USERNAME": "ada", "EMAIL": "ada@example.com", "PASSWORD": "for the tests"}
    answers = {f"DJANGO_SUPERUSER_{field}": value for field, value in answers.items()}
    run(*createsuperuser, "--noinput", cwd=project, env={**os.environ, **answers})
    address = f"127.0.0.1:{free_port()}"
    start(*runserver, address, "--noreload")

    first = start(*restock)
    wait_until(lambda: f"pid {first.pid}" in run(*listing, cwd=project), 60)
    second = subprocess.run(restock, cwd=project, capture_output=True, text=True, check=True)
    assert f"pid {first.pid}" in second.stderr
    return f"http://{address}"


def use_the_site(address):
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )

    def visit(path, **form):
        try:
            response = browser.open(address + path, urlencode(form).encode() or None, timeout=30)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def login_page():
        with contextlib.suppress(OSError):
            return visit("/admin/login/")[1]

    page = wait_until(login_page, 60, pause=0.05)
    assert "Thank you" not in visit("/checkout/")[1]
    [token] = re.findall(r'name="csrfmiddlewaretoken" value="(\w+)"', page)
    form = {"username": "ada", "password": "for the tests", "csrfmiddlewaretoken": token}
    _, index = visit("/admin/login/?next=/admin/", **form)

    [locks] = re.findall(r'href="([^"]+)">Locks<', index)
    status, page = visit(locks)
    assert (status, "command restock" in page) == (200, True)
    ours = re.findall(r'"(/static/django_redislock/[^"]+)"', page)
    assert {visit(path)[0] for path in ours} == {200}

    assert visit("/checkout/") == (200, "Thank you")
    [token] = re.findall(r'name="csrfmiddlewaretoken" value="(\w+)"', page)[:1]
    for _ in range(2):  # as when a form is corrected
        assert visit("/checkout/", csrfmiddlewaretoken=token) == (200, "Thank you")
