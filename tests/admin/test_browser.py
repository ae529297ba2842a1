"""The admin in headless Chromium."""

import asyncio
import contextlib
import os
import re
import shutil
from urllib.parse import urljoin

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client
from playwright.sync_api import expect, sync_playwright

from django_redislock import LockBusy, distributed_lock, get_lock, list_locks
from django_redislock.backends import get_backend
from django_redislock.beat.ticks import list_ticks
from django_redislock.operations.names import spell

from ..beat.programs import Site
from ..support.deployments import Cluster
from ..support.operations import (
    LOCKS,
    ODD_NAMES,
    PASSWORD,
    fill_cache,
    let_go,
    make_staff,
    record_a_storm,
)
from ..support.servers import require
from ..support.waiting import wait_until

OPERATOR = ("view_lock", "release_lock")
PHONE, LAPTOP = {"width": 390, "height": 800}, {"width": 1280, "height": 800}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",
    "--disable-software-rasterizer",
]

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture(scope="module")
def open_tab():
    """In one browser window. Playwright's event loop bars the ORM, but only while a tab is open."""
    found = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    program = require(found, "chromium")
    with sync_playwright() as playwright:
        window = playwright.chromium.launch(executable_path=program, args=QUIET).new_context()
        loop = asyncio.get_running_loop()

        @contextlib.contextmanager
        def open_tab():
            asyncio._set_running_loop(loop)
            try:
                window.clear_cookies()
                with window.new_page() as page:
                    yield page
            finally:
                asyncio._set_running_loop(None)

        asyncio._set_running_loop(None)
        yield open_tab
        asyncio._set_running_loop(loop)


@pytest.fixture
def visit(live_server, open_tab):
    """Log in with these permissions."""
    expect.set_options(timeout=30_000)

    @contextlib.contextmanager
    def visit(*permissions, at=LOCKS, viewport=LAPTOP):
        client = Client()
        client.force_login(make_staff("staff", *permissions))
        cookie = {"name": "sessionid", "value": client.session.session_key, "url": live_server.url}
        with open_tab() as page:
            errors = []
            page.on("pageerror", lambda error: errors.append(error))
            page.set_viewport_size(viewport)
            page.context.add_cookies([cookie])
            page.clock.install()
            page.goto(live_server.url + at)
            yield page
            assert errors == []

    return visit


def log_in(page):
    page.get_by_label("Username").fill("staff")
    page.get_by_label("Password").first.fill(PASSWORD)
    press(page, "Log in")


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).first.click()


def box(page, name):
    return page.get_by_label(f"Select {name}", exact=True)


def run_action(page):
    page.locator("[name=action]").select_option(label="Release selected locks")
    with page.expect_navigation():
        page.locator("[name=index]").click()


def search(page, text):
    page.locator("#searchbar").fill(text)
    press(page, "Search")
    return names(page)


def names(page):
    return page.locator("#result_list .field-name").all_inner_texts()


def told(page):
    return page.locator(".messagelist").inner_text()


def refresh_until(page, holds):
    page.clock.run_for(5000)  # in place of waiting for the next refresh
    wait_until(holds)


@pytest.mark.slow
@pytest.mark.versions
def test_from_login_to_release(visit, holder, take):
    holder("dead", ttl=600).kill()
    healthy, odd = take("healthy"), [take(name) for name in ODD_NAMES]
    with visit(*OPERATOR, at="/admin/") as page:
        press(page, "Log out")
        page.goto(urljoin(page.url, "/admin/"))
        log_in(page)
        follow(page, "Locks")
        follow(page, "Stuck")
        states = page.locator("#result_list .field-state").all_inner_texts()
        assert states == ["Stuck: its process is gone"]
        follow(page, "dead")
        press(page, "Release the lock")
        press(page, "Yes, release")
        assert told(page) == "1 lock was released."

        follow(page, "All")
        assert names(page) == [spell(name) for name in sorted(["healthy", *ODD_NAMES])]
        page.locator("#action-toggle").check()
        box(page, "healthy").uncheck()
        run_action(page)
        press(page, "Yes, release")
        assert told(page) == f"{len(odd)} locks were released."
    assert get_lock("dead") is None
    assert {let_go(lease) for lease in odd} == {"lost"}
    assert let_go(healthy) == "released"
    assert LogEntry.objects.count() == 1 + len(odd)


