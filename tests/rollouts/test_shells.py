"""Named shells, with each of the shells that images have."""

import asyncio
import itertools
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from aenv_cli.client import AsyncClient, CommandFailed
from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from tests.rollouts.shells import PROBE, STATE, assert_kept

# Time for a step to reach the place where it hangs.
PATIENCE = 0.4
_names = (f"shell-{number}" for number in itertools.count())


def install(sandbox, program, path):
    """Copy one of this machine's programs, with its libraries."""
    source = shutil.which(program) or pytest.skip(f"{program} is not installed")
    for library in re.findall(r"/\S+", subprocess.check_output(["ldd", source], text=True)):
        sandbox.files.write(library, Path(library).read_bytes())
        sandbox.exec(["chmod", "755", library], check=True)
    sandbox.files.write("/program", Path(source).read_bytes())
    sandbox.exec(f"chmod 755 /program && mv /program {path}", check=True)


@pytest.fixture(scope="module")
def ash(client):
    with client.start("tiny", timeout=0) as started:
        yield started


@pytest.fixture(scope="module", params=["ash", "bash", pytest.param("dash", marks=pytest.mark.long)])
def guest(client, ash, request):
    if request.param == "ash":
        yield ash
        return
    with client.start("tiny", timeout=0) as started:
        install(started, request.param, "/bin/bash" if request.param == "bash" else "/bin/sh")
        yield started


@pytest.fixture
def shell(guest):
    with guest.session(next(_names)) as opened:
        assert opened.run(STATE, check=True).new_shell
        yield opened


def sleepers(shell):
    return sorted(re.findall(r"sleep (\d+)", shell.run("ps -o args").text))


def test_bash_is_preferred(guest, shell):
    assert bool(shell.run('printf %s "$BASH_VERSION"').stdout) == guest.exec("test -e /bin/bash").ok


def test_a_step_has_its_own_status_and_streams(shell):
    result = shell.run("echo out; echo err >/dev/stderr; (exit 7)")
    assert (result.exit_code, result.stdout, result.stderr, result.cause) == (7, b"out\n", b"err\n", "exited")
    assert shell.run("echo $?").stdout == b"7\n"
    assert shell.run("echo 1; echo 2 >&2; echo 3", merge_output=True).stdout == b"1\n2\n3\n"
    bounded = shell.run("seq 100000", max_output=20)
    assert bounded.stdout.startswith(b"1\n2\n") and bounded.stdout.endswith(b"100000\n") and bounded.cut
    with pytest.raises(CommandFailed):
        shell.run("false", check=True)


HARMLESS = [
    ("", 0, b""),
    ("if then", 2, b""),
    ("echo 'open", 2, b""),
    ("echo $(", 2, b""),
    ("cat <<END\nopen\n", 0, b"open\n"),
    ("no-such-program", 127, b""),
    ("return 4; echo no", 4, b""),
    ("cat; read line", 1, b""),
    (r"printf '\0\377\r'", 0, b"\0\xff\r"),
    ("echo 'a!b' !! é", 0, "a!b !! é\n".encode()),
    ("exec >/dev/null 2>&- <&-; echo lost", 0, b""),
    ("exec 3>/tmp/three", 0, b""),
    ("echo kept >&3; exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; cat /tmp/three", 0, b"kept\n"),
    ("echo 0 >/dev/.aenv/$(ls -t /dev/.aenv | head -1)/status; sleep 0.1; (exit 5)", 5, b""),
    ("set -Cuvxa; IFS=0123456789; umask 777; PS1=x; trap 'echo trapped' EXIT HUP TERM", 0, b""),
    ("set -e; false && true", 1, b""),
    ("set +e; PATH=/bin; unset IFS", 0, b""),
]


def test_awkward_steps_leave_the_shell_whole(shell):
    for command, status, stdout in HARMLESS:
        result = shell.run(command, timeout=60)
        assert (result.exit_code, result.stdout, result.shell_lost) == (status, stdout, False), command
        assert_kept(shell)


def test_redefined_builtins_do_not_reach_the_agent(shell):
    names = ["builtin", "command", "echo", "kill", "read", "printf"]
    if shell.run('test "$BASH_VERSION"').ok:
        names += [".", "eval", "export", "trap", "exit"]
    shell.run("".join(f"{name}() {{ :; }}; alias {name}=:; " for name in names), check=True)
    assert shell.run("/bin/false").exit_code == 1
    assert shell.run("while :; do :; done", timeout=PATIENCE).cause == "timed_out"
    shell.run(f"unalias {' '.join(names)}; unset -f {' '.join(names)}", check=True)
    assert_kept(shell)


