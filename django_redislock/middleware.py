"""Answers for views whose lock can't be had. They reveal neither names nor holders."""

from __future__ import annotations

import logging
import math

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.cache import add_never_cache_headers
from django.utils.deprecation import MiddlewareMixin
from django.utils.translation import gettext as _

from .exceptions import LockBusy, LockUnavailable

logger = logging.getLogger("django_redislock")


class LockMiddleware(MiddlewareMixin):
    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, LockBusy):
            response = _answer(request, 409, _("This is busy at the moment. Try again shortly."))
            # A running holder's expiry says nothing about when it will finish.
            holder = error.holder
            rest = holder.expires_in if holder and holder.resting else None
            response["Retry-After"] = math.ceil(rest or 1)
            return response
        if isinstance(error, LockUnavailable):
            logger.error("%s", error)
            return _answer(request, 503, _("The service is unavailable. Try again later."))
        return None


def _answer(request: HttpRequest, status: int, message: str) -> HttpResponse:
    response: HttpResponse
    if request.get_preferred_type(["text/plain", "application/json"]) == "application/json":
        response = JsonResponse({"detail": message}, status=status)
    else:
        response = HttpResponse(message, status=status, content_type="text/plain; charset=utf-8")
    add_never_cache_headers(response)
    return response
