"""The one capture path: flush, trim, freeze, save, commit and thaw."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.errors import AenvError, GuestUnresponsive
from aenv_cli.overlaybd import LayerWriter
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import Frozen, LayerChain, Manifest
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.machine.free_space import check_room, check_room_to_flush
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.moment import Moment
from aenv_cli.runtime.machine.trimming import is_worth_trimming, trim
from aenv_cli.runtime.records import new_id, now
from aenv_cli.runtime.tasks import to_the_end

SYNC_TIMEOUT = 120


@dataclass(frozen=True)
class Capture:
    manifest: Manifest
    # The bytes of the layers that it added.
    size: int


def with_disks(manifest: Manifest, disks: list[LayerChain], **changes: object) -> Manifest:
    """Derive a new snapshot's manifest. It has no memory unless `changes` brings one."""
    drives = tuple(
        drive.model_copy(update={"volume": disk})
        for drive, disk in zip(manifest.drives, disks[1:], strict=True)
    )
    fresh = {"disk": disks[0], "drives": drives, "frozen": None}
    return manifest.successor(new_id(), now(), **fresh | changes)


async def capture(
    instance: Instance,
    commit: Callable[[Capture], None],
    *,
    sync: bool,
    memory: bool = True,
    go_on: bool = True,
    moment: Moment | None = None,
) -> Manifest:
    """Take a snapshot and pass it to `commit`. If either fails, the guest goes on as it was.

    Without `go_on` a success leaves the guest frozen, to be destroyed. Other machines may share its `moment`.
    """
    pending = PendingCapture(instance, sync=sync, memory=memory)
    together, results = moment or Moment(), list[Capture]()

    def commit_result() -> Callable[[], None]:
        results.append(result := pending.result())
        commit(result)
        return lambda: pending.committed(result)

    async def save() -> Manifest:
        async with instance.capturing:
            await pending.prepare()
            await together.meet()
            async with pending.frozen(for_good=not go_on):
                await together.meet()
                await pending.save()
                await together.commit(commit_result)
        return results[0].manifest

    manifest = await instance.stores.run(save(), instance.hostname, is_capture=True)
    if go_on:
        await instance.thaw()
    return manifest


class PendingCapture:
    """One machine's capture, phase by phase, so that several machines can pass each phase together."""

    def __init__(self, instance: Instance, *, sync: bool, memory: bool) -> None:
        self._instance = instance
        self._layers = instance.host.layers
        self._sync = sync
        self._with_memory = memory
        self._lease = Lease(self._layers)
        self._disks: list[LayerChain] = []
        self._page_map: PageMap | None = None
        self._frozen: Frozen | None = None

    async def prepare(self) -> None:
        """Do what needs the guest to run, or should fail before it is disturbed."""
        check_room(self._layers.root)
        stores, vmm = self._instance.stores, self._instance.machine.process.pid
        await stores.await_reads(vmm)
        if self._sync:
            await self._flush()
            await stores.await_reads(vmm)
        # A volume outlives the memory that goes with this snapshot.
        await self._instance.flush_volumes(empty_journal=not self._with_memory)
        if self._with_memory and await is_worth_trimming(self._instance):
            self._page_map = await trim(self._instance)
            await stores.await_reads(vmm)

    async def _flush(self) -> None:
        try:
            async with asyncio.timeout(SYNC_TIMEOUT):
                agent = await self._instance.agent()
                await check_room_to_flush(self._layers.root, agent, self._instance.manifest.memory_mb)
                await agent.sync()
        except TimeoutError:
            raise GuestUnresponsive(
                f"the guest did not flush its disk in {SYNC_TIMEOUT} s", hint="`aenv pause` needs no flush"
            ) from None

    @contextlib.asynccontextmanager
    async def frozen(self, *, for_good: bool = False) -> AsyncIterator[None]:
        """Stop the vCPUs. A failure in the block thaws the guest; after a success the caller may."""
        try:
            if self._with_memory:
                await self._instance.settle_output(hold=for_good)
            await to_the_end(self._instance.machine.freeze())
            yield
        except BaseException:
            with contextlib.suppress(AenvError):
                await self._instance.thaw()
            raise
        finally:
            self._lease.release(self._lease.held)

    async def save(self) -> None:
        """Seal the frozen guest's disks, and meanwhile write its changed pages."""
        sealing = asyncio.ensure_future(self._instance.seal_disks())
        try:
            if self._with_memory:
                self._frozen = await to_the_end(self._save_memory())
        finally:
            self._disks = await sealing

    async def _save_memory(self) -> Frozen:
        instance, layer, path = self._instance, str(uuid.uuid4()), self._layers.path
        last = instance.manifest.frozen
        below = last.memory if last else LayerChain(size=instance.manifest.memory_mb << 20)
        self._lease.hold_all([*below.layers, layer])
        parent = below.layers[-1] if below.layers else ""
        with LayerWriter(path(layer), uuid=layer, parent_uuid=parent, size=below.size) as writer:
            state = await instance.machine.save(writer, self._own_layers(below), self._page_map)
            writer.finish()
        return Frozen(
            platform=instance.record.platform,
            memory=LayerChain(size=below.size, layers=(*below.layers, layer)),
            device_state=state,
            learnt_addresses=instance.host.network.learnt(instance.name),
            private_addresses=instance.private_addresses,
        )

    def _own_layers(self, memory: LayerChain) -> Iterator[Path]:
        """Any top part of the chain may serve to leave out unchanged pages. This is the part that pays."""
        restored = set(self._instance.restored_layers)
        own = itertools.takewhile(
            lambda one: one not in restored and self._layers.is_local(one), memory.layers[::-1]
        )
        yield from map(self._layers.path, reversed(list(own)))

    def result(self) -> Capture:
        """Nothing may await from here to `committed`, or a compaction could come between and be missed."""
        last = self._instance.manifest
        manifest = self._instance.compacted(
            with_disks(last, self._disks, frozen=self._frozen, disk_synced=self._sync)
        )
        added = set(manifest.layers) - set(last.layers)
        return Capture(manifest, sum(self._layers.path(layer).stat().st_size for layer in added))

    def committed(self, result: Capture) -> None:
        """Learn that the result is in the catalog, so that the next capture saves only what follows it."""
        if self._with_memory:
            self._instance.rebase(result.manifest)
