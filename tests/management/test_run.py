"""`manage.py redislock run`, as a real process with real programs."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from django.core.management import CommandError

from django_redislock import LockBusy, force_release, get_lock, list_events

from ..support.children import program_environment
from ..support.locks import SHORT_TTL, wait_until_held_for, waiters
from ..support.operations import COMMAND, redislock
from ..support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("server")

# A shell with a child of its own. Both keep our pipe open, so its end says that both have ended.
FAMILY = "sleep 60 & echo ready; wait"
STUBBORN_FAMILY = f"trap '' TERM; {FAMILY}"


@pytest.fixture
def run(cleanup):
    def run(options, script, **popen):
        words = [*COMMAND, "run", *options.split(), "--", "sh", "-c", script]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(words, env=program_environment(), text=True, **pipes, **popen)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return run


def ready(process):
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def finish(process):
    """The exit status and the output, once every process that has the pipes has ended."""
    out, err = process.communicate(timeout=30)
    return process.returncode, out + err


@pytest.mark.slow
def test_programs_take_turns(run, tmp_path):
    script = f"mkdir {tmp_path}/inside && echo ready && read line; rmdir {tmp_path}/inside"
    first = ready(run("a", script))
    second = run("a --wait inf", script)
    wait_until(waiters)
    assert finish(first) == (0, "")
    assert finish(second) == (0, "ready\n")
    assert get_lock("a") is None


@pytest.mark.slow
def test_the_label_has_no_arguments_and_the_program_gets_the_fence(run):
    process = run(
        f"a b --limit 2 --ttl {SHORT_TTL} --max-hold 99", "echo $REDISLOCK_FENCE; read secret"
    )
    fence = int(process.stdout.readline())
    wait_until_held_for(1.4 * SHORT_TTL)
    locks = [get_lock("a"), get_lock("b")]
    assert [(lock.limit, lock.holders[0].label) for lock in locks] == [(2, "run sh")] * 2
    assert max(lock.holders[0].fence for lock in locks) == fence
    assert process.communicate("\n") == ("", "")
    assert process.returncode == 0


def test_arguments_reach_the_program_unchanged(capfd):
    words = ["--", "--wait", "a b", "--", "list"]
    redislock("run", "a", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert capfd.readouterr().out == f"{words}\n"


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_a_failure_is_passed_on_and_does_not_rest(script, status):
    with pytest.raises(SystemExit) as exit_:
        redislock("run", "a", "--min-hold", "600", "--", "sh", "-c", script)
    assert exit_.value.code == status
    assert get_lock("a") is None


def test_a_busy_lock_never_runs_the_program(tmp_path, caplog):
    redislock("run", "a", "--min-hold", "600", "--", "true")
    touch = ["--", "touch", tmp_path / "ran"]
    with pytest.raises(LockBusy, match="stays taken for") as busy:
        redislock("run", "a", "--wait", "0", *touch)
    assert busy.value.returncode == 75
    redislock("run", "a", "--on-busy", "skip", *touch)
    assert caplog.messages[-1].startswith("Skipped run touch: Lock 'a'")
    wait_until(lambda: "skipped" in [event.kind for event in list_events("a")])
    assert not (tmp_path / "ran").exists()


def test_a_program_that_cannot_run(tmp_path):
    (tmp_path / "text").write_text("no program")
    (tmp_path / "broken").write_text("#!/no/such/interpreter\n")
    (tmp_path / "broken").chmod(0o755)
    for name, status in {"missing": 127, "text": 126, "broken": 126}.items():
        with pytest.raises(CommandError, match=name) as error:
            redislock("run", "a", "--", tmp_path / name)
        assert error.value.returncode == status
        assert get_lock("a") is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_signals_are_passed_on_and_the_lock_is_kept_until_the_end(run, name):
    script = f"trap 'echo caught; read line; exit 3' {name}; echo ready; read line"
    process = ready(run("a", script))
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.stdout.readline() == "caught\n"
    assert get_lock("a")
    assert finish(process) == (3, "")
    assert get_lock("a") is None


@pytest.mark.slow
def test_the_lock_is_kept_for_what_the_program_left_running(run):
    # The child speaks once its parent has been reaped.
    child = "while kill -0 $$ 2>/dev/null; do sleep 0.01; done; echo ready; read line <&9"
    process = ready(run("a", f"exec 9<&0; ({child}) &"))
    since = get_lock("a").holders[0].held_for
    wait_until(lambda: get_lock("a").holders[0].held_for > since + 0.3)
    assert finish(process) == (0, "")


@pytest.mark.slow
def test_sigterm_while_waiting_leaves_the_queue(run, take):
    take("a")
    process = run("a --wait 60", "echo ran")
    wait_until(waiters)
    process.terminate()
    assert finish(process) == (143, "")
    assert waiters() == 0


@pytest.mark.slow
def test_a_lost_lock_stops_the_program_with_sigterm_first(run):
    process = ready(run("a --ttl 600 --kill-after 60", f"trap 'echo tidy; exit 0' TERM; {FAMILY}"))
    force_release("a")
    status, output = finish(process)
    assert status == 1
    assert output.startswith("tidy\n")
    assert "LockLost: Lock 'a' was lost" in output


@pytest.mark.slow
def test_a_program_that_ignores_sigterm_is_killed(run):
    process = ready(run("a --ttl 600 --kill-after 0.2", STUBBORN_FAMILY))
    force_release("a")
    assert finish(process)[0] == 1


@pytest.mark.slow
def test_max_hold_stops_the_program(run):
    assert finish(ready(run("a --max-hold 1", FAMILY)))[0] == 1


def test_nothing_runs_on_when_the_command_is_killed(run):
    process = ready(run("a --ttl 600", STUBBORN_FAMILY, start_new_session=True))
    os.killpg(process.pid, signal.SIGKILL)
    assert finish(process) == (-signal.SIGKILL, "")


@pytest.mark.slow
def test_the_program_is_stopped_when_the_command_is_frozen(run):
    process = ready(
        run(f"a --ttl {SHORT_TTL}", f"trap 'echo stopped; exit' TERM; {FAMILY}; echo unharmed")
    )
    process.send_signal(signal.SIGSTOP)
    assert select.select([process.stdout], [], [], 30)[0]
    assert process.stdout.readline() == "stopped\n"
    process.send_signal(signal.SIGCONT)
    assert finish(process)[0] == 1


@pytest.mark.slow
def test_a_program_can_read_the_terminal_and_gives_it_back(cleanup):
    ours, theirs = pty.openpty()
    terminal = cleanup.enter_context(open(ours, "r+b", buffering=0))  # noqa: SIM115
    # A session's leader gets the first terminal that it opens.
    script = f'exec <>{os.ttyname(theirs)}; "$@"; read line; echo "then $line"'
    program = ["sh", "-c", 'read line; echo "first $line"']
    shell = subprocess.Popen(
        ["sh", "-c", script, "sh", *COMMAND, "run", "a", "--", *program],
        env=program_environment(),
        start_new_session=True,
        stdout=subprocess.PIPE,
    )
    cleanup.callback(os.close, theirs)
    cleanup.callback(shell.kill)
    terminal.write(b"one\ntwo\n")
    assert shell.communicate(timeout=30)[0] == b"first one\nthen two\n"


def test_windows_is_refused_before_the_lock_is_taken(server, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CommandError, match="work on Windows"):
        patch.setattr(sys, "platform", "win32")
        redislock("run", "a", "--", "true")
    assert server.client.dbsize() == 0


@pytest.mark.slow
def test_a_program_that_is_stopped_and_exits_with_0_does_not_rest():
    script = "trap 'exit 0' TERM; kill -TERM $PPID; while true; do sleep 0.05; done"
    words = ["run", "a", "--min-hold", "5", "--", "sh", "-c", script]
    subprocess.run([*COMMAND, *words], env=program_environment(), check=True, timeout=100)
    assert get_lock("a") is None
