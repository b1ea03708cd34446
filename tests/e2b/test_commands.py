"""Commands and terminals, through the newest Python SDK."""

import asyncio
from pathlib import Path

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)

from tests.support.oci import push_to, tar_of, write_layout
from tests.support.sdks import eventually
from tests.support.servers import registry_server

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def sleepers(sandbox) -> int:
    return int(sandbox.commands.run("cat /proc/[0-9]*/comm 2>/dev/null | grep -cx sleep || true").stdout)


def test_streams_exit_code_user_folder_and_variables(server):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    script = 'echo "$A $B $E2B_SANDBOX_ID"; echo "$(id -un) $PWD" >&2; exit 3'
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run(script, envs={"B": "command"})
    assert failed.value.exit_code == 3
    assert failed.value.stdout == f"sandbox command {sandbox.sandbox_id}\n"
    assert failed.value.stderr == "user /home/user\n"
    assert sandbox.commands.run("id -un; echo $HOME", user="root").stdout == "root\n/root\n"
    assert sandbox.commands.run("pwd", cwd="..").stdout == "/home\n"
    with pytest.raises(InvalidArgumentException, match="/absent"):
        sandbox.commands.run("true", cwd="/absent")
    with pytest.raises(AuthenticationException, match="stranger"):
        sandbox.commands.run("true", user="stranger")


def test_input_reaches_a_command_with_or_without_a_listener(sandbox):
    handle = sandbox.commands.run("cat > typed; wc -c < typed", background=True, stdin=True, envs={"A": "b"})
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (
        handle.pid,
        "cat > typed; wc -c < typed",
        {"A": "b"},
    )
    sandbox.commands.send_stdin(handle.pid, "a" * 600_000)
    handle.disconnect()
    sandbox.commands.send_stdin(handle.pid, "b" * 600_000)
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.close_stdin(handle.pid)
    assert again.wait().stdout == "1200000\n"
    assert sandbox.files.read("typed") == "a" * 600_000 + "b" * 600_000
    assert not sandbox.commands.kill(handle.pid)
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(99999)


def test_a_kill_or_a_timeout_ends_the_whole_group(sandbox):
    handle = sandbox.commands.run("sleep 500 & sleep 500 | cat", background=True)
    eventually(lambda: sleepers(sandbox) == 2)
    assert handle.kill()
    eventually(lambda: sleepers(sandbox) == 0)
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 500 & sleep 500 | cat", timeout=1)
    eventually(lambda: sleepers(sandbox) == 0)


def test_a_timeout_holds_in_a_fork_and_spares_a_detached_service(sandbox):
    sandbox.commands.run("nohup tail -f /dev/null >/dev/null 2>&1 &", timeout=3)
    sandbox.commands.run("sleep 500", background=True, timeout=4).disconnect()
    (fork,) = sandbox.fork(timeout=120)
    eventually(lambda: not fork.commands.list())
    assert fork.commands.run("grep -lx tail /proc/[0-9]*/comm | wc -l").stdout == "1\n"


def test_output_that_nobody_reads_does_not_hold_the_command_up(sandbox):
    handle = sandbox.commands.run("head -c 20000000 /dev/zero; touch done", background=True, timeout=0)
    eventually(lambda: sandbox.files.exists("done"))
    assert len(handle.wait().stdout) == 20_000_000


def test_terminal(server):
    sandbox = Sandbox.create(envs={"PATH": f"/opt/tools:{SYSTEM_PATH}"})
    terminal = sandbox.pty.create(PtySize(cols=80, rows=24))
    sandbox.pty.resize(terminal.pid, PtySize(cols=123, rows=45))
    sandbox.pty.send_stdin(terminal.pid, b'echo "<$(stty size) ${PATH%%:*} $PROMPT_COMMAND>"; exit\n')
    shown = bytearray()
    assert terminal.wait(on_pty=shown.extend).exit_code == 0
    assert b"<45 123 /opt/tools >" in shown


def test_path_outlasts_debians_profile_and_keeps_what_the_users_profile_adds(server):
    sandbox = Sandbox.create(envs={"PATH": f"/opt/tools:{SYSTEM_PATH}"})
    assert sandbox.commands.run("echo $PATH", user="root").stdout == f"/opt/tools:{SYSTEM_PATH}\n"
    sandbox.files.make_dir(".local/bin")
    assert sandbox.commands.run("echo $PATH").stdout.startswith(
        f"/home/user/.local/bin:/opt/tools:{SYSTEM_PATH}"
    )


def test_an_image_without_bash_named_in_the_metadata_keeps_its_env_and_workdir(server, tmp_path):
    files = {
        "bin": None,
        "bin/busybox": Path("/bin/busybox").read_bytes(),
        "bin/sh": "busybox",
        "etc": None,
        "etc/profile": b"export PATH=/usr/bin:/bin\n",
        "opt": None,
        "opt/tool": b'#!/bin/sh\necho "$FLAVOUR in $PWD"\n',
    }
    config = {"Env": ["PATH=/opt:/bin", "FLAVOUR=plain"], "WorkingDir": "/testbed"}
    with registry_server(tmp_path / "registry") as registry:
        image = push_to(registry, write_layout(tmp_path / "image", [tar_of(files)], config), "task:1")
        sandbox = Sandbox.create(metadata={"trainer/image": image, "trainer/size": "md"}, request_timeout=240)
    assert sandbox.commands.run("tool").stdout == "plain in /testbed\n"
    assert sandbox.files.read("/etc/profile") == "export PATH=/usr/bin:/bin\n"
    terminal = sandbox.pty.create(PtySize(cols=80, rows=24))
    sandbox.pty.send_stdin(terminal.pid, b"tool; exit\n")
    shown = bytearray()
    terminal.wait(on_pty=shown.extend)
    assert b"plain in /testbed" in shown
    assert Sandbox.create(image).get_info().template_id == sandbox.get_info().template_id


def test_async_client(server):
    async def work():
        sandbox = await AsyncSandbox.create()
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", events.put_nowait)
        await sandbox.files.write("square.py", "import sys; print(int(sys.argv[1]) ** 2)")
        assert (await events.get()).name == "square.py"
        await watch.stop()
        results = await asyncio.gather(*(sandbox.commands.run(f"python3 -S square.py {n}") for n in range(4)))
        assert [result.stdout for result in results] == ["0\n", "1\n", "4\n", "9\n"]
        endless = await sandbox.commands.run("sleep 500", background=True)
        await sandbox.kill()
        with pytest.raises(TimeoutException, match="killed"):
            await endless.wait()

    asyncio.run(work())
