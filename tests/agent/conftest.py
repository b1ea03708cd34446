import asyncio
import inspect
import shutil

import pytest

from aenv_cli.runtime.agent import GuestNetwork
from aenv_cli.runtime.vmm import Disk
from tests.agent.machines import Guest, busybox_tree, make_disk


@pytest.fixture(scope="package", autouse=True)
def runner():
    """One event loop for the package, since its guests are shared."""
    with asyncio.Runner() as shared:
        yield shared


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["runner"].run(pyfuncitem.obj(**arguments))
    return True


@pytest.fixture(scope="package")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def guest(runner, scratch):
    booted = runner.run(Guest.boot(scratch / "vm", [Disk(make_disk(busybox_tree(scratch / "root")))]))
    try:
        agent = runner.run(booted.connect())
        runner.run(agent.setup(network=GuestNetwork("10.0.2.15", 24, "10.0.2.2", "10.0.2.3")))
        yield booted
    finally:
        runner.run(booted.stop())


@pytest.fixture
def agent(runner, guest):
    """A session of its own in the shared guest."""
    guest.agents[-1].close()
    return runner.run(guest.connect())


@pytest.fixture
def restore(runner):
    guests = []

    async def restore_one(snapshot):
        guests.append(await snapshot.restore())
        return guests[-1]

    yield restore_one
    for restored in guests:
        runner.run(restored.stop())


@pytest.fixture(scope="package")
def snapshot(runner, guest, scratch):
    return runner.run(guest.snapshot(scratch / "snapshot"))


@pytest.fixture
def clone(runner, restore, snapshot):
    """A guest that the test may wreck."""
    return runner.run(restore(snapshot))