@pytest.mark.slow
def test_staff_without_the_permission_are_refused(visit):
    with visit(at="/admin/") as page:
        expect(page.get_by_role("link", name="Locks", exact=True)).to_have_count(0)
        assert page.goto(urljoin(page.url, LOCKS)).status == 403


@pytest.mark.slow
def test_a_foreign_key_goes_only_if_its_own_box_is_ticked(visit, server, take):
    server.client.mset({f"lock:theirs:{n}": "token" for n in range(3)})
    ours = take("ours")
    with visit(*OPERATOR) as page:
        box(page, "theirs:0").check()
        page.locator("#action-toggle").check()
        run_action(page)
        assert "3 foreign keys are left alone" in page.inner_text("main")
        press(page, "Yes, release")
        assert (let_go(ours), len(names(page))) == ("lost", 3)

        box(page, "theirs:0").check()
        box(page, "theirs:2").click(modifiers=["Shift"])
        expect(box(page, "theirs:1")).to_be_checked()
        run_action(page)
        assert "1 foreign key is left alone" in page.inner_text("main")
        assert "same value can't be told apart" in page.inner_text("main")
        press(page, "Yes, release")
    assert server.client.keys("lock:theirs*") == [b"lock:theirs:1"]


@pytest.mark.slow
def test_going_back_never_moves_a_tick_to_another_lock(visit, take):
    take("b"), take("c")
    with visit(*OPERATOR) as page:
        for tick, newcomer in ((box(page, "b"), "a"), (page.locator("#action-toggle"), "aa")):
            tick.check()
            follow(page, "c")
            take(newcomer)
            page.go_back()
            assert newcomer in names(page)
            page.wait_for_load_state("networkidle")  # a browser restores a form after loading it
            assert page.locator("#result_list :checked").count() == 0


@pytest.mark.slow
def test_each_way_back_leads_to_the_page_that_was_left(visit, take):
    for number in range(110):
        take(f"order:{number:03}", ttl=600)
    with visit(*OPERATOR, at=f"{LOCKS}?o=-1&p=2&q=order&stuck=no") as page:
        left = page.url
        follow(page, "order:003")
        with page.expect_navigation():
            page.locator(".breadcrumbs").get_by_role("link", name="Locks", exact=True).click()
        assert page.url == left
        for answer in ("No, take me back", "Yes, release"):
            follow(page, "order:003")
            press(page, "Release the lock")
            press(page, answer)
            assert page.url == left
        box(page, "order:004").check()
        run_action(page)
        press(page, "Yes, release")
        assert (page.url, len(names(page))) == (left, 8)


@pytest.mark.slow
def test_columns_sort(visit, take, threads):
    leases = [take("b", ttl=900)]
    for name, ttl in (("C", 300), ("a", 600)):
        wait_until(lambda: min(lock.holders[0].held_for for lock in list_locks()) > 0.01)
        leases.append(take(name, ttl=ttl))
    waiter = threads.submit(distributed_lock("C", wait=120)(lambda: None))
    wait_until(lambda: get_lock("C").waiters)
    ascending = {"name": "abC", "held_for": "aCb", "expires_in": "Cab", "waiters": "abC"}
    with visit("view_lock") as page:
        for column, order in ascending.items():
            page.goto(urljoin(page.url, LOCKS))
            found = []
            for _ in range(2):
                with page.expect_navigation():
                    page.locator(f".column-{column} .text a").click()
                found.append("".join(names(page)))
            assert (found[0], found[1][0]) == (order, order[-1])
    let_go(leases[1])
    waiter.result()


