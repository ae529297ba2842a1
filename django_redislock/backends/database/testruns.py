"""What the backend asks about a project's tests. Django has no public way to either answer."""

from __future__ import annotations

import sys
from typing import Any

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections


def is_test_run() -> bool:
    """Whether `setup_test_environment()` has been called, as every runner does."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def is_off_limits(alias: str) -> bool:
    """Whether this test may not use that database. It may then be the real one, or not exist."""
    probe: Any = connections.create_connection(alias)
    probe.connect = lambda: None
    try:
        probe.ensure_connection()  # which runners replace with a refusal
    except SynchronousOnlyOperation:  # from the real one, on an event loop
        return False
    except (AssertionError, RuntimeError):  # Django's, and pytest-django's
        return True
    return False
