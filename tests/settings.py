"""Settings for the tests, and for the programs that they start.

No server is named here: the fixtures start their own. A started program gets its
settings as JSON in LOCK_TEST_SETTINGS.
"""

import atexit
import gc
import json
import os

import pymysql

pymysql.install_as_MySQLdb()  # it needs no compiler

if "LOCK_TEST_SETTINGS" in os.environ:
    # Tests start hundreds of programs, which would each spend a third of their time on collections.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["testserver", "localhost", "127.0.0.1"]
USE_TZ = True
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_beat",
    "django_redislock",
    "tests.app",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_redislock.middleware.LockMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
REDISLOCK = {"default": {"BACKEND": "django_redislock.testing.FakeBackend"}}
LOCK_DATABASE = None  # the entry of the alias "locks", for tests of DatabaseBackend

globals().update(json.loads(os.environ.get("LOCK_TEST_SETTINGS", "{}")))
if LOCK_DATABASE:
    DATABASES["locks"] = LOCK_DATABASE