@pytest.mark.slow
def test_a_refresh_changes_the_rows_and_nothing_else(visit, take):
    for number in range(60):
        take(f"order:{number:02}", ttl=600)
    with visit(*OPERATOR, viewport=PHONE) as page:
        box(page, "order:00").check()
        run_action(page)
        press(page, "Yes, release")
        page.get_by_label("Refresh automatically").check()
        page.locator("[name=action]").select_option("release_selected")
        page.locator("#searchbar").fill("half a wo")
        page.keyboard.press("Tab")
        page.evaluate("scrollTo(0, 700); document.querySelector('.results').scrollLeft = 50")
        take("x")
        refresh_until(page, lambda: "x" in names(page))
        assert page.input_value("#searchbar") == "half a wo"
        assert page.input_value("[name=action]") == "release_selected"
        assert page.evaluate("[scrollY, document.querySelector('.results').scrollLeft]") == [
            700,
            50,
        ]
        assert told(page) == "1 lock was released."
        expect(page.get_by_role("button", name="Search")).to_be_focused()

        box(page, "order:30").focus()
        take("a")
        refresh_until(page, lambda: "a" in names(page))
        page.keyboard.press("Space")
        expect(box(page, "order:30")).to_be_checked()
        expect(page.locator(".action-counter")).to_have_text("1 of 61 selected")
        expect(page.get_by_role("status")).to_have_text("Paused while a row is ticked.")
        take("y")
        page.clock.run_for(20_000)
        assert "y" not in names(page)
        page.keyboard.press("Space")
        expect(page.get_by_role("status")).to_be_empty()
        refresh_until(page, lambda: "y" in names(page))
        page.locator("#action-toggle").check()
        expect(page.locator(".action-counter")).to_have_text("62 of 62 selected")


@pytest.mark.slow
def test_a_refresh_fills_an_empty_list_and_says_when_it_stops(visit, server, take):
    with visit(*OPERATOR) as page:
        status = page.get_by_role("status")
        page.get_by_label("Refresh automatically").check()
        lease = take("a")
        refresh_until(page, lambda: names(page) == ["a"])
        follow(page, "a")
        let_go(lease)
        refresh_until(page, lambda: "Nobody holds this lock now." in page.inner_text("main"))

        fill_cache(server, ":1:page")
        page.goto(urljoin(page.url, LOCKS))
        follow(page, "Search the whole cache")
        expect(status).to_have_text("Paused while the whole cache is searched.")
        follow(page, "Back to the quick list")
        page.context.clear_cookies()
        refresh_until(page, lambda: "may be out of date" in status.inner_text())


@pytest.mark.slow
def test_space_cancels_and_back_after_a_release_leads_to_the_list(visit, take):
    take("a"), take("b")
    with visit(*OPERATOR) as page:
        follow(page, "a")
        press(page, "Release the lock")
        with page.expect_navigation():
            page.get_by_role("button", name="No, take me back").press("Space")
        assert names(page) == ["a", "b"]
        box(page, "a").check()
        run_action(page)
        press(page, "Yes, release")
        for _ in range(2):
            assert page.go_back().request.method == "GET"
            assert names(page) == ["b"]
        follow(page, "b")
        press(page, "Release the lock")
        press(page, "Yes, release")
        assert page.go_back().request.method == "GET"
        assert "0 locks" in page.inner_text("main")


def hang(parent, name):
    with distributed_lock(name, on_lost="log"):
        parent.send("hanging")
        parent.recv()


@pytest.mark.slow
def test_from_a_timeout_to_the_holders_stack_on_a_phone(visit, spawn):
    name = ODD_NAMES[0] + "x" * 30
    spawn(hang, name).recv()

    def pay():
        pass

    pay.__qualname__ = ODD_NAMES[0]  # in its label and its key
    with pytest.raises(LockBusy):
        distributed_lock(name, wait=0.01)(pay)()

    def is_plain_and_fits():
        assert ODD_NAMES[0] in page.inner_text("main")
        assert page.locator("main img").count() == 0
        widths = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
        assert page.locator("html, .module").evaluate_all(widths) == 0

    with visit(*OPERATOR, viewport=PHONE) as page:
        follow(page, "Contention")
        follow(page, "Its chart")
        is_plain_and_fits()
        bar = page.locator(".lock-timeline rect.lock-turned-away")
        assert bar.bounding_box()["height"] > 150
        page.goto(urljoin(page.url, LOCKS))
        follow(page, "History")
        follow(page, "Timeout")
        search(page, "nothing")
        assert "No events were found." in page.inner_text("main")
        search(page, "<IMG*x")
        assert "kind=timeout" in page.url
        is_plain_and_fits()
        follow(page, name)
        assert "It gave up after waiting" in page.inner_text(".lock-events")
        is_plain_and_fits()
        press(page, "Show its stack")
        assert "hang" in page.locator(".lock-own-code code").all_inner_texts()
        is_plain_and_fits()
        follow(page, "Back to the lock")
        assert page.inner_text("#content h1") == name


