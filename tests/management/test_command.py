"""`manage.py redislock`: list, show, release and beat."""

import json
import signal
import subprocess

import pytest
from django.core.cache import cache
from django.core.management import CommandError

from django_redislock import distributed_lock, get_lock, list_locks
from django_redislock.backends import get_backend
from django_redislock.management.parser import age
from django_redislock.operations.display import duration
from django_redislock.operations.names import spell

from ..support import jobs
from ..support.children import program_environment
from ..support.locks import waiters
from ..support.operations import (
    COMMAND,
    ODD_NAMES,
    fill_cache,
    let_go,
    on_key,
    redislock,
    set_foreign_keys,
)
from ..support.waiting import wait_until


def manage(*words, answer="", **more_settings):
    environment = program_environment(**more_settings)
    return subprocess.run(
        [*COMMAND, *words], input=answer, env=environment, capture_output=True, text=True
    )


def listed(*words):
    return [lock["name"] for lock in json.loads(redislock("list", "--json", *words))]


def backdate_renewal(name, holder_id, seconds):
    """A lease that is short enough to wait for half of could end before it is listed."""
    topology = get_backend().topology
    shard, field = topology.shard_for(name), f"ticket {holder_id}"
    command = topology.server_for(shard).command
    *before, renewed, after = command("HGET", shard.prefix, field).split(b" ", 6)
    record = b" ".join([*before, b"%d" % (int(renewed) - seconds * 1000), after])
    command("HSET", shard.prefix, field, record)


def test_stuck_reports_exactly_the_four_kinds(deployment, settings, holder):
    settings.REDISLOCK = {"default": {"STUCK_AFTER": 1}}
    holder("healthy", max_hold=600)
    holder("killed", ttl=600, max_hold=600).kill()
    holder("overlong")
    set_foreign_keys("foreign")
    stopped = holder("stopped", ttl=600, max_hold=600)
    stopped.freeze()
    backdate_renewal("stopped", stopped.id, 301)
    wait_until(lambda: get_lock("killed").stuck and get_lock("overlong").stuck)
    found = json.loads(redislock("list", "--stuck", "--json"))
    reasons = {lock["name"]: lock["stuck"] for lock in found}
    assert reasons.pop("stopped").startswith("its holder stopped renewing ")
    assert reasons == {
        "foreign": "it has no expiry",
        "killed": "its process is gone",
        "overlong": "it has been held longer than 1 s",
    }


def test_the_bare_command_prints_a_table_with_stuck_locks_first(server, take):
    with distributed_lock("nightly", min_hold=600):
        pass
    for _ in range(7):
        take("readers", shared=True)
    take("permits", limit=3)
    set_foreign_keys("zombie")
    result = manage()
    head, *rows = result.stdout.splitlines()
    assert (result.returncode, result.stderr) == (0, "")
    assert head.split() == ["NAME", "MODE", "HOLDER", "HELD", "EXPIRES", "WAITERS", "STATE"]
    assert [row.split()[0] for row in rows] == [
        "zombie",
        "nightly",
        "permits",
        *["readers"] * 5,
        "and",
    ]
    assert rows[0][head.index("STATE") :] == "stuck: it has no expiry"
    assert rows[1][head.index("STATE") :] == "kept by min_hold"
    assert "semaphore (3)" in rows[2]
    assert rows[-1].strip() == "and 2 more"


def test_json_has_the_documented_fields(server, take):
    lease = take("a")
    on_key("b", "SET", "token", "EX", 100)
    ours, theirs = json.loads(redislock("--json"))
    assert list(ours) == ["name", "mode", "waiters", "stuck", "holders"]
    [one], [other] = ours["holders"], theirs["holders"]
    assert " ".join(one) == "id host pid label held_for expires_in fence in_transit_for"
    assert (one["id"], one["fence"], ours["waiters"]) == (lease.id, lease.fence, 0)
    assert [field for field, value in other.items() if value is not None] == ["id", "expires_in"]