@pytest.mark.parametrize(
    "command",
    [
        "setsid sleep 901 & (sleep 902 &); sleep 903 | cat",
        "trap '' INT; spin() { while :; do :; done; }; spin",
        "true & wait $!; word=$(sleep 907)",
        pytest.param('echo "$(sleep 904)" >/tmp/after', marks=pytest.mark.long),
        pytest.param('echo "$(yes)" >/tmp/after', marks=pytest.mark.long),
        pytest.param("sleep 905 & wait", marks=pytest.mark.long),
        pytest.param("mkfifo /tmp/fifo; read line </tmp/fifo", marks=pytest.mark.long),
        pytest.param("kill -STOP $$", marks=pytest.mark.long),
        pytest.param("while :; do echo flood; done", marks=pytest.mark.long),
        pytest.param("while :; do sleep 906 & sleep 0.01; done", marks=pytest.mark.long),
    ],
)
def test_a_timeout_ends_the_step_and_nothing_else(shell, command):
    shell.run("sleep 900 & earlier=$!")
    result = shell.run(f"{command}\necho went on >/tmp/after", timeout=PATIENCE, max_output=100)
    assert (result.cause, result.exit_code, result.shell_lost) == ("timed_out", 137, False)
    assert_kept(shell)
    assert sleepers(shell) == ["900"] and not shell.run("test -s /tmp/after").ok
    assert shell.run("kill $earlier; wait $earlier").exit_code == 128 + signal.SIGTERM


def test_a_computing_ash_is_stopped_by_its_trap_and_gets_no_sigint(ash):
    """On SIGINT it would jump out of the C library, at times with a lock held, and hang."""
    with ash.session(next(_names)) as shell:
        shell.run(f"{STATE}; trap 'got=SIGINT' INT", check=True)
        result = shell.run("sleep 908 & while :; do :; done", timeout=PATIENCE)
        assert (result.cause, result.shell_lost) == ("timed_out", False)
        assert shell.run('echo "${got-nothing}"').stdout == b"nothing\n"
        assert "908" not in sleepers(shell)
        assert_kept(shell)


@pytest.mark.parametrize(
    ("command", "status"),
    [("exit 3", 3), ("exec sh -c 'exit 4'", 4), ("set -e; false; echo no", 1), ("kill -9 $$", 137)],
)
def test_a_new_shell_has_the_folder_and_the_exported_variables(shell, command, status):
    result = shell.run(f"cd /tmp; echo last; {command}")
    assert (result.exit_code, result.stdout, result.shell_lost) == (status, b"last\n", True)
    result = shell.run(PROBE)
    assert (result.stdout, result.new_shell, result.shell_lost) == (b"/etc  2 /etc\n", True, False)


@pytest.mark.parametrize(
    "limit", [5, *(pytest.param(n, marks=pytest.mark.long) for n in (6, 7, *range(10, 16)))]
)
def test_a_shell_without_descriptors_is_replaced(shell, limit):
    is_lost = shell.run(f"ulimit -n {limit}", timeout=60).shell_lost
    result = shell.run("echo ran", timeout=60)
    assert (result.stdout, result.new_shell) == (b"ran\n", is_lost)


def test_a_job_does_not_print_into_later_steps(shell):
    shell.run("(until test -e /tmp/go; do sleep 0.05; done; seq 30000; seq 9 >&2; rm /tmp/go) &")
    result = shell.run("touch /tmp/go; wait; test ! -e /tmp/go", timeout=60)
    assert (result.exit_code, result.stdout, result.stderr) == (0, b"", b"")


def test_jobs_that_end_between_steps_leave_the_shell_alone(guest, shell):
    jobs = shell.run("for each in 1 2 3; do sleep 909 & echo $!; done", check=True).text.split()
    for job in jobs:
        guest.exec(["kill", job], check=True)
    assert_kept(shell)


def test_a_shell_that_ended_between_steps_is_reported(ash):
    with ash.session("killed") as shell:
        ash.exec(["kill", "-9", shell.run("cd /etc; echo $$").text.strip()], check=True)
        result = shell.run("pwd", timeout=60)
        assert (result.stdout, result.new_shell, result.shell_lost) == (b"/etc\n", True, True)


