"""Who may use a block volume: one writer, or any number of readers.

A sandbox writes to a layer of its own, on top of the volume's. So nothing is ever written twice, and all that
has to be settled is whose drive counts as the volume's newest content. That is the drive with the volume's
lease. Its content goes back into the volume when the sandbox is removed, or when another wants the volume and
the sandbox has stopped. A claim counts only for as long as its sandbox's node says so, which makes the claims
of a killed node harmless.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.runtime.catalog.volumes import Claim, Volume
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.capture import with_disks
from aenv_cli.runtime.projects import unscoped
from aenv_cli.runtime.records import Sandbox, new_id, now
from aenv_cli.runtime.volumes.contents import Contents
from aenv_cli.runtime.volumes.directory import Directory, Question, Standing, Wish, no_volume


def is_holding(sandbox: Sandbox) -> bool:
    """A paused or crashed one can go on where it was. One whose main process has ended starts afresh."""
    return not sandbox.main or sandbox.main.status == "running"


def in_use(volume: Volume, sandbox_id: str, verb: str) -> Conflict:
    return Conflict(
        f"volume {volume.label} is in use: sandbox {sandbox_id} {verb} it",
        hint=f"remove that sandbox, or use a copy: `aenv volume create NAME --from-volume {volume.label}`",
    )


class Claims:
    def __init__(
        self,
        core: Core,
        directory: Directory,
        contents: Contents,
        end_machine: Callable[[Sandbox], Awaitable[Sandbox]],
    ) -> None:
        """`end_machine` saves the disks of a stopped sandbox that still has a machine."""
        self._core = core
        self._directory = directory
        self._contents = contents
        self._end_machine = end_machine
        self._launching: set[str] = set()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @contextmanager
    def launching(self, sandbox_id: str) -> Iterator[None]:
        """Make a sandbox's claims count before its record shows that they do."""
        self._launching.add(sandbox_id)
        try:
            yield
        finally:
            self._launching.discard(sandbox_id)

    def new(self, sandbox_id: str, *, read_only: bool) -> Claim:
        return Claim(sandbox_id=sandbox_id, read_only=read_only, node=self._core.node_id)

    async def register(self, volume_id: str, claim: Claim) -> Volume:
        """Keep a volume from being removed, and take no place."""
        while not (volume := await self._try(await self._get(volume_id), claim)):
            pass
        return volume

    async def acquire(self, volume_id: str, claim: Claim) -> Volume:
        """Take the writer's place or a reader's, or raise Conflict."""
        while True:
            volume = await self._get(volume_id)
            if volume.writer not in ("", claim.sandbox_id):
                await self._unseat_writer(volume)
                continue
            if not claim.read_only:
                await self._check_no_readers(volume, claim.sandbox_id)
            is_new_writer = not (claim.read_only or volume.writer)
            changes: dict[str, object] = {"is_blank": False} if volume.is_blank else {}
            changes |= {"writer": claim.sandbox_id, "lease": new_id()} if is_new_writer else {}
            if acquired := await self._try(volume, claim, **changes):
                return acquired

    async def _get(self, volume_id: str) -> Volume:
        if volume := await self._directory.get(volume_id):
            return volume
        raise no_volume(volume_id)

    async def _try(self, volume: Volume, claim: Claim, **changes: object) -> Volume | None:
        # A crowd of readers would otherwise fail each other's writes again and again.
        async with self._turns.setdefault(volume.id, asyncio.Lock()):
            if not changes and claim.read_only and not (fresh := await self._get(volume.id)).writer:
                volume = fresh
            after = volume.but(unused_since=None, **changes)
            return after if await self._directory.replace(volume, after, claim) else None

    async def _unseat_writer(self, volume: Volume) -> None:
        if await self._ask(volume, volume.writer, "place") == "holding":
            raise in_use(volume, volume.writer, "writes to")
        # This fails, as it should, if the writer has just saved its content or started again.
        await self._directory.replace(volume, volume.but(writer=""))

    async def _check_no_readers(self, volume: Volume, writer: str) -> None:
        for claim in await self._directory.claims(volume.id):
            is_reader = claim.read_only and claim.sandbox_id != writer
            if is_reader and await self._ask(volume, claim.sandbox_id, "place", claim.node) == "holding":
                raise in_use(volume, claim.sandbox_id, "reads")

    async def standing(self, volume: Volume) -> list[Claim]:
        """Return the claims whose sandboxes exist."""
        return [
            claim
            for claim in await self._directory.claims(volume.id)
            if await self._ask(volume, claim.sandbox_id, "nothing", claim.node) != "gone"
        ]

    async def saved(self, volume: Volume) -> Volume:
        """Return the volume once its content has all that its writer has written so far."""
        if not volume.writer:
            return volume
        await self._ask(volume, volume.writer, "content")
        return await self._get(volume.id)

    async def _ask(self, volume: Volume, sandbox_id: str, wants: Wish, node: str = "") -> Standing:
        if not node:
            claims = await self._directory.claims(volume.id)
            node = next((claim.node for claim in claims if claim.sandbox_id == sandbox_id), "")
        question = Question(volume_id=volume.id, sandbox_id=sandbox_id, wants=wants)
        return await self._directory.ask(question, node, self.answer)

    async def answer(self, question: Question) -> Standing:
        """Speak for a sandbox of this node, and first give up what is wanted if it can."""
        with unscoped(), suppress(NotFound):
            sandbox = self._core.records.get(question.sandbox_id)
            is_launching = question.sandbox_id in self._launching
            if not sandbox:
                return "holding" if is_launching else "gone"
            holds = is_launching or is_holding(sandbox)
            if question.wants == "nothing" or (holds and question.wants == "place"):
                return "holding" if holds else "stopped"
            async with self._core.supervisor.locked(sandbox.id) as sandbox:
                if not (holds := is_holding(sandbox)):
                    sandbox = await self._end_machine(sandbox)
                if not holds or question.wants == "content":
                    await self._save(sandbox, question.volume_id, lets_go=not holds)
                return "holding" if holds else "stopped"
        return "holding" if self._core.records.get(question.sandbox_id) else "gone"

    async def newest(self, sandbox: Sandbox, volume: Volume, lease: Lease) -> LayerChain | None:
        """Return the sandbox's drive, held by `lease`, if that is the volume's newest content."""
        return self._drive_in(await self._disks_of(sandbox, lease), volume)

    async def _disks_of(self, sandbox: Sandbox, lease: Lease, *, for_good: bool = False) -> Manifest:
        """The caller holds its lock. With `for_good` its guest ends first, so that no write comes after."""
        if instance := self._core.running.get(sandbox.id):
            await instance.flush_volumes(empty_journal=True)
            if for_good:
                instance.machine.process.send_kill()
            manifest = with_disks(instance.manifest, await instance.seal_disks())
        else:
            manifest = self._core.snapshots.get(sandbox.newest_disk_id).manifest
        lease.hold_all(layer for drive in manifest.drives for layer in drive.volume.layers)
        return manifest

    @staticmethod
    def _drive_in(manifest: Manifest, volume: Volume) -> LayerChain | None:
        leased = (one for one in manifest.drives if one.holds and one.holds.lease == volume.lease)
        return next((one.volume for one in leased if one.holds and one.holds.id == volume.id), None)

    async def _save(
        self, sandbox: Sandbox, volume_id: str, *, lets_go: bool, disks: Manifest | None = None
    ) -> None:
        with self._core.layers.lease() as lease:
            while (volume := await self._directory.get(volume_id)) and volume.writer == sandbox.id:
                disks = disks or await self._disks_of(sandbox, lease)
                after = volume.but(writer="") if lets_go else volume
                if await self._contents.replace(volume, after, self._drive_in(disks, volume)):
                    return

    async def release(self, sandbox: Sandbox) -> None:
        """Give a sandbox's volumes back before it is removed. After a failure it still has their content."""
        mounts = [mount for mount in sandbox.options.mounts if mount.volume_id and not mount.is_inherited]
        if written := [mount for mount in mounts if mount.kind == "block" and not mount.read_only]:
            with self._core.layers.lease() as lease:
                disks = await self._disks_of(sandbox, lease, for_good=True)
                for mount in written:
                    await self._save(sandbox, mount.volume_id, lets_go=True, disks=disks)
        for mount in mounts:
            await self.withdraw(mount.volume_id, sandbox.id)

    async def withdraw(self, volume_id: str, sandbox_id: str) -> None:
        """Drop the claim of a sandbox that has nothing left to save."""
        while volume := await self._directory.get(volume_id):
            after = volume.but(writer="") if volume.writer == sandbox_id else volume
            if volume.made_for:
                after = after.but(unused_since=now())
            if volume.kind == "block" and not (after.snapshot_id or after.writer):
                is_done = await self._directory.delete(volume)  # A copy whose sandbox never started.
            else:
                is_done = after == volume or await self._directory.replace(volume, after)
            if is_done:
                break
        await self._directory.drop_claim(volume_id, sandbox_id)
