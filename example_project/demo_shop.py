"""The shop, set up for one run of a demo."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import django
from demo_redis import redis_url
from django.core.management import call_command


@contextlib.contextmanager
def temporary_shop() -> Iterator[str]:
    """Set Django up on a new database, for child processes too. Gives the URL of its Redis."""
    with redis_url() as url, tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            DJANGO_SETTINGS_MODULE="config.settings",
            REDIS_URL=url,
            SHOP_DATABASE=os.path.join(folder, "shop.sqlite3"),
        )
        django.setup()
        call_command("migrate", verbosity=0)
        yield url
