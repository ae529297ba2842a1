"""The admin's pages, through Django's test client."""

import io
import json
import re
import subprocess
import sys
from html import unescape

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.test import Client
from django.urls import path
from django.utils.html import escape

from django_redislock import LockLost, distributed_lock, get_lock, list_locks, resume
from django_redislock.admin import Lock, LockAdmin
from django_redislock.operations.names import spell
from django_redislock.tasks import enqueue_once, unique

from ..support import jobs
from ..support.broker import Queue
from ..support.children import program_environment
from ..support.locks import waiters
from ..support.operations import (
    LOCKS,
    ODD_NAMES,
    fill_cache,
    let_go,
    make_staff,
    on_key,
    set_foreign_keys,
)
from ..support.waiting import wait_until

pytestmark = pytest.mark.django_db

RELEASE = f"{LOCKS}release/"

other_site = admin.AdminSite(name="other")
other_site.register(Lock, LockAdmin)
urlpatterns = [path("ops/", other_site.urls)]


def logged_in(*permissions, **options):
    client = Client(**options)
    client.force_login(make_staff("-".join(("staff", *permissions)), *permissions))
    return client


@pytest.fixture
def operator():
    return logged_in("view_lock", "release_lock")


def values(response, name):
    """The values of the page's form fields with that name."""
    return [unescape(v) for v in re.findall(f'name="{name}" value="([^"]*)"', response.text)]


def links(response):
    return [unescape(url) for url in re.findall(r'href="([^"]*/detail/[^"]*)"', response.text)]


def shown(client, **query):
    return [row.info.name for row in client.get(LOCKS, query).context["cl"].result_list]


def select_all(client, url=LOCKS, **more):
    """Tick every row, and choose the action."""
    return run_action(client, client.get(url), url, **more)


def run_action(client, page, url=LOCKS, **more):
    form = {name: values(page, name) for name in ("_selected_action", "listed")}
    form |= {"action": "release_selected", "index": 0, **more}
    return client.post(url, form, follow=True)


def confirm(client, page, url=RELEASE):
    return client.post(url, {"locks": values(page, "locks"), "confirmed": "yes"}, follow=True)


@pytest.mark.slow
def test_search_filters_and_aliases(deployment, settings, operator, take, holder):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": "jobs:"}}
    take("Order:1")
    take("report", using="jobs", limit=3)
    child = holder("order:2")
    set_foreign_keys("zombie")
    assert shown(operator) == ["zombie", "Order:1", "order:2", "report"]
    assert shown(operator, q="ORDER") == ["Order:1", "order:2"]
    assert shown(operator, q=f"order {child.pid}") == ["order:2"]
    assert shown(operator, q="order:*") == shown(operator, q="*:[12]") == ["Order:1", "order:2"]
    assert shown(operator, q="rder:*") == []
    assert shown(operator, stuck="yes") == ["zombie"]
    assert shown(operator, stuck="no", using="default") == ["Order:1", "order:2"]
    assert shown(operator, using="jobs") == ["report"]
    assert "REDISLOCK has no alias" in operator.get(LOCKS, {"using": "nope"}).text
    assert (
        "1 lock was released" in confirm(operator, select_all(operator, f"{LOCKS}?using=jobs")).text
    )
    assert shown(operator) == ["zombie", "Order:1", "order:2"]


def test_search_finds_a_lock_by_its_waiter(server, operator, take, spawn):
    take("a"), take("b")
    waiter = spawn(jobs.hold, "a", {"wait": 60})
    wait_until(waiters)
    assert shown(operator, q="JOBS.hold") == shown(operator, q=waiter.pid) == ["a"]


