"""Making the clone in which a grader runs.

What differs from the baseline is read from the clone's disk by the node, and never asked of the guest.
"""

import errno
import posixpath
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from aenv_cli.errors import Incompatible, InvalidInput
from aenv_cli.registry.convert.repairs import FileRecord, Owner, Repairs, find_repairs
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.runtime.agent import GuestFileError, Op
from aenv_cli.runtime.containers.setup import prepare
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.folders import shares_of
from aenv_cli.runtime.grading import repairing
from aenv_cli.runtime.grading.hidden import HiddenFiles
from aenv_cli.runtime.grading.paths import absolute, check_on_root_disk, own_mounts
from aenv_cli.runtime.grading.watching import watched, with_still_folders
from aenv_cli.runtime.machine.capture import capture
from aenv_cli.runtime.machine.clones import clone
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.records import Sandbox, Snapshot
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.main_process import guest_of
from aenv_cli.runtime.sandbox.memory import MemoryBudget
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.tasks import in_thread, step, uninterruptible
from aenv_cli.runtime.tenancy import RunningQuota

# The failures of a file call that come of what root has done to the guest.
_SIGNS_OF_TAMPERING = (errno.EROFS, errno.EPERM, errno.EACCES, errno.EBUSY, errno.EINVAL, errno.EUCLEAN)


@dataclass(frozen=True)
class Seal:
    """What a caller chooses about a grader's clone."""

    hidden: HiddenFiles
    protect: Sequence[str] = ()
    # What the protected paths go back to. None is the sandbox's template.
    baseline: Snapshot | None = None
    cold: bool = False
    keep_processes: bool = False
    # The grader's own, or empty for the sandbox's. Relative paths start there, and hidden files are theirs.
    cwd: str = ""
    user: str = ""


class Sealed(NamedTuple):
    guest: Guest
    tampered: list[str]


class Grading:
    def __init__(self, core: Core, saver: Saver, memory: MemoryBudget, quota: RunningQuota) -> None:
        self._layers = core.layers
        self._snapshots = core.snapshots
        self._transfers = core.transfers
        self._supervisor = core.supervisor
        self._saver = saver
        self._memory = memory
        self._quota = quota

    @contextmanager
    def hidden_files(self) -> Iterator[HiddenFiles]:
        """Their content is in a file without a name, so not even a killed node leaves it behind."""
        with step("keep the hidden files"):
            content = tempfile.TemporaryFile(dir=self._layers.root, prefix=".hidden-")  # noqa: SIM115
        with content:
            yield HiddenFiles(content)

    @asynccontextmanager
    async def sealed(self, sandbox_id: str, seal: Seal) -> AsyncIterator[Sealed]:
        """Yield a clone that is ready for its grader. The sandbox goes on, or stays paused."""
        if seal.cold and seal.keep_processes:
            raise InvalidInput("a cold grade has no processes to keep", hint="leave one of the two out")
        async with AsyncExitStack() as stack:
            lease = stack.enter_context(self._layers.lease())
            with step(f"grade sandbox {sandbox_id}"):
                sandbox, manifest = await self._state_of(sandbox_id, seal, lease)
                baseline = await self._baseline(sandbox, manifest, seal, lease)
                host = await self._supervisor.services()
                # The sandbox could read what a grader left in a folder, such as the hidden files.
                shares = shares_of(host.home, host.settings, sandbox, sealed=True)
                await stack.enter_async_context(self._quota.admit_temporary(manifest.memory_mb))
                async with self._memory.reserving():
                    instance = await stack.enter_async_context(
                        clone(host, manifest, hostname=sandbox.hostname, shares=shares)
                    )
            await stack.enter_async_context(watched(instance))
            # The clone has no proxy, and after a boot no file for the variables of its trust to name.
            unproxied = sandbox.options.model_copy(update={"egress": EgressRules()})
            guest = await guest_of(sandbox.but(options=unproxied), instance)
            _check_agent(guest)
            if manifest.frozen and not seal.keep_processes:
                await guest.agent.end_processes()
            tampered = await _repair(instance, guest, baseline, seal, lease) if baseline else []
            if sandbox.main and not manifest.frozen:
                await prepare(guest, sandbox.main.spec)
            async with with_still_folders(instance):
                yield Sealed(guest, tampered)

    async def _state_of(self, sandbox_id: str, seal: Seal, lease: Lease) -> tuple[Sandbox, Manifest]:
        """Return what the clone starts from, held by `lease`."""
        sandbox, snapshot, boots = await self._save(sandbox_id, seal)
        if not boots:
            manifest = self._snapshots.get(snapshot.id).manifest
            lease.hold_all(manifest.layers)
            return sandbox, manifest
        manifest = await self._flushed(snapshot, lease)
        # An init would start the services that the agent has installed.
        return sandbox, manifest.model_copy(
            update={"frozen": None, "init": manifest.init if seal.keep_processes else ""}
        )

    @uninterruptible
    async def _save(self, sandbox_id: str, seal: Seal) -> tuple[Sandbox, Snapshot, bool]:
        """Also return whether the clone must boot."""
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if sandbox.state == "crashed" and not seal.cold:
                error = not_running(sandbox)
                error.hint = "a cold grade boots the disk that the crash left"
                raise error
            last = self._snapshots.get(sandbox.newest_disk_id)
            # A guest does not outlive its image's init.
            ends_init = bool(last.manifest.init) and not seal.keep_processes
            boots = seal.cold or sandbox.is_stopped or ends_init
            if sandbox.state != "running":
                return sandbox, last, boots or not last.manifest.frozen
            saved = await self._saver.snapshot(sandbox, "internal", sync=boots, memory=not boots)
            return sandbox, saved, boots

    async def _flushed(self, snapshot: Snapshot, lease: Lease) -> Manifest:
        """Return a manifest whose disks are whole, and held by `lease`."""
        with self._snapshots.pinning(snapshot.id):
            manifest = (await self._transfers.synced(self._snapshots.get(snapshot.id))).manifest
            lease.hold_all(manifest.layers)
        return manifest

    async def _baseline(
        self, sandbox: Sandbox, manifest: Manifest, seal: Seal, lease: Lease
    ) -> LayerChain | None:
        """Return the disk to compare with, if there is a need. Both disks then have local files."""
        if not (seal.protect or seal.hidden.records):
            return None
        disk = (
            (await self._flushed(seal.baseline, lease)).disk
            if seal.baseline
            else self._origin(sandbox, manifest)
        )
        lease.hold_all(disk.layers)
        await self._transfers.download({*disk.layers, *manifest.disk.layers}, lease)
        return disk

    def _origin(self, sandbox: Sandbox, manifest: Manifest) -> LayerChain:
        # aenv 0.1.0 wrote no origin into its snapshots.
        started_from = self._snapshots.look_up(sandbox.template_id)
        origin = manifest.origin or (started_from.manifest.origin if started_from else None)
        if origin and all(map(self._layers.has, origin.disk.layers)):
            return origin.disk
        raise InvalidInput(
            f"cannot tell which template sandbox {sandbox.id} descends from",
            hint="give that template, or a snapshot, as the baseline",
        )


