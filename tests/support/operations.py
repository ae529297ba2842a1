"""What the tests of the command and the admin share."""

import io
import json
import secrets
import sys
import time

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import call_command

from django_redislock import LockLost
from django_redislock.backends import get_backend
from django_redislock.history.events import Event, encode, utc
from django_redislock.history.store import HOUR, Tally, hour_of

ODD_NAMES = [
    '<img src=x onerror="document.title=1">&amp;',
    "\x1b[2J\x1b]0;title\x07red",
    "order:*[a-z]?",
    "../a/b//c?d=e#f%2F",
    "two\r\nlines\n",
    " back\\slash\t",
    "nul\x00 and not utf-8 \udcff",
    "-żółć \u202e🔒",
]

# For the fixture `deployment`. Tests that share servers go to one worker, which starts them once.
SENTINEL, CLUSTER = (
    pytest.param(kind, marks=[pytest.mark.slow, pytest.mark.xdist_group(f"shared {kind}")])
    for kind in ("sentinel", "cluster")
)

COMMAND = [sys.executable, "-m", "django", "redislock"]
LOCKS = "/admin/django_redislock/lock/"
PASSWORD = "for the tests"


def redislock(*words):
    """Run the command in this process, and return what it printed."""
    out = io.StringIO()
    call_command("redislock", *words, stdout=out)
    return out.getvalue()


def redislock_json(*words):
    return json.loads(redislock(*words, "--json"))


def on_key(name, command, *args):
    """Send a command about a lock's key to the server that has it, as another program would."""
    topology = get_backend().topology
    shard = topology.shard_for(name)
    return topology.server_for(shard).command(command, shard.key(name), *args)


def set_foreign_keys(*names):
    for name in names:
        on_key(name, "SET", "token")


def let_go(lease):
    try:
        lease.release()
    except LockLost:
        return "lost"
    return "released"


def make_staff(username, *permissions):
    user = User.objects.create_user(username, password=PASSWORD, is_staff=True)
    ours = Permission.objects.filter(content_type__app_label="django_redislock")
    user.user_permissions.set([ours.get(codename=name) for name in permissions])
    return user


def fill_cache(server, prefix, count=60_000):
    """By default, more keys than a quick search looks at."""
    server.client.mset({f"{prefix}:{number}": 1 for number in range(count)})


def record_a_storm(name, hours_ago, using="default"):
    """Real events are never backdated, so this writes to the store itself."""
    store = get_backend(using).history.store
    then = time.time() - hours_ago * HOUR
    event = Event(utc(then), "timeout", name, "web-1", 7, "checkout", key=f"for {name}", seconds=10)
    store.add_events(event.kind, {secrets.token_hex(16): encode(event)})
    store.add_tallies("key", [Tally(hour_of(then), event.key, turned_away=500)])
    store.add_tallies("name", [Tally(hour_of(then), event.key, turned_away=500, name=name)])