@pytest.mark.slow
def test_paging_and_selecting_across_pages(server, operator, take):
    names = [f"{n:04}" for n in range(1050)]
    for name in [*names, "other"]:
        take(name, ttl=600)
    assert shown(operator, p=2) == names[100:200]
    assert shown(operator, p=99) == [*names[1000:], "other"]
    page = select_all(operator, f"{LOCKS}?q=0", select_across=1)
    assert "1050 locks were released" in confirm(operator, page).text
    assert [lock.name for lock in list_locks()] == ["other"]


@pytest.mark.parametrize("across", [0, 1])
def test_selecting_all_leaves_foreign_keys(server, operator, take, across):
    set_foreign_keys("theirs", "data")
    assert "Nothing was released. 2 foreign" in select_all(operator, select_across=across).text
    take("ours")
    page = select_all(operator, select_across=across)
    assert "2 foreign keys are left alone" in page.text
    assert "1 lock was released." in confirm(operator, page).text
    assert [lock.name for lock in list_locks()] == ["data", "theirs"]


@pytest.mark.slow
def test_a_foreign_key_can_be_released_from_its_own_page(deployment, operator):
    set_foreign_keys("theirs")
    [url] = links(operator.get(LOCKS))
    page = operator.post(RELEASE, {"locks": values(operator.get(url), "locks")})
    assert "same value can't be told apart" in unescape(page.text)
    confirm(operator, page)
    assert not on_key("theirs", "EXISTS")


@pytest.mark.slow
def test_a_large_cache_is_searched_whole_only_on_request(server, operator, take):
    take("ours")
    assert "cut short" not in operator.get(LOCKS).text
    fill_cache(server, ":1:page")
    theirs = {f"lock:theirs:{n}": "token" for n in range(90)}
    server.client.mset(theirs)
    page = operator.get(LOCKS, {"q": "rs"})
    assert "ours" in [lock.name for lock in page.context["cl"].locks]
    assert "cut short" in page.text
    [offer] = re.findall(r'href="([^"]*)">Search the whole cache', page.text)
    whole = operator.get(LOCKS + unescape(offer))
    assert (whole.context["cl"].query, whole.context["cl"].result_count) == ("rs", 91)
    assert "cut short" not in whole.text


@pytest.mark.parametrize("order", ["99", "x", "-", "2", "0.-7"])
def test_an_order_that_means_nothing_is_ignored(operator, take, order):
    take("b"), take("a")
    assert shown(operator, o=order) == ["a", "b"]


def test_the_detail_page(server, operator, take, spawn):
    readers = [take("a", shared=True) for _ in range(2)]
    writer = spawn(jobs.hold, "a", {"wait": 60})
    wait_until(waiters)
    [url] = links(operator.get(LOCKS))
    page = operator.get(url)
    for fact in (readers[0].id, str(readers[1].fence), f"(pid {writer.pid})", "Last renewal"):
        assert fact in page.text
    first, _second, _both = values(page, "locks")
    confirm(operator, operator.post(RELEASE, {"locks": first}))
    assert [let_go(lease) for lease in readers] == ["lost", "released"]
    writer.recv()
    writer.send()
    writer.recv()
    assert "Nobody holds this lock now." in operator.get(url).text


def test_a_resting_lock_says_so(operator, any_backend):
    with distributed_lock("a", min_hold=600):
        pass
    assert "Kept by min_hold" in operator.get(LOCKS).text


def test_the_confirmation_says_what_becomes_of_a_task(server, operator):
    token = distributed_lock("a").acquire().hand_over(within=600)
    page = select_all(operator)
    assert "when it starts it will fail with LockLost" in page.text
    assert "still working" not in page.text
    confirm(operator, page)
    with pytest.raises(LockLost), resume(token):
        pass


def test_the_confirmation_says_that_a_queued_task_will_still_run(server, operator):
    queue = Queue()

    @queue.task(name="reindex")
    @unique("a")
    def reindex():
        return "ran"

    enqueue_once(reindex)
    page = select_all(operator)
    assert "which will still run. The next request will queue another run" in page.text
    assert "still working" not in page.text
    confirm(operator, page)
    enqueue_once(reindex)
    assert (len(queue), queue.run_next()) == (2, "ran")