def _check_agent(guest: Guest) -> None:
    if not guest.agent.supports(Op.UNLOCK):
        raise Incompatible(
            f"cannot grade sandbox {guest.sandbox_id}: it was booted by an older aenv, "
            "whose guest agent cannot seal a clone",
            hint="a cold grade works; for new sandboxes, pull or build the template again",
        )


async def _repair(
    instance: Instance, guest: Guest, baseline: LayerChain, seal: Seal, lease: Lease
) -> list[str]:
    """Put the protected paths back, add the hidden files, and return what had been tampered with."""
    folder = posixpath.join("/", seal.cwd or guest.config.workdir)
    hidden = [replace(one, path=absolute(one.path, folder)) for one in seal.hidden.records]
    protect = [absolute(pattern, folder) for pattern in seal.protect]
    shared = [share.target for share in instance.folders.shares] if instance.folders else []
    mounts, agent = [*own_mounts(instance.manifest), *shared], guest.agent
    # The snapshot is in no catalog. The clone holds its layers, which go with it.
    disk = (await capture(instance, lambda _: None, sync=True, memory=False)).disk
    repairs = await in_thread(lambda _: find_repairs(lease, baseline, disk, protect, hidden, mounts))
    with repairs.content, _blaming_the_guest():
        check_on_root_disk([*repairs.roots, *repairs.places], mounts)
        uncovered = await repairing.uncover(agent, repairs, mounts)
        await repairing.put_back(agent.files, repairs)
        if hidden:
            await repairing.add(agent.files, await _placed(guest, hidden, repairs, seal), seal.hidden.content)
    return sorted({*repairs.tampered, *uncovered})


async def _placed(guest: Guest, hidden: list[FileRecord], repairs: Repairs, seal: Seal) -> list[FileRecord]:
    user = await guest.agent.user(seal.user or guest.config.user or "0")
    owner = Owner(user.uid, user.gid)
    return [
        replace(one, path=place or "/", owner=owner)
        for one, place in zip(hidden, repairs.places, strict=True)
    ]


@contextmanager
def _blaming_the_guest() -> Iterator[None]:
    try:
        yield
    except GuestFileError as error:
        if error.errno in _SIGNS_OF_TAMPERING:
            raise repairing.tampered_with(error.message) from None
        raise
