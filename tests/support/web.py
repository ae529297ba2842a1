"""Calling views through Django's real handlers, which the test client replaces."""

import asyncio

from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.test import RequestFactory
from django.urls import path

from django_redislock import list_locks


def taken():
    """The names held in Redis. Trying a lock won't do: a transaction may take it again."""
    return [lock.name for lock in list_locks()]


def route(settings, view, pattern=""):
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": [path(pattern, view)]})


def with_middleware(*paths):
    return [*settings.MIDDLEWARE, *paths]


def wsgi_get(url="/"):
    """Returns the response, which a server would iterate and then close."""
    return WSGIHandler()(RequestFactory().get(url).environ, lambda status, headers: None)


class AsgiCall:
    """One GET, running as a task. `on_send` is awaited with each message of the response."""

    def __init__(self, url="/", on_send=None):
        self.sent = []
        self._on_send = on_send
        self._inbox = asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": url, "server": ("testserver", 80)}
        self.task = asyncio.create_task(ASGIHandler()(scope, self._inbox.get, self._send))

    async def _send(self, message):
        self.sent.append(message)
        if self._on_send:
            await self._on_send(message)

    def disconnect(self):
        self._inbox.put_nowait({"type": "http.disconnect"})

    @property
    def status(self):
        return self.sent[0]["status"]

    @property
    def body(self):
        return b"".join(message.get("body", b"") for message in self.sent)