def test_the_time_in_transit_goes_on_through_a_flush(server, operator):
    def in_transit_for():
        return get_lock("a").holders[0].renewed_ago

    lease = distributed_lock("a").acquire()
    wait_until(lambda: get_lock("a").holders[0].held_for > 0.3)
    lease.hand_over(within=600)
    before = wait_until(lambda: (seconds := in_transit_for()) > 0.5 and seconds)
    server.client.flushall()
    [holder] = wait_until(lambda: get_lock("a")).holders
    assert before - 0.01 < holder.renewed_ago < holder.held_for - 0.25


def test_release_asks_first_and_is_logged(deployment, operator, holder, forced):
    child = holder("a")
    page = select_all(operator)
    assert "Release this lock?" in page.text
    assert get_lock("a")
    assert "1 lock was released." in confirm(operator, page).text
    child.send()
    assert child.recv() == "lost"
    entry = LogEntry.objects.get()
    assert (entry.object_repr, entry.content_type.model) == ("Released a", "lock")
    assert child.id in entry.get_change_message()
    assert [sent["by"] for sent in forced] == [entry.user.username]
    recent_actions = operator.get("/admin/").text
    assert "Released a" in recent_actions
    assert "Deleted" not in recent_actions


def test_a_newer_holder_is_safe_at_each_step(server, operator, holder):
    past = holder("a")
    selected = values(operator.get(LOCKS), "_selected_action")
    confirmation = select_all(operator)
    past.send()
    present = holder("a")
    form = {"action": "release_selected", "index": 0, "_selected_action": selected}
    assert "Nothing was released. “a” has passed to" in operator.post(LOCKS, form, follow=True).text
    stale = "Nothing was released. The holder that you saw had already left “a”, or been released"
    page = confirm(operator, confirmation).text
    assert re.search(rf"{stale} from it. It is now held by .*\(pid {present.pid}\)", page)
    present.send()
    assert present.recv() == "released"
    assert f"{stale} from it. It is free now." in confirm(operator, confirmation).text
    assert not LogEntry.objects.exists()


@pytest.mark.slow
def test_among_stuck_locks_only_stuck_holders_are_selected(server, operator, take, holder):
    healthy = take("a", shared=True)
    holder("a", shared=True, ttl=600).kill()
    confirm(operator, select_all(operator, f"{LOCKS}?stuck=yes"))
    assert [one.id for one in get_lock("a").holders] == [healthy.id]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_odd_names_are_shown_as_text_and_can_be_released(server, operator, take, name):
    lease = take(name)
    listing = operator.get(LOCKS)
    [url] = links(listing)
    detail = operator.get(url)
    confirmation = operator.post(RELEASE, {"locks": values(detail, "locks")})
    assert lease.id in detail.text
    confirm(operator, confirmation)
    for page in (listing, detail, confirmation, operator.get("/admin/")):
        assert escape(spell(name)) in page.text
        assert "<img src=x" not in page.text
        assert not re.search(r"<script(?![^>]* src=)| on\w+=\"", page.text)
    assert let_go(lease) == "lost"


def test_viewing_and_releasing_are_separate_permissions(server, operator, take):
    lease = take("a")
    listing = operator.get(LOCKS)
    [selected], [detail] = values(listing, "_selected_action"), links(listing)
    pages = [LOCKS, detail, *(f"{LOCKS}{page}/" for page in ("beat", "history", "contention"))]
    viewer, strangers = logged_in("view_lock"), [logged_in(), logged_in("release_lock")]

    assert LOCKS in viewer.get("/admin/").text
    for url in pages:
        page = viewer.get(url)
        assert (page.status_code, "Release" in page.text) == (200, False)
        assert [client.get(url).status_code for client in strangers] == [403, 403]
        assert Client().get(url).url.startswith("/admin/login/")
    for client in (viewer, *strangers):
        assert client.post(RELEASE, {"locks": selected, "confirmed": "yes"}).status_code == 403
        action = {"action": "release_selected", "index": 0, "_selected_action": selected}
        assert "Yes, release" not in client.post(LOCKS, action, follow=True).text
    assert let_go(lease) == "released"


