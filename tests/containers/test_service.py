"""What the protocols build on, with real guests and a node in this process."""

import asyncio
import functools
import hashlib
import os
import signal
import socket
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from aenv_cli.config import Home, Settings
from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.runtime.agent import CommandNotFound, NotExecutable
from aenv_cli.runtime.containers import Exit, signal_number
from aenv_cli.runtime.containers.specs import shape_for
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import GuestSettings, HealthCheck, MainSpec, PublishedPort, SandboxOptions
from tests.support.node import SMALL
from tests.support.seeds import quick_boots, seed_home


class Rig:
    def __init__(self, runner, node):
        self.runner, self.node, self.containers = runner, node, node.containers
        self.tiny = node.snapshots.find("tiny")

    async def create(self, *argv, ports=(), **fields):
        spec = MainSpec(argv=argv, **fields)
        snapshot = await self.containers.sized(self.tiny, spec)
        options = SandboxOptions(timeout=0, ports=ports)
        return (await self.containers.create(snapshot, options, spec, template=self.tiny)).id

    async def run(self, script, **fields):
        created = await self.create("sh", "-c", script, **fields)
        await self.containers.start(created)
        return created

    async def text(self, reference, **selection):
        batches = self.containers.logs(reference, **selection)
        return b"".join([line.data async for batch in batches for line in batch])

    async def until(self, reference, condition):
        async with asyncio.timeout(120):
            while not condition(sandbox := self.node.sandboxes.find(reference)):
                await asyncio.sleep(0.05)
        return sandbox

    async def clear(self):
        for sandbox in list(self.node.sandboxes.by_start()):
            await self.containers.settle(sandbox.id)
            if self.node.sandboxes.get(sandbox.id):
                await self.node.sandboxes.remove(sandbox.id)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    root = tmp_path_factory.mktemp("containers") / "home"
    seed_home(root, "tiny", SMALL)
    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        for name, value in (SMALL | quick_boots(SMALL) | {"AENV_CONTAINER_MEMORY_MB": "256"}).items():
            patch.setenv(name, value)
        home, stack = Home.at(root), AsyncExitStack()
        yield Rig(runner, runner.run(stack.enter_async_context(Node.open(home, Settings.load(home)))))
        runner.run(stack.aclose())


def on_the_node(test):
    @functools.wraps(test)
    def run(rig, **arguments):
        try:
            rig.runner.run(test(rig, **arguments))
        finally:
            rig.runner.run(rig.clear())

    return run


@on_the_node
async def test_one_who_attaches_before_the_start_gets_all_of_a_container_that_removes_itself(rig):
    data = os.urandom(1_500_000)
    created = await rig.create(
        "sh", "-c", "cat; echo end >&2; exit 3", stdin=True, stdin_once=True, auto_remove=True
    )
    assert rig.node.sandboxes.find(created).machine is None
    removed = rig.containers.wait(created, "removed")
    with rig.containers.attach(created) as attached:

        async def feed():
            await attached.write(data)
            await attached.close_stdin()

        feeding = asyncio.create_task(feed())
        await rig.containers.start(created)
        entries = [entry async for entry in attached]
        await feeding
    assert await removed == Exit(3)
    out, err = (b"".join(one.data for one in entries if one.stream == name) for name in ("stdout", "stderr"))
    assert (hashlib.sha256(out).digest(), err) == (hashlib.sha256(data).digest(), b"end\n")
    assert rig.node.sandboxes.get(created) is None
    assert not (rig.node.home.output / created).exists()


@pytest.mark.long
@on_the_node
async def test_files_are_reached_without_running_the_main_process_and_changes_stay(rig):
    created = await rig.create("sh", "-c", "cat /in; echo ran >>/runs; pwd", cwd="/new/folder")
    async with rig.containers.disk(created) as guest:
        await guest.agent.files.write("/in", b"first\n")
    assert rig.node.sandboxes.find(created).status == "created"
    await rig.containers.start(created)
    assert await rig.containers.wait(created) == Exit(0)

    async with rig.containers.disk(created) as guest:
        assert await guest.agent.files.read("/runs") == b"ran\n"
        await guest.agent.files.write("/in", b"second\n")
    assert rig.node.sandboxes.find(created).status == "exited"
    with pytest.raises(Conflict, match="exited"):
        async with rig.node.sandboxes.guest(created, wake=True):
            pass
    await rig.containers.start(created)
    assert await rig.text(created, follow=True) == b"first\n/new/folder\nsecond\n/new/folder\n"