def test_a_shell_that_cannot_report_is_replaced(ash):
    with ash.session("mute") as shell:
        result = shell.run("set -n", timeout=60)
        assert (result.exit_code, result.cause, result.shell_lost) == (137, "signaled", True)
        assert shell.run("echo again").stdout == b"again\n"
        assert shell.run("exec sleep 907", timeout=PATIENCE).shell_lost and sleepers(shell) == []


@pytest.mark.long
def test_a_shell_that_cannot_be_interrupted_is_killed(shell):
    result = shell.run("trap '' INT 64; while :; do :; done", timeout=PATIENCE)
    assert (result.cause, result.shell_lost) == ("timed_out", True)
    assert shell.run("pwd").stdout == b"/etc\n"


@pytest.mark.long
def test_a_step_that_runs_out_of_memory(shell):
    assert shell.run("tail /dev/zero", timeout=200).cause == "out_of_memory"
    assert shell.run("(exit 137)").cause == "exited"
    assert_kept(shell)


def test_steps_wait_for_their_turn(ash):
    with ash.session("queue") as shell:
        first = shell.spawn("until test -e /tmp/turn; do sleep 0.05; done; order=1")
        second, third = shell.spawn("order=${order}2"), shell.spawn("order=${order}3")
        assert shell.run("order=never", timeout=0.05).cause == "timed_out"
        assert [(one.name, one.steps) for one in ash.sessions()] == [("queue", 3)]
        ash.session("other").run("touch /tmp/turn; exit")
        assert all(step.wait().ok for step in (first, second, third))
        assert shell.run("echo $order").stdout == b"123\n"
    ash.session("other").close()


def test_a_caller_can_interrupt_or_hang_up(ash):
    with ash.session("callers") as shell:
        shell.run(STATE)
        with shell.spawn("echo began; sleep 908") as step:
            step.read()
        with shell.spawn("echo began; sleep 909") as step:
            step.read()
            step.signal(signal.SIGINT)
            result = step.wait()
        assert (result.exit_code, result.cause) == (130, "signaled")
        assert_kept(shell)
        assert sleepers(shell) == []


def test_closing_ends_the_steps_and_forgets_the_state(ash):
    shell = ash.session("closed")
    shell.run(STATE)
    running, waiting = shell.spawn("echo began; sleep 910"), shell.spawn("true")
    running.read()
    shell.close()
    for end in (running.wait(), waiting.wait()):
        assert (end.cause, end.shell_lost) == ("signaled", True)
    assert ash.sessions() == []
    with pytest.raises(NotFound, match="no shell named 'closed'"):
        shell.close()
    with shell:
        assert shell.run("echo $PWD $exported").stdout == b"/\n" and sleepers(shell) == []


def test_a_shell_keeps_its_user(ash):
    with ash.session("guest", user="nobody") as shell:
        assert shell.run("cd /tmp; id -un >/dev/stdout; exit").stdout == b"nobody\n"
        assert ash.session("guest", user="65534").run("id -un").stdout == b"nobody\n"
        with pytest.raises(Conflict, match="another user"):
            ash.session("guest").run("id")


def test_a_long_step(ash):
    with ash.session("long") as shell:
        assert shell.run(f"wc -c <<'END'\n{'x' * 300_000}\nEND").stdout == b"300001\n"
        with pytest.raises(LimitExceeded):
            shell.run("#" * (3 << 20))


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "-a", "a\n", "x" * 64])
def test_bad_names_are_refused(ash, name):
    with pytest.raises(InvalidInput, match="cannot name a shell"):
        ash.session(name).run("true")


def test_the_async_client(node, ash):
    async def main():
        async with AsyncClient("", home=node.home.root) as client:
            sandbox = await client.sandbox(ash.id)
            async with sandbox.session("async") as shell:
                await asyncio.gather(*(shell.run("count=$((count + 1))") for _ in range(5)))
                async with shell.spawn("echo $count") as step:
                    assert (await step.wait()).stdout == b"5\n"
                assert [one.name for one in await sandbox.sessions()] == ["async"]

    asyncio.run(main())


def test_the_command_line(node, ash):
    node.aenv("exec", "--session", "cli", ash.id, "--", "cd", "/etc")
    done = node.aenv("exec", "--session", "cli", ash.id, "--", "pwd; exit 3", check=False)
    assert (done.returncode, done.stdout) == (3, "/etc\n") and "the shell ended" in done.stderr
    assert "--workdir" in node.aenv("exec", "--session", "cli", "-w", "/", ash.id, "pwd", check=False).stderr
    assert node.out("session", "ls", "-q", ash.id) == "cli"
    node.aenv("session", "rm", ash.id, "cli")
    assert ash.sessions() == []
