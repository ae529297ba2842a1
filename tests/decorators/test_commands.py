"""Management commands, as cron and a service manager see them."""

import io
import signal
import subprocess
import sys

import pytest
from django.core.management import BaseCommand, call_command

from django_redislock import (
    InvalidLock,
    LockBusy,
    current_lease,
    distributed_lock,
    force_release,
    get_lock,
)
from django_redislock.testing import held_elsewhere

from ..support.children import program_environment
from ..support.locks import SHORT_TTL
from ..support.servers import cache_settings, free_port
from ..support.waiting import wait_until
from ..support.web import taken


@pytest.fixture
def start(server, cleanup):
    """Start a command of tests/app. Each says "working", then works until its input ends."""

    def start(*args, **settings):
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "django", *args, "--skip-checks"],
            env=program_environment(DATABASES={}, **settings),
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start


def working(process):
    assert process.stdout.readline() == "working\n"
    return process


def finish(process):
    output, errors = process.communicate(timeout=60)
    return process.returncode, output.splitlines(), errors.splitlines()


@pytest.mark.slow
def test_options_name_the_lock_and_the_command_labels_it(start):
    process = working(start("report", "--region", "north"))
    holder = get_lock("report:north").holders[0]
    assert (holder.label, holder.pid) == ("command report", process.pid)
    assert finish(process) == (0, ["cleaning up under the lock"], [])
    assert taken() == []


@pytest.mark.slow
def test_busy_is_one_line_and_exit_75(start):
    with held_elsewhere("report:two\nlines"):
        process = start("report", "--region", "two\nlines", REDISLOCK={"default": {"WAIT": 0}})
        status, output, errors = finish(process)
    assert (status, output, len(errors)) == (75, [], 1)
    assert errors[0].startswith(r"LockBusy: Lock 'report:two\nlines' is held by elsewhere on ")


@pytest.mark.slow
def test_an_outage_is_one_line_and_exit_69_even_when_skipping(start):
    nowhere = cache_settings(f"redis://127.0.0.1:{free_port()}/0")
    status, output, errors = finish(start("nightly", CACHES=nowhere))
    assert (status, output, len(errors)) == (69, [], 1)
    assert "can't be reached" in errors[0]


@pytest.mark.slow
def test_a_loss_is_one_line_and_exit_1(start):
    process = working(start("report"))
    force_release("report:all")
    status, _, errors = finish(process)
    assert (status, len(errors)) == (1, 1), errors
    assert errors[0].startswith("LockLost: Lock 'report:all' was lost")


@pytest.mark.slow
def test_other_problems_are_printed_once_each(start):
    with held_elsewhere("busy"):
        status, _, errors = finish(start("report", "--mishaps"))
    assert (status, len(errors)) == (0, 2), errors
    assert errors[0].startswith("Skipped ")
    assert errors[1].startswith("Lock 'minor' was lost")


@pytest.mark.slow
def test_a_faulty_template_names_its_function_and_file(start):
    status, _, errors = finish(start("misspelt"))
    assert (status, len(errors)) == (1, 1), errors
    assert all(part in errors[0] for part in ("{nmae}", "greet", "misspelt.py"))


@pytest.mark.slow
def test_a_settings_fault_is_one_line_too(start):
    status, output, errors = finish(start("report", REDISLOCK={"TTL": 30}))
    assert (status, output, len(errors)) == (1, [], 1)
    assert errors[0].startswith("LockMisconfigured: REDISLOCK['TTL']")


@pytest.mark.slow
def test_a_second_host_that_starts_after_a_short_job_skips(start):
    first = start("nightly", REDISLOCK={"default": {"TTL": SHORT_TTL}})
    assert finish(first) == (0, ["working"], [])
    assert get_lock("nightly").holders[0].expires_in > 500  # far beyond the lease
    status, output, errors = finish(start("nightly"))
    assert (status, output, len(errors)) == (0, [], 1)
    assert "Lock 'nightly'" in errors[0]
    assert f"(pid {first.pid})" in errors[0]


@pytest.mark.slow
def test_a_killed_run_that_is_restarted_at_once_is_not_skipped(start):
    locks = {"default": {"TTL": 3}}
    killed = working(start("nightly", REDISLOCK=locks))
    killed.kill()
    status, output, errors = finish(start("nightly", REDISLOCK=locks))
    assert (status, output) == (0, ["working"])
    assert not [line for line in errors if "expired without a release" not in line]


@pytest.mark.slow
def test_sigterm_unwinds_the_work_and_then_frees_the_lock(start):
    process = working(start("report"))
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert finish(process)[1:] == (["cleaning up under the lock"], [])
    assert taken() == []


@pytest.mark.slow
def test_a_terminated_run_gets_no_min_hold(start):
    process = working(start("nightly"))
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert taken() == []


@pytest.mark.slow
def test_sigterm_takes_a_waiter_out_of_the_queue(start):
    with held_elsewhere("report:all"):
        process = start("report", REDISLOCK={"default": {"WAIT": 60}})
        wait_until(lambda: get_lock("report:all").waiters, 60)
        process.terminate()
        assert finish(process) == (128 + signal.SIGTERM, [], [])
        assert get_lock("report:all").waiters == 0


@pytest.mark.slow
def test_the_programs_own_handler_is_left_alone(start):
    process = working(start("report", "--own-handler"))
    process.terminate()
    assert process.stdout.readline() == "noted\n"
    assert taken() == ["report:all"]
    assert finish(process)[0] == 0
    assert taken() == []


@pytest.mark.slow
def test_a_forked_child_dies_of_sigterm_as_usual(start):
    process = working(start("report", "--fork"))
    assert finish(process) == (0, [str(-signal.SIGTERM), "cleaning up under the lock"], [])


@distributed_lock("greet:{name}", wait=0)
class Greet(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("--name", default="world")

    def handle(self, *args, **options):
        return current_lease().name


def call(command, **options):
    return call_command(command(), stdout=io.StringIO(), **options)


@pytest.mark.usefixtures("redislock")
class TestCallCommand:
    def test_it_returns_the_result_and_restores_sigterm(self):
        assert call(Greet) == "greet:world"
        assert call(Greet, name="you") == "greet:you"
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    def test_it_raises_our_errors(self):
        with held_elsewhere("greet:world"), pytest.raises(LockBusy) as caught:
            call(Greet)
        assert (caught.value.name, caught.value.returncode) == ("greet:world", 75)

    def test_it_works_off_the_main_thread(self, threads):
        assert threads.submit(call, Greet).result() == "greet:world"

    def test_locking_a_subclass_leaves_its_base_alone(self):
        @distributed_lock("outer")
        class Both(Greet):
            pass

        with held_elsewhere("greet:world"), pytest.raises(LockBusy):
            call(Both)
        with held_elsewhere("outer"):
            assert call(Greet) == "greet:world"

    def test_an_unknown_option_in_the_key_is_named(self):
        misspelt = distributed_lock("greet:{nmae}")(type("Command", (Greet,), {}))
        with pytest.raises(InvalidLock, match=r"\{nmae\}, which this call does not supply"):
            call(misspelt)