def test_release_is_post_only_and_needs_the_csrf_token(server, take):
    lease = take("a")
    client = logged_in("view_lock", "release_lock", enforce_csrf_checks=True)
    form = {"locks": values(client.get(LOCKS), "_selected_action"), "confirmed": "yes"}
    assert "Nothing was released." in client.get(RELEASE, form, follow=True).text
    assert client.post(RELEASE, form).status_code == 403
    assert let_go(lease) == "released"


@pytest.mark.parametrize("field", ["", "7", '[["default", "a", null]]', '[["default", 1, []]]'])
def test_a_garbled_selection_is_a_bad_request(operator, field):
    assert operator.post(RELEASE, {"locks": field, "confirmed": "yes"}).status_code == 400


def test_with_redis_down_the_pages_say_so(server, start_redis, settings, operator, holder):
    settings.CACHES = {**settings.CACHES, "other": start_redis().caches["default"]}
    settings.REDISLOCK = {"default": {}, "other": {"CACHE": "other"}}
    holder("a", ttl=600)  # in this process, its release would wait for Redis
    listing = operator.get(LOCKS)
    [url], confirmation = links(listing), select_all(operator)
    server.kill()
    with distributed_lock("elsewhere", using="other"):
        assert shown(operator) == ["elsewhere"]
    for page in (operator.get(LOCKS), operator.get(url), operator.get(f"{LOCKS}beat/")):
        assert re.search('class="errornote">.*be reached', page.text)
        assert "0 locks" not in page.text
    asked = operator.post(RELEASE, {"locks": values(confirmation, "locks")}, follow=True)
    assert "Nothing was released. Redis at" in asked.text
    across = run_action(operator, listing, select_across=1)
    assert "Nothing was released. The locks of “default”" in across.text
    assert "Releasing stopped at “a”" in confirm(operator, confirmation).text
    assert operator.get("/admin/").status_code == 200


def test_login_required_middleware_leads_to_the_admins_login(settings):
    required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, required]
    assert Client().post(RELEASE).url.startswith("/admin/login/")


@pytest.mark.urls(__name__)
def test_a_custom_admin_site(server, operator, take):
    lease, base = take("a"), "/ops/django_redislock/lock/"
    [url] = links(operator.get(base))
    assert lease.id in operator.get(url).text
    done = confirm(operator, select_all(operator, base), f"{base}release/")
    assert done.redirect_chain == [(base, 302)]
    assert let_go(lease) == "lost"


@pytest.mark.django_db(databases="__all__", transaction=True)
def test_commands_that_visit_every_model():
    for options in ({}, {"use_base_manager": True}, {"use_natural_foreign_keys": True}):
        out = io.StringIO()
        call_command("dumpdata", stdout=out, **options)
        assert "django_redislock.lock" not in {row["model"] for row in json.loads(out.getvalue())}
    call_command("makemigrations", "django_redislock", check=True, verbosity=0)
    call_command("flush", interactive=False)
    assert make_staff("after", "release_lock").has_perm("django_redislock.release_lock")


def test_a_project_without_the_admin(server, tmp_path):
    (tmp_path / "no_urls.py").write_text("urlpatterns = []")
    environment = program_environment(INSTALLED_APPS=["django_redislock"], ROOT_URLCONF="no_urls")
    script = (
        "import django, sys; django.setup(); from django.core.management import call_command\n"
        "for name in 'check', 'migrate', 'dumpdata', 'redislock': call_command(name)\n"
        "assert not {'django.contrib.admin', 'celery'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
