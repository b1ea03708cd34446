"""What a node that was killed, or a host that lost power, leaves behind."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

import psutil

from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.vmm import VmProcess
from aenv_cli.runtime.vmm.process import VMM_LOG

log = logging.getLogger(__name__)


async def end_machines(folder: Path, *, but: Collection[str]) -> None:
    """Kill the VMMs that no record names, such as one that was being started, and remove their folders."""
    strays = [path for path in folder.glob("*") if path.name not in but]
    if strays:
        for pid in await asyncio.to_thread(_writers_of, [path / VMM_LOG for path in strays]):
            with contextlib.suppress(ProcessLookupError):
                await VmProcess(pid).kill()
    for path in strays:
        shutil.rmtree(path, ignore_errors=True)


def _writers_of(logs: list[Path]) -> list[int]:
    """A VMM has its log as standard error from its first moment, wherever it has moved its root since."""
    files = {(status.st_dev, status.st_ino) for status in (path.stat() for path in logs if path.exists())}
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/fd/2").stat()
            if (status.st_dev, status.st_ino) in files:
                pids.append(pid)
    return pids


def remove_partial_files(layers: Path) -> None:
    """Remove downloads and layers that were never finished. Only the node and its workers write those."""
    for path in [*layers.glob(".*"), *layers.glob("*.trash")]:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def drop_unsynced_after_reboot(catalog: Catalog) -> None:
    """Forget the snapshots whose layers a restart of the host may have torn."""
    if catalog.get_meta("boot_id") == boot_id():
        return
    with catalog.transaction():
        # Newest first, so that a sandbox falls back through a run of them.
        for snapshot in reversed(catalog.snapshots.unsynced()):
            log.warning("dropped snapshot %s: the host restarted before it was on the disk", snapshot.label)
            _fall_back(catalog, snapshot)
            catalog.snapshots.hide(snapshot.id)
            catalog.snapshots.delete_if_unused(snapshot.id)
        for sandbox in catalog.sandboxes.by_start(["running"]):
            assert sandbox.machine
            # Its pid may be another process's by now.
            catalog.sandboxes.put(sandbox.but(machine=sandbox.machine.model_copy(update={"started": -1})))
        catalog.set_meta("boot_id", boot_id())


def _fall_back(catalog: Catalog, lost: Snapshot) -> None:
    predecessor = catalog.snapshots.predecessor(lost.id)
    reason = "the host restarted before its last snapshot was on the disk"
    for sandbox in catalog.sandboxes.based_on(lost.id):
        if sandbox.salvage_id == lost.id:
            catalog.sandboxes.put(sandbox.but(salvage_id=None))
        elif predecessor:
            changed = sandbox.but(state="crashed", machine=None, snapshot_id=predecessor, crash_reason=reason)
            catalog.sandboxes.put(changed)
            catalog.sandboxes.add_event(sandbox.id, f"crashed: {reason}")
        else:
            log.warning("dropped sandbox %s: %s", sandbox.id, reason)
            catalog.sandboxes.delete(sandbox.id)
