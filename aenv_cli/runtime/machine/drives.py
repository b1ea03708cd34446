"""The drives that hold volumes: the guest mounts them after its start, and flushes them before a capture."""

import asyncio
from collections.abc import Iterator
from string import ascii_lowercase
from typing import NamedTuple

from aenv_cli.registry.manifest import Drive, Manifest
from aenv_cli.runtime.agent import Agent, Mount

# Every volume's drive has this size, whatever its file system's. So one boot serves all volumes.
VOLUME_DRIVE_BYTES = 1 << 40
_ANSWER_SECONDS, _FLUSH_SECONDS = 30, 120


class _Plugged(NamedTuple):
    device: str
    drive: Drive


def _plugged(manifest: Manifest) -> Iterator[_Plugged]:
    for letter, drive in zip(ascii_lowercase[1:], manifest.drives, strict=False):
        yield _Plugged(f"/dev/vd{letter}", drive)


def boot_mounts(manifest: Manifest) -> list[Mount]:
    """Return the drives that the guest's set-up mounts: all but volumes and those that are kept for them."""
    return [
        Mount(device, drive.mount_path, drive.read_only, drive.sub_path)
        for device, drive in _plugged(manifest)
        if drive.mount_path and not drive.holds
    ]


async def mount_volumes(agent: Agent, manifest: Manifest, below: str = "") -> None:
    for device, drive in sorted(_plugged(manifest), key=lambda one: one.drive.mount_path):
        if drive.holds and drive.mount_path.startswith(f"{below}/"):
            mount = Mount(device, drive.mount_path, drive.holds.read_only, drive.sub_path)
            await agent.mounts.volume(drive.name, mount, seed=drive.holds.seed and not below)


def has_writable_volumes(manifest: Manifest) -> bool:
    return any(drive.holds and not drive.holds.read_only for drive in manifest.drives)


async def flush_volumes(agent: Agent, manifest: Manifest, *, empty_journal: bool) -> None:
    """It may raise TimeoutError. With an empty journal, the next mount has nothing to replay."""
    await agent.ping(_ANSWER_SECONDS)
    async with asyncio.timeout(_FLUSH_SECONDS):
        for device, drive in _plugged(manifest):
            if drive.holds and not drive.holds.read_only:
                await agent.mounts.flush(device, drive.mount_path, empty_journal=empty_journal)


def has_newer_volumes(later: Manifest, earlier: Manifest) -> bool:
    """Whether a machine has written to a volume between two of its snapshots."""
    return any(
        new.holds and not new.holds.read_only and new.volume != old.volume
        for new, old in zip(later.drives, earlier.drives, strict=False)
    )