@pytest.mark.long
@on_the_node
async def test_a_machine_for_the_files_ends_by_itself_and_a_paused_container_is_paused_again(rig):
    created = await rig.create("sh", "-c", "cat /in; exec sleep 999")
    async with rig.containers.disk(created) as guest:
        await guest.agent.files.write("/in", b"kept\n")
    parked = await rig.until(created, lambda one: not one.machine)
    assert parked.status == "created"
    assert rig.node.snapshots.get(parked.snapshot_id).manifest.frozen
    await rig.containers.start(created)
    await rig.node.sandboxes.pause(created)
    async with rig.containers.disk(created) as guest:
        assert await guest.agent.files.read("/in") == b"kept\n"
    assert rig.node.sandboxes.find(created).status == "paused"
    async with rig.containers.disk(created):
        assert rig.containers.keep_awake(created)
    assert rig.node.sandboxes.find(created).status == "running"
    await rig.containers.kill(created)
    assert await rig.containers.wait(created) == Exit(137)


@pytest.mark.long
@on_the_node
async def test_a_container_that_is_starting_is_not_removed_as_a_stopped_one(rig):
    created = await rig.create("sleep", "999")
    starting = asyncio.create_task(rig.containers.start(created))
    while not rig.node.sandboxes.starts.under_way:
        await asyncio.sleep(0)
    assert rig.node.sandboxes.find(created).status == "created"
    assert not await rig.containers.remove_if_stopped(created)
    assert await starting


@pytest.mark.long
@on_the_node
async def test_a_write_that_a_stop_may_have_missed_is_no_success(rig):
    running = await rig.run("exec sleep 999")

    async def write_while_it_stops():
        async with rig.containers.disk(running, writes=True) as guest:
            await guest.agent.files.write("/late", b"x")
            await rig.containers.kill(running)

    with pytest.raises(Conflict, match="stopped meanwhile"):
        await write_while_it_stops()


@on_the_node
async def test_a_program_that_cannot_run_fails_the_start(rig):
    for program, error, status in (("nosuch", CommandNotFound, 127), ("/etc", NotExecutable, 126)):
        created = await rig.create(program)
        ended = rig.containers.wait(created, "next-exit")
        with pytest.raises(error):
            await rig.containers.start(created)
        assert (await ended).code == status
        failed = rig.node.sandboxes.find(created)
        assert (failed.status, failed.machine, program in failed.main.error) == ("created", None, True)


@pytest.mark.long
@on_the_node
async def test_a_start_that_fails_leaves_only_the_disk(rig):
    created = await rig.create("nosuch", guest=GuestSettings(tmpfs={"/home": ()}))
    async with rig.containers.disk(created, writes=True) as guest:
        await guest.agent.files.write("/home/in", b"kept")
    with pytest.raises(CommandNotFound):
        await rig.containers.start(created)
    async with rig.containers.disk(created) as guest:
        assert await guest.agent.files.read("/home/in") == b"kept"


@on_the_node
async def test_a_terminal_is_resized_and_a_stop_kills_after_its_grace_and_frees_the_ports(rig):
    script = (
        "trap 'echo term' TERM; trap 'stty size' USR1; echo $HOSTNAME $(hostname); while :; do read x; done"
    )
    port = PublishedPort(address="127.0.0.1", host_port=0, guest_port=80)
    created = await rig.create("sh", "-c", script, tty=True, stdin=True, hostname="box", ports=(port,))
    with rig.containers.attach(created) as attached:
        chunks, seen = aiter(attached), b""
        await rig.containers.start(created)
        while b"box box" not in seen:
            seen += (await anext(chunks)).data
        address = ("127.0.0.1", rig.node.sandboxes.find(created).options.ports[0].host_port)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(address)
        await rig.containers.resize(created, 111, 22)
        await rig.containers.kill(created, signal_number("usr1"))
        await attached.write(b"\n")
        while b"22 111" not in seen:
            seen += (await anext(chunks)).data
        assert await rig.containers.stop(created, timeout=0.5)
    assert await rig.containers.wait(created) == Exit(137)
    assert not await rig.containers.stop(created)
    socket.create_server(address).close()