@pytest.fixture
def two_aliases(server, use_database, settings):
    """The default one is on Redis, and the other on PostgreSQL."""
    use_database("postgresql")
    settings.REDISLOCK = {"default": {}, "jobs": settings.REDISLOCK["default"]}


def switch(page):
    return page.get_by_role("group", name="Alias")


def choose(page, alias):
    with page.expect_navigation():
        switch(page).get_by_role("link", name=alias, exact=True).click()


def chosen(page):
    return switch(page).locator("[aria-current]").inner_text()


def row_titles(page):
    return page.locator("#content-main tbody th > a").all_inner_texts()


def back_to_the_list(page):
    with page.expect_navigation():
        page.locator(".breadcrumbs").get_by_role("link", name="Locks", exact=True).click()


def time_out(name, using):
    with pytest.raises(LockBusy):
        distributed_lock(name, wait=0.01, using=using)(lambda: None)()
    wait_until(get_backend(using).history.flush)


@pytest.mark.slow
@pytest.mark.usefixtures("two_aliases")
def test_the_chosen_alias_is_kept_from_page_to_page(visit, take):
    for name, alias in (("cart", "default"), ("nightly", "jobs")):
        take(name, using=alias)
        time_out(name, alias)
    with visit(*OPERATOR, at=f"{LOCKS}?stuck=no") as page:
        choose(page, "jobs")
        for overview in ("History", "Contention"):
            follow(page, overview)
            assert switch(page).get_by_role("link").all_inner_texts() == ["All", "default", "jobs"]
            assert (chosen(page), row_titles(page)) == ("jobs", ["nightly"])
            search(page, "t")
            assert (chosen(page), row_titles(page)) == ("jobs", ["nightly"])
        follow(page, "Beat ticks")
        assert chosen(page) == "jobs"
        assert "Beat keeps its state in Redis" in page.inner_text("main")

        choose(page, "default")
        follow(page, "History")
        assert (chosen(page), row_titles(page)) == ("default", ["cart"])
        back_to_the_list(page)
        assert (chosen(page), names(page)) == ("default", ["cart"])
        assert "stuck=no" in page.url

        follow(page, "Contention")
        choose(page, "All")
        assert sorted(row_titles(page)) == ["cart", "nightly"]
        follow(page, "cart")
        press(page, "Show its stack")
        assert chosen(page) == "default"
        back_to_the_list(page)
        assert chosen(page) == "All"  # to look at one lock is not to choose its alias

        follow(page, "cart")
        choose(page, "jobs")
        facts = page.locator(".lock-facts td").all_inner_texts()
        assert facts == ["cart", "Nobody holds this lock now.", "jobs"]
        back_to_the_list(page)
        assert (chosen(page), names(page)) == ("jobs", ["nightly"])


def report(name):
    with distributed_lock(name, wait=0.01, using="jobs"):
        pass


def export(name):
    with distributed_lock(name, wait=0.01, using="jobs"):
        pass


def clean_up(name):
    with distributed_lock(name, wait=0.01, using="jobs"):
        pass


@pytest.mark.slow
@pytest.mark.usefixtures("two_aliases")
def test_contention_leads_to_the_lock_and_its_history(visit, take):
    for name in ("nightly", "order:1", "order:2"):
        take(name, using="jobs")
    for function in (report, export, clean_up):
        with pytest.raises(LockBusy):
            function("nightly")
    for name in ("order:1", "order:2"):
        time_out(name, "jobs")
    with visit("view_lock", at=f"{LOCKS}contention/") as page:
        assert row_titles(page) == ["nightly", "order:*"]
        nightly = page.locator("#lock-ranking tbody tr").first
        assert nightly.locator("td").all_inner_texts()[:2] == ["0", "3"]
        assert f"{__name__}.clean_up, {__name__}.export, {__name__}.report" in nightly.inner_text()
        follow(page, "nightly")
        assert (page.inner_text("#content h1"), chosen(page)) == ("nightly", "jobs")
        assert "Holder: " in page.inner_text("main")
        page.go_back()
        follow(page, "Its history")
        assert row_titles(page) == ["nightly"] * 3
        page.go_back()
        follow(page, "order:*")
        assert row_titles(page) == ["order:2", "order:1"]
        page.go_back()
        follow(page, "order:2 (1)")
        assert page.inner_text("#content h1") == "order:2"


