"""The services that machines run on: a hypervisor, the storage process and the network."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from aenv_cli.architectures import HOST, Architecture, default_architecture
from aenv_cli.config import Home, Settings
from aenv_cli.errors import InvalidInput, MissingDependency
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.boot import BootImage, find_kernel, prepare_boot_image
from aenv_cli.runtime.extension import Extension
from aenv_cli.runtime.machine.outages import Urgency
from aenv_cli.runtime.network import Network
from aenv_cli.runtime.records import MachineRecord
from aenv_cli.runtime.storage import Storage
from aenv_cli.runtime.vmm import Rates, Vmm, cgroups, choose_vmm, end_machines
from aenv_cli.runtime.vmm.choice import Choice, find_emulator
from aenv_cli.runtime.vmm.process import start_time

log = logging.getLogger(__name__)


def machines_folder(home: Home) -> Path:
    return home.run / "machines"


async def start_storage(home: Home, settings: Settings) -> Storage:
    return await Storage.start(
        run_dir=home.run,
        layers_dir=home.layers,
        cache_dir=home.cache,
        remotes_dir=home.remotes,
        cache_bytes=settings.cache_mb << 20,
        log_path=home.logs / "storage.log",
        block_device=settings.block_device,
    )


async def _choose_for(machines: Collection[MachineRecord], settings: Settings) -> Choice:
    """Only the VMM that started a machine can adopt it, so that one wins over the settings."""
    native = (one for one in machines if one.platform.architecture == HOST)
    in_use = next((one.platform.vmm for one in native if start_time(one.pid) == one.started), "")
    if not in_use or settings.vmm in ("auto", "null", in_use):
        choice = await choose_vmm(settings)
        if in_use in ("", choice.vmm.platform.vmm):
            return choice
    log.warning("keeping to %s until `aenv daemon stop`: sandboxes run on it", in_use)
    return await choose_vmm(replace(settings, vmm=cast(Any, in_use)))


@dataclass
class HostServices:
    home: Home
    settings: Settings
    layers: LayerStore
    # For guests of the host's own architecture.
    vmm: Vmm
    storage: Storage
    network: Network
    # The guest kernel's setting, which depends on the VMM that was chosen.
    kernel: str
    cgroup_parents: list[cgroups.Parent]
    urgency: Urgency = field(default_factory=Urgency)
    _emulators: dict[Architecture, Vmm] = field(default_factory=dict)

    @classmethod
    async def start(
        cls, home: Home, settings: Settings, layers: LayerStore, machines: Collection[MachineRecord]
    ) -> "HostServices":
        """`machines` are those that an earlier node left running."""
        choice = await _choose_for(machines, settings)
        log.info("%s", choice.reason)
        machines_folder(home).mkdir(mode=0o700, exist_ok=True)
        storage = await start_storage(home, settings)
        try:
            network = await Network.start(
                mode=settings.network,
                run_dir=home.run,
                open_to_guests=settings.open_to_guests,
                subnet=settings.subnet,
                pool_size=4,
                user_mode_available=not choice.vmm.needs_tap,
                keep=[one.name for one in machines],
                proxy_log=home.logs / "proxy.log",
            )
        except BaseException:
            await (storage.close() if machines else storage.stop())
            raise
        parents = cgroups.find_parents() if settings.cgroups else []
        return cls(home, settings, layers, choice.vmm, storage, network, choice.kernel, parents)

    @cached_property
    def extension(self) -> Extension | None:
        return Extension.of(self.home, self.settings, self.network)

    def require_extension(self) -> Extension:
        if not self.extension:
            raise InvalidInput(
                "this node has no extension to take the sandbox's customExtensionParams",
                hint="set custom_extension_url, or start with the parameters {}",
            )
        return self.extension

    @cached_property
    def machines(self) -> Path:
        return machines_folder(self.home)

    @cached_property
    def default_architecture(self) -> Architecture:
        return default_architecture(self.settings.platform)

    def vmm_for(self, architecture: Architecture) -> Vmm:
        """The emulator is looked for at the first need, so that a node without one runs its own guests."""
        if architecture == HOST:
            return self.vmm
        if architecture not in self._emulators:
            self._emulators[architecture] = find_emulator(self.settings, architecture)
        return self._emulators[architecture]

    def platforms(self) -> list[Platform]:
        """List what this host can run, with its default first."""
        platforms = [self.vmm_for(self.default_architecture).platform]
        for architecture in set(Architecture) - {self.default_architecture}:
            with suppress(MissingDependency):
                platforms.append(self.vmm_for(architecture).platform)
        return platforms

    def default_cpus(self, architecture: Architecture) -> int:
        is_emulated = architecture != HOST or self.vmm.platform.accelerator == "emulation"
        return self.settings.cpus or (1 if is_emulated else 2)

    @property
    def write_limit(self) -> int | None:
        return self.settings.disk_write_limit_mb << 20 or None

    @cached_property
    def rates(self) -> Rates:
        settings = self.settings
        return Rates(
            settings.disk_mb_per_second << 20, settings.disk_iops, settings.network_mb_per_second << 20
        )

    async def boot_image(self, architecture: Architecture) -> BootImage:
        setting = self.kernel if architecture == HOST else self.settings.foreign_kernel
        transport = self.vmm_for(architecture).transport
        return await asyncio.to_thread(
            lambda: prepare_boot_image(find_kernel(setting, architecture), transport)
        )

    async def restart_storage(self) -> None:
        self.storage = await start_storage(self.home, self.settings)

    async def stop(self) -> None:
        try:
            if self.extension:
                await self.extension.hooks.close()
            await self.network.stop()
        finally:
            await self.storage.stop()
        await end_machines(machines_folder(self.home), but=())
        machines_folder(self.home).rmdir()


# Starts them at the first call.
GetServices = Callable[[], Awaitable[HostServices]]