@on_the_node
async def test_a_crash_frees_the_ports_and_a_start_takes_them_again(rig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    port = PublishedPort(address=address[0], host_port=address[1], guest_port=80)
    running = await rig.run("exec sleep 999", ports=(port,))
    os.kill(rig.node.sandboxes.find(running).machine.pid, signal.SIGKILL)
    assert (await rig.containers.wait(running)).code == 137
    await rig.containers.settle(running)
    await asyncio.sleep(0.05)
    with socket.create_server(address), pytest.raises(Conflict, match="cannot publish"):
        await rig.containers.start(running)
    await rig.containers.start(running)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(address)


@pytest.mark.long
@on_the_node
async def test_health_follows_the_checks_which_leave_a_paused_container_alone(rig):
    check = HealthCheck(argv=("cat", "/ready"), interval=0.1, retries=2)
    running = await rig.run("exec sleep 999", health=check)
    health = (await rig.until(running, lambda one: one.main.health.status == "unhealthy")).main.health
    assert health.failures >= 2
    assert (health.results[-1].exit_code, "/ready" in health.results[-1].output) == (1, True)
    async with rig.containers.disk(running) as guest:
        await guest.agent.files.write("/ready.new", b"yes")  # A check must not find it empty.
        await guest.agent.files.rename("/ready.new", "/ready")
    await rig.until(running, lambda one: one.main.health.status == "healthy")
    await rig.node.sandboxes.pause(running)
    paused = rig.node.sandboxes.find(running)
    await asyncio.sleep(0.3)
    assert rig.node.sandboxes.find(running) == paused
    assert (paused.main.health.failures, paused.main.health.results[-1].output) == (0, "yes")


@on_the_node
async def test_limits_hold_for_the_main_process_and_the_other_commands(rig):
    hog = "dd if=/dev/zero of=/dev/null bs=40M count=1"
    limits = {"memory_limit": 16 << 20, "cpu_limit": 0.5, "pids_limit": 50}
    created = await rig.run(f"read go; exec {hog}", stdin=True, **limits)
    assert rig.node.sandboxes.find(created).snapshot_id == rig.tiny.id
    async with rig.node.sandboxes.guest(created) as guest:
        assert (await guest.agent.run(replace(guest.command(hog.split()), id="hog"))).exit_code == 137
        assert await guest.agent.files.read("/sys/fs/cgroup/aenv/cpu.max") == b"50000 100000\n"
        assert await guest.agent.files.read("/sys/fs/cgroup/aenv/pids.max") == b"50\n"
    with rig.containers.attach(created) as attached:
        await attached.write(b"\n")
    assert await rig.containers.wait(created) == Exit(137, oom_killed=True)


@pytest.mark.long
@on_the_node
async def test_a_restart_spares_a_container_that_removes_itself(rig):
    running = await rig.run("echo run >>/runs; cat /runs; exec sleep 999", auto_remove=True)
    await anext(rig.containers.logs(running, follow=True))
    await rig.containers.restart(running)
    assert rig.node.sandboxes.find(running).main.runs == 2
    async for _ in rig.containers.logs(running, follow=True):
        if await rig.text(running) == b"run\n" * 3:
            await rig.containers.stop(running)
    assert rig.node.sandboxes.get(running) is None


@pytest.mark.parametrize(
    ("limit_mb", "memory_mb"), [(0, 4096), (32, 256), (128, 256), (256, 4096), (3000, 4096), (4096, 8192)]
)
def test_a_few_sizes_of_machine_serve_all_limits(rig, limit_mb, memory_mb):
    spec = MainSpec(argv=("true",), memory_limit=limit_mb << 20)
    assert shape_for(spec, rig.tiny.manifest, 4096).memory_mb == memory_mb


def test_signals_are_read_as_users_write_them():
    assert [signal_number(name) for name in ("SIGTERM", "term", "15", "SIGRTMIN+3")] == [15, 15, 15, 37]
    for name in ("", "0", "65", "SIG", "nosuch"):
        with pytest.raises(InvalidInput, match="invalid signal"):
            signal_number(name)