@pytest.mark.slow
@pytest.mark.usefixtures("two_aliases")
@pytest.mark.versions
def test_a_storm_of_thirty_hours_ago_is_found_by_period_and_search(visit):
    record_a_storm("order:7", hours_ago=30, using="jobs")
    record_a_storm("nightly", hours_ago=2, using="default")

    def look(period, text=""):
        page.get_by_label("In the last").fill(period)
        search(page, text)
        return sorted(row_titles(page))

    with visit("view_lock", at=f"{LOCKS}contention/") as page:
        assert row_titles(page) == ["nightly"]
        assert look("2d") == ["nightly", "order:7"]
        assert page.locator(".lock-timeline rect.lock-turned-away").count() == 2
        assert look("2d", "ORDER:*") == ["order:7"]
        assert page.locator(".lock-timeline rect.lock-turned-away").count() == 1
        follow(page, "Its history")
        assert (page.input_value("[name=since]"), row_titles(page)) == ("2d", ["order:7"])

        follow(page, "History")
        assert look("") == look("31h") == ["nightly", "order:7"]
        assert look("29h") == look("", "night") == ["nightly"]
        assert look("yesterday") == []
        assert "'yesterday' is not an age such as 90s" in page.inner_text(".errornote")
        assert "No events were found" not in page.inner_text("main")


@pytest.mark.slow
def test_a_real_beats_long_entry_wraps_on_a_phone(visit, server, tmp_path, cleanup):
    entry = "shop.tasks.report_low_stock" * 4
    beat = Site(server, tmp_path, cleanup).start_beat(
        "schedule",
        {entry: 1},
        CELERY_BEAT_SCHEDULER="django_redislock.beat:PersistentScheduler",
        ORIGIN=0,
    )
    wait_until(lambda: any(tick.sent_by for tick in list_ticks()), 60, pause=0.1)
    with visit("view_lock", at=f"{LOCKS}beat/", viewport=PHONE) as page:
        for text in (entry, "s ago", f"(pid {beat.pid})"):
            expect(page.get_by_text(text)).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_a_double_click_has_one_result(visit, take):
    take("a")
    with visit(*OPERATOR) as page:
        follow(page, "a")
        press(page, "Release the lock")
        # The second click comes while the first is being answered.
        page.get_by_role("button", name="Yes, release").evaluate(
            "button => { button.click(); setTimeout(() => button.click(), 1) }"
        )
        expect(page.locator(".messagelist")).to_have_text("1 lock was released.")
    assert LogEntry.objects.count() == 1


@pytest.mark.slow
def test_releasing_one_reader_says_who_went_and_who_stays(visit, take, holder):
    child = holder("prices", shared=True)
    wait_until(lambda: get_lock("prices").holders[0].held_for > 0.01)
    take("prices", shared=True)
    with visit(*OPERATOR) as page:
        follow(page, "prices")
        press(page, "Release this holder")
        assert "“prices” will still be held by" in page.inner_text("main")
        press(page, "Yes, release")
        assert re.fullmatch(
            rf"“prices” was taken from .*{child.pid}\), and is still held by .*{os.getpid()}\)\.",
            told(page),
        )


@pytest.mark.slow
def test_search_works_as_elsewhere_in_the_admin(visit, take):
    family = "family:👩\u200d👧"
    first = take("order 42 a")
    take("42 order"), take(family)
    with visit("view_lock") as page:
        assert search(page, "ORDER 42") == ["42 order", "order 42 a"]
        assert search(page, '"order 42"') == ["order 42 a"]
        assert search(page, family) == search(page, spell(family)) == [spell(family)]
        assert search(page, first.id) == ["order 42 a"]
        assert search(page, first.id[:8]) == search(page, str(os.getpid())[:-1] + " family") == []
        assert len(search(page, str(os.getpid()))) == 3


