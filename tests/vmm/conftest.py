import asyncio
from dataclasses import replace

import pytest

from aenv_cli.config import Home, Settings
from aenv_cli.errors import MissingDependency
from aenv_cli.runtime.vmm import choose_vmm


@pytest.fixture(scope="module")
def run():
    """Run coroutines on one loop, which the module's machines live on."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def settings_for(run, tmp_path_factory):
    def settings_for(vmm: str) -> Settings:
        settings = replace(Settings.load(Home.at(tmp_path_factory.mktemp("empty"))), vmm=vmm)
        if vmm == "firecracker":
            settings = replace(settings, accelerator="auto")
        try:
            run(choose_vmm(settings))
        except MissingDependency as error:
            pytest.skip(f"{vmm} cannot run here: {error}")
        return settings

    return settings_for


@pytest.fixture(scope="module", params=["qemu", "firecracker"])
def settings(request, settings_for) -> Settings:
    return settings_for(request.param)