def test_filters_and_aliases(deployment, settings, take, holder):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": "jobs:"}}
    take("order:1")
    take("report", using="jobs")
    child = holder("order:2")
    holder("other")
    assert listed("order:*") == ["order:1", "order:2"]
    assert listed("--holder", str(child.pid)) == listed("--holder", child.id) == ["order:2"]
    assert listed("--holder", child.id[:10]) == []
    assert listed("--holder", "JOBS.hold") == ["order:2", "other"]
    assert listed("--using", "jobs") == ["report"]
    assert redislock("list", "--stuck") == "No locks are stuck.\n"
    assert redislock("list", "nothing") == "No locks match.\n"
    assert "jobs" in redislock("--using", "jobs", "show", "report")
    assert "Released report" in redislock("release", "report", "--noinput", "--using", "jobs")


@pytest.mark.slow
def test_check_exits_with_1_only_if_a_lock_is_stuck(server, take):
    take("a")
    assert manage("list", "--check").returncode == 0
    set_foreign_keys("b")
    result = manage("--check", "--json", "--settings", "tests.settings")
    assert (result.returncode, len(json.loads(result.stdout))) == (1, 2)


@pytest.mark.slow
def test_watch_follows_changes_and_outages_until_ctrl_c(proxy, server, cleanup):
    words = [*COMMAND, "list", "--watch", "--interval", "0.1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    watch = cleanup.enter_context(subprocess.Popen(words, env=program_environment(), **pipes))
    cleanup.callback(watch.kill)

    def prints(text):
        return any(text in line for line in watch.stdout)

    assert prints("No locks are held.")
    proxy.cut()
    assert prints("can't be reached")
    server.client.set("lock:new", "token")
    proxy.mend()
    assert prints("stuck: it has no expiry")
    watch.send_signal(signal.SIGINT)
    assert not prints("Traceback")
    assert watch.wait() == 130


@pytest.mark.slow
def test_show_prints_holders_and_waiters_in_order(deployment, take, spawn):
    lease = take("a", max_hold=90)
    queued = []
    for _ in range(2):
        queued.append(spawn(jobs.hold, "a", {"wait": 60}))
        wait_until(lambda: waiters() == len(queued))
    text = redislock("show", "a")
    for fact in (lease.id, str(lease.fence), "Last renewal", "1m 30s", "Waiters: 2"):
        assert fact in text
    assert text.index(f"(pid {queued[0].pid})") < text.index(f"(pid {queued[1].pid})")


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_odd_names_are_shown_as_text_and_can_be_released(any_backend, take, name):
    for spelling in (name, spell(name)):
        lease, bystander = take(name), take("order:1b2")
        for words in (["list"], ["show", "--", spelling], ["release", "--noinput", "--", spelling]):
            text = redislock(*words)
            assert spell(name) in text
            assert text.replace("\n", "").isprintable()
        assert (let_go(lease), let_go(bystander)) == ("lost", "released")


@pytest.mark.slow
def test_release_shows_and_asks_first(server, holder):
    child = holder("a")
    assert "dry run" in redislock("release", "a", "--dry-run")
    for answer in ("n\n", ""):
        result = manage("release", "a", answer=answer)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        assert f"(pid {child.pid})" in result.stdout
        assert get_lock("a")
    result = manage("release", "a", answer="y\n")
    assert result.returncode == 0
    assert "Lock 'a' was taken from" in result.stderr
    child.send()
    assert child.recv() == "lost"


def test_release_spares_a_holder_that_came_while_it_asked(server, holder, monkeypatch):
    children = [holder("a")]

    def answer_slowly(prompt):
        children[0].send()
        children.append(holder("a"))
        return "yes"

    monkeypatch.setattr("builtins.input", answer_slowly)
    with pytest.raises(CommandError, match="the holder that was shown has left"):
        redislock("release", "a")
    children[1].send()
    assert children[1].recv() == "released"


def test_release_of_one_holder(any_backend, take, forced):
    first, second = take("a", limit=2), take("a", limit=2)
    redislock("release", "a", "--holder", second.id, "--noinput")
    with pytest.raises(CommandError, match="does not hold 'a'"):
        redislock("release", "a", "--holder", second.id, "--noinput")
    assert (let_go(first), let_go(second)) == ("released", "lost")
    assert [bool(sent["by"]) for sent in forced] == [True]


def test_release_stuck_frees_only_stuck_holders(deployment, take, holder):
    reader, healthy = take("readers", shared=True), take("healthy")
    holder("readers", shared=True, ttl=600).kill()
    text = redislock("release", "--stuck", "--noinput")
    assert (text.count("Released "), text.count("It is still held by")) == (1, 1)
    assert [[one.id for one in lock.holders] for lock in list_locks()] == [
        [healthy.id],
        [reader.id],
    ]
    assert redislock("release", "--stuck") == "Nothing is stuck.\n"


def test_release_stuck_leaves_cache_entries_and_other_programs_locks(server, settings, holder):
    settings.REDISLOCK = {"default": {}, "old": {"KEY_PREFIX": ":1:"}}
    cache.set_many({"prices": 1, "stock": 2}, timeout=None)
    set_foreign_keys("theirs")
    holder("dead", ttl=600).kill()

    text = redislock("release", "--stuck", "--noinput", "--using", "old")
    assert cache.get_many(["prices", "stock"]) == {"prices": 1, "stock": 2}
    assert "2 foreign keys are left alone" in text
    text = redislock("release", "--stuck", "--noinput")
    assert listed() == ["theirs"]
    assert "1 foreign key is left alone" in text
    assert "Released dead" in text


@pytest.mark.parametrize("more", [[], ["--stuck"]])
def test_a_foreign_key_goes_when_it_is_named(deployment, more):
    set_foreign_keys("theirs")
    assert "same value can't be told apart" in redislock("release", "theirs", "--noinput", *more)
    assert not on_key("theirs", "EXISTS")


def test_a_quick_list_does_not_search_all_of_a_large_cache(server, take):
    take("a")
    fill_cache(server, ":1:page", 120_000)
    server.client.config_resetstat()
    assert listed("--quick") == ["a"]
    assert server.client.info("commandstats")["cmdstat_scan"]["calls"] <= 50


def test_a_resting_lock_can_be_released(any_backend):
    with distributed_lock("a", min_hold=600):
        pass
    assert "kept by min_hold" in redislock("release", "a", "--noinput")
    assert get_lock("a") is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", "no\nsuch"], "No lock named 'no\\\\nsuch'"),
        (["release", "a"], "No lock named 'a'"),
        (["release"], "Give a lock's NAME"),
        (["release", "--stuck", "--holder", "x"], "Give a lock's NAME"),
        (["relase", "a"], "invalid choice: 'relase'"),
        (["--using", "nope"], "REDISLOCK has no alias 'nope'"),
        (["history", "--since", "yesterday"], "'yesterday' is not an age such as"),
        (["contention", "--since=-1h"], "'-1h' is not an age"),
        (["list", "--watch", "--check"], "not allowed with"),
        (["list", "--watch", "--interval", "0"], "--interval must be at least"),
        (["run", "a", "true"], "Give the program after `--`"),
        (["run", "a", "--ttl", "soon", "--", "true"], "ttl must be a number"),
        (["run", "", "--", "true"], "name is empty"),
    ],
)
def test_mistakes_are_explained(words, message):
    with pytest.raises(CommandError, match=message):
        redislock(*words)


@pytest.mark.slow
@pytest.mark.versions
def test_a_bad_option_gives_one_line():
    result = manage("list", "--bad\noption")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize(
    "words",
    [
        "list",
        "show a",
        "history",
        "contention",
        "release --stuck",
        "run a -- true",
        "doctor",
        "beat",
    ],
)
@pytest.mark.slow
def test_redis_down_gives_one_line(server, words):
    server.kill()
    result = manage(*words.split())
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (69, "")
    assert f"127.0.0.1:{server.port} can't be reached" in line


def test_it_works_in_a_project_with_nothing_else_installed(server, take):
    take("a")
    alone = {"INSTALLED_APPS": ["django_redislock"], "DATABASES": {}, "MIDDLEWARE": []}
    assert "exclusive" in manage("show", "a", **alone).stdout


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "-"), (0.04, "0.0s"), (59.9, "59s"), (61, "1m 1s"), (7260, "2h 1m"), (90000, "1d 1h")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_ages_as_people_type_them():
    typed = ["90", "90s", "1.5m", "1m30s", "1m 30", " 12H", "7d", "1w"]
    assert [age(text) for text in typed] == [90] * 5 + [43_200, 604_800, 604_800]
