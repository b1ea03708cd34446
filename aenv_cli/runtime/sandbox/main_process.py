"""The part that a main process has in its sandbox's starts and snapshots. `runtime.containers` plays it."""

from typing import Protocol

from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.egress import trust_variables
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.records import Sandbox


class MainProcesses(Protocol):
    async def launched(self, sandbox: Sandbox, instance: Instance, *, run: bool) -> Sandbox:
        """Return the record with the main process that a new machine has restored, or with `run` started."""

    def saved(self, sandbox: Sandbox, manifest: Manifest) -> Manifest:
        """Add a sandbox's main process and its logs to its snapshot."""


def variables_of(sandbox: Sandbox) -> dict[str, str]:
    return {**trust_variables(sandbox.options.egress), **sandbox.options.env}


async def guest_of(sandbox: Sandbox, instance: Instance) -> Guest:
    config, env = instance.manifest.config, variables_of(sandbox)
    if sandbox.main:
        spec, env = sandbox.main.spec, {"HOSTNAME": sandbox.hostname, **env}
        config = config.model_copy(
            update={"workdir": spec.cwd or config.workdir, "user": spec.user or config.user}
        )
    return Guest(await instance.agent(), config, env, sandbox.id)
