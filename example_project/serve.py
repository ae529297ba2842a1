"""Start the shop with live and stuck locks, and a day's history, to look at in the admin."""

import secrets
import shlex
import signal
import socket
import sys
from pathlib import Path

from demo_history import record_a_day
from demo_locks import some_locks
from demo_shop import temporary_shop
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.urls import reverse

HOST = "127.0.0.1"


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    with temporary_shop() as url:
        password = secrets.token_urlsafe(9)
        get_user_model().objects.create_superuser("admin", password=password)
        with some_locks(url):
            record_a_day()
            address = f"{HOST}:{free_port()}"
            manage = shlex.join([sys.executable, str(Path(__file__).with_name("manage.py"))])
            # A URL with a password is the user's own, and must not be printed.
            variable = "" if "@" in url else f"REDIS_URL={shlex.quote(url)} "
            print(
                f"\nOpen http://{address}{reverse('admin:django_redislock_lock_changelist')}\n"
                f"and log in as admin with the password {password}\n\n"
                "Or, in another terminal:\n"
                f"  {variable}{manage} redislock\n",
                flush=True,
            )
            call_command("runserver", address, use_reloader=False)


def free_port() -> int:
    """Django's usual one if possible."""
    try:
        probe = socket.create_server((HOST, 8000))
    except OSError:
        probe = socket.create_server((HOST, 0))
    with probe:
        return int(probe.getsockname()[1])


if __name__ == "__main__":
    main()
