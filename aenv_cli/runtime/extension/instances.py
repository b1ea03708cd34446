"""Telling the extension of each machine's start, and of its end even if the node dies between the two."""

import asyncio
import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError
from aenv_cli.runtime.extension.hooks import Hooks, Params
from aenv_cli.runtime.network import Network

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    """What a sandbox brings to the start of its machine."""

    sandbox_id: str
    params: Params
    # For the kernel, if it boots.
    boot_args: str


class Extension:
    """A machine's name is its `sandboxInstanceId`. While a stop is owed, there is a file SANDBOX.MACHINE."""

    def __init__(self, hooks: Hooks, network: Network, folder: Path) -> None:
        self.hooks = hooks
        self._network = network
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self._sandboxes = {path.suffix[1:]: path.stem for path in folder.iterdir()}

    @classmethod
    def of(cls, home: Home, settings: Settings, network: Network) -> Self | None:
        if not settings.custom_extension_url:
            return None
        hooks = Hooks(settings.custom_extension_url, settings.custom_extension_timeout_ms)
        return cls(hooks, network, home.run / "extension")

    async def start(self, machine: str, launch: Launch, *, boots: bool) -> str:
        """Call it once the machine has its network. Return what to add to the kernel's arguments."""
        (self._folder / f"{launch.sandbox_id}.{machine}").touch()
        self._sandboxes[machine] = launch.sandbox_id
        namespace, address = self._network.lend(machine)
        body: Params = {
            "sandboxId": launch.sandbox_id,
            "sandboxInstanceId": machine,
            "networkNamespacePath": namespace,
            "hostInteractionIp": address,
            "customExtensionParams": launch.params,
        }
        if boots:
            return (await self.hooks.ask("start-fresh", body)).boot_args or ""
        await self.hooks.post("start-resume", body)
        return ""

    async def stop(self, machine: str) -> None:
        """Call it once the VMM has ended, while the machine still has its network. It never fails."""
        if not (sandbox_id := self._sandboxes.pop(machine, "")):
            return
        self._network.lend(machine)  # An earlier node may have lent it.
        try:
            await self.hooks.post("stop", {"sandboxId": sandbox_id, "sandboxInstanceId": machine})
        except AenvError as error:
            log.warning("%s", error, extra={"sandbox": sandbox_id})
        (self._folder / f"{sandbox_id}.{machine}").unlink(missing_ok=True)

    async def stop_all(self, *, but: Collection[str]) -> None:
        await asyncio.gather(*(self.stop(machine) for machine in self._sandboxes.keys() - set(but)))