@pytest.mark.slow
def test_waiters_and_the_stuck_filter_are_at_hand(visit, take, settings):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": "jobs:"}}
    for number in range(110):
        take(f"a-customers-order:{number}", ttl=600, limit=12)
    with visit(*OPERATOR) as page:
        for screen in (LAPTOP, PHONE):
            page.set_viewport_size(screen)
            page.reload()
            expect(page.locator(".column-waiters")).to_be_in_viewport(ratio=1)
            expect(page.get_by_role("link", name="Stuck", exact=True)).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
        for key in ("Tab", "Enter", *["Tab"] * 5):  # by way of "Skip to main content"
            page.keyboard.press(key)
        expect(page.get_by_role("link", name="Stuck", exact=True)).to_be_focused()


@pytest.mark.slow
def test_names_are_short_and_distinct(visit, take):
    long = ["x" * 500 + middle + "x" * 523 for middle in "ab"]
    alike = ["a b", "a  b", " a b", "a b ", "a\nb", "a\\nb", *long]
    for name in alike:
        take(name)
    with visit("view_lock", viewport=PHONE) as page:
        assert len({name.strip() for name in names(page)}) == len(alike)
        rows = page.locator("#result_list tbody tr").all()
        assert max(row.bounding_box()["height"] for row in rows) < PHONE["height"] / 4
        follow(page, names(page)[-1])
        assert long[-1] in page.inner_text("main")
        expect(page.get_by_role("button", name="Release")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.slow
def test_a_login_that_expires_on_the_confirmation_releases_nothing(visit, take):
    lease = take("a")
    with visit(*OPERATOR, at=f"{LOCKS}?q=a") as page:
        left = page.url
        box(page, "a").check()
        run_action(page)
        page.context.clear_cookies(name="sessionid")
        press(page, "Yes, release")
        log_in(page)
        assert page.url == left
        assert told(page).startswith("Nothing was released.")
    assert let_go(lease) == "released"


@pytest.mark.slow
def test_the_confirmation_explains_each_difference(visit, take, settings):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": "jobs:"}}
    leases = [take(f"order:{number:03}", ttl=600) for number in range(148)]
    take("both", shared=True), take("both", shared=True), take("both", using="jobs")
    with visit(*OPERATOR) as page:
        page.locator("#action-toggle").check()
        page.get_by_text("Select all 150 locks").click()
        take("newcomer")
        let_go(leases[-1])
        run_action(page)
        assert page.inner_text("#content h1") == "Release these 149 locks?"
        assert page.locator(".lock-note li").all_inner_texts() == [
            "There are 150 holders, and each has its own row.",
            "“newcomer” (alias default) was not on the list with its present holder, "
            "and is left alone.",
            "1 holder that you selected is no longer on the list.",
        ]
        aliases = page.locator("tr:has(th[title=both]) td:first-of-type").all_inner_texts()
        assert aliases == ["default", "default", "jobs"]
        press(page, "No, take me back")

        for name in ("order:000", "order:001", "order:002"):
            box(page, name).check()
        let_go(leases[0]), let_go(leases[1]), take("order:001")
        run_action(page)
        ended, passed = page.locator(".lock-note li").all_inner_texts()
        assert ended == "“order:000” (alias default) is free by now."
        assert passed.startswith("“order:001” (alias default) has passed to ")
        press(page, "Yes, release")
        assert told(page) == "1 lock was released."


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cluster", "custom site"])
def test_the_list_and_a_release_elsewhere(visit, take, start_redis, use_redis, settings, where):
    start = f"{LOCKS}?q=order"
    if where == "cluster":
        cluster = Cluster(start_redis)
        use_redis(cluster.urls, **cluster.options)
    else:
        settings.ROOT_URLCONF = "tests.admin.test_admin"
        start = start.replace("/admin/", "/ops/")
    leases = [take(f"order:{number:02}", ttl=600) for number in range(20)]
    with visit(*OPERATOR, at=start) as page:
        assert len(names(page)) == 20
        follow(page, "order:00")
        press(page, "Release the lock")
        press(page, "Yes, release")
        page.locator("#action-toggle").check()
        box(page, "order:19").uncheck()
        run_action(page)
        press(page, "Yes, release")
        assert (told(page), names(page)) == ("18 locks were released.", ["order:19"])
        assert page.url.endswith(start)
    assert [let_go(lease) for lease in leases] == ["lost"] * 19 + ["released"]
