"""A template that has mounted some volumes ahead of need, so that a start with them is a plain restore."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.machine.capture import capture
from aenv_cli.runtime.machine.clones import clone
from aenv_cli.runtime.machine.services import HostServices


def mounts_key(manifest: Manifest) -> Hashable:
    """All that a guest can tell of its volumes. Copies of one volume, and empty ones, look the same to it."""
    mounts = (
        (drive.mount_path, drive.sub_path, drive.holds.read_only, drive.holds.seed)
        for drive in manifest.drives
        if drive.holds
    )
    return (*manifest.chains, *mounts)


@dataclass(frozen=True)
class Premounted:
    """It is in no catalog. Only a lease keeps its layers."""

    saved: Manifest
    resources: ExitStack

    @classmethod
    async def make(cls, host: HostServices, manifest: Manifest) -> Self:
        """`manifest` awaits its volumes."""
        with ExitStack() as resources:
            lease = resources.enter_context(host.layers.lease())
            lease.hold_all(manifest.layers)
            async with clone(host, manifest, hostname="template") as instance:
                saved = await capture(
                    instance, lambda result: lease.hold_all(result.manifest.layers), sync=True, go_on=False
                )
            return cls(saved, resources.pop_all())

    def applied_to(self, manifest: Manifest) -> Manifest:
        """Give this state to a manifest with the same `mounts_key`. Its drives keep their volumes' IDs."""
        assert manifest.frozen and self.saved.frozen
        drives = tuple(
            own.model_copy(update={"volume": saved.volume})
            for own, saved in zip(manifest.drives, self.saved.drives, strict=True)
        )
        frozen = self.saved.frozen.model_copy(update={"prefetch": manifest.frozen.prefetch})
        return manifest.model_copy(update={"disk": self.saved.disk, "drives": drives, "frozen": frozen})

    async def destroy(self) -> None:
        self.resources.close()
