"""What counts as stuck, and how each state is shown, for locks that are made by hand."""

import json
import math

import pytest

from django_redislock import HolderInfo, LockInfo, get_lock
from django_redislock.backends import get_backend
from django_redislock.contract.info import FoundNames
from django_redislock.operations import diagnosis

from ..support.databases import stores
from ..support.operations import LOCKS, make_staff, redislock, redislock_json
from ..support.waiting import wait_until

HEALTHY = {"host": "web-1", "pid": 7, "label": "checkout", "ttl": 30, "expires_in": 25}
HANDED_OVER = {"in_transit": True, "alive": False, "renewed_ago": 95, "held_for": 100}


@pytest.fixture
def held_by(monkeypatch):
    """The backend reports the lock "a", with a holder for each set of facts."""

    def held_by(*facts):
        holders = tuple(HolderInfo(f"id-{n}", **HEALTHY | one) for n, one in enumerate(facts))
        lock = LockInfo("a", "default", "shared", None, holders, 0, ())
        backend = type(get_backend())
        monkeypatch.setattr(backend, "find_names", lambda *args: FoundNames(["a"], True))
        monkeypatch.setattr(backend, "inspect", lambda self, names: [lock])

    return held_by


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"held_for": 601}, "it has been held longer than 600 s"),
        ({"held_for": 601, "stuck_after": 700}, None),
        ({"held_for": 11, "stuck_after": 10}, "it has been held longer than 10 s"),
        ({"held_for": 11, "stuck_after": 10, "max_hold": 60}, "it has been held longer than 10 s"),
        ({"held_for": 61, "stuck_after": 70, "max_hold": 60}, None),
        ({"held_for": 1e9, "stuck_after": math.inf}, None),
        ({"renewed_ago": 20, "stuck_after": math.inf}, "its holder stopped renewing 20 s ago"),
        ({"renewed_ago": 2, "alive": False, "stuck_after": math.inf}, "its process is gone"),
        ({"renewed_ago": 26, "ttl": 600, "silent_for": 26}, "its process has been silent for 26 s"),
        ({"renewed_ago": 150, "ttl": 600, "silent_for": 20}, None),
        (HANDED_OVER | {"alive": None, "silent_for": 95}, None),
        (HANDED_OVER, None),
        (HANDED_OVER | {"held_for": 601}, None),
        (HANDED_OVER | {"stuck_after": 98}, None),
        (
            HANDED_OVER | {"stuck_after": 60},
            "it has been in transit longer than 60 s, and no task has resumed it",
        ),
    ],
)
def test_why_a_lock_is_stuck(held_by, facts, reason):
    held_by(facts)
    assert get_lock("a").stuck == reason


@pytest.mark.slow
@pytest.mark.parametrize("store", stores("sqlite", "postgresql"))
def test_a_dead_holder_on_a_database_is_stuck_long_before_its_renewal(
    store, use_database, holder, monkeypatch
):
    monkeypatch.setattr(diagnosis, "_LONGEST_SILENCE", 4)
    use_database(store)
    holder("alive", ttl=600)
    holder("dead", ttl=600).kill()
    reason = wait_until(lambda: get_lock("dead").stuck, pause=0.2)
    assert reason.startswith("its process has been silent for")
    assert [lock["name"] for lock in redislock_json("--stuck")] == ["dead"]


def test_a_leader_is_spared_by_a_bulk_release(held_by):
    held_by({"held_for": 1e6, "stuck_after": math.inf})
    assert redislock("release", "--stuck", "--noinput") == "Nothing is stuck.\n"
    assert "Stuck after never" in " ".join(redislock("show", "a").split())


def test_the_command_shows_a_lock_in_transit(held_by):
    held_by(HANDED_OVER)
    row = redislock("list").splitlines()[1]
    assert "checkout on web-1 (pid 7)" in row
    assert row.endswith("in transit for 1m 35s")
    assert "Handed over 1m 35s ago" in " ".join(redislock("show", "a").split())
    assert json.loads(redislock("--json"))[0]["holders"][0]["in_transit_for"] == 95


@pytest.mark.django_db
def test_the_admin_shows_a_lock_in_transit(held_by, client):
    client.force_login(make_staff("viewer", "view_lock"))
    held_by(HANDED_OVER)
    page = client.get(LOCKS).text
    assert "In transit for 1m 35s" in page
    assert "checkout on web-1 (pid 7)" in page
    held_by(HANDED_OVER, {})
    assert "Held, with 1 in transit" in client.get(LOCKS).text
