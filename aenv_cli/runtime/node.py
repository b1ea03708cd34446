"""The services that a node offers to every protocol, and what it does by itself once it is started."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Self

from aenv_cli.architectures import default_architecture
from aenv_cli.config import Home, Settings
from aenv_cli.runtime.backends import Backends
from aenv_cli.runtime.build import Builds, Supplies, Uploads
from aenv_cli.runtime.build.tags import Tags
from aenv_cli.runtime.commands import Commands
from aenv_cli.runtime.containers import (
    Containers,
    Followers,
    Logs,
    MainLauncher,
    Restarter,
    Starts,
    Stopper,
    Waiting,
)
from aenv_cli.runtime.coordinator import Coordinator, Standalone
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.egress import Egress
from aenv_cli.runtime.grading import Grading
from aenv_cli.runtime.history import History, Retention, StepReferences, StepSnapshots
from aenv_cli.runtime.images import ImageFactory, Images
from aenv_cli.runtime.maintenance.block_traffic import block_traffic
from aenv_cli.runtime.maintenance.eviction import Eviction
from aenv_cli.runtime.maintenance.expiry import SnapshotExpiry
from aenv_cli.runtime.maintenance.fsck import Fsck
from aenv_cli.runtime.maintenance.upgrade import leave_overwritten_storage
from aenv_cli.runtime.maintenance.usage import DiskUsage
from aenv_cli.runtime.private_networks import Copies, Groups, NetworkCaptures, Networks, Upkeep
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.sandbox.connections import PortConnections
from aenv_cli.runtime.sandbox.diffs import Diffs
from aenv_cli.runtime.sandbox.extension_params import ExtensionParams
from aenv_cli.runtime.sandbox.guest_cache import GuestCacheReclaimer
from aenv_cli.runtime.sandbox.idle import IdleWatch
from aenv_cli.runtime.sandbox.memory import MemoryBudget
from aenv_cli.runtime.sandbox.metrics import GuestMetrics
from aenv_cli.runtime.sandbox.published_ports import PublishedPorts
from aenv_cli.runtime.sandbox.removal import Remover
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.sandbox.shutdown import Shutdown
from aenv_cli.runtime.sandbox.starting import Starter
from aenv_cli.runtime.sandbox.timeouts import Timeouts
from aenv_cli.runtime.secrets import Secrets
from aenv_cli.runtime.snapshot.compaction import Compactor
from aenv_cli.runtime.snapshot.pushes import Pushes
from aenv_cli.runtime.templates import Shape, Templates
from aenv_cli.runtime.tenancy import DiskQuota, Projects, RunningQuota
from aenv_cli.runtime.volumes import Attachments, Claims, ContainerVolumes, Contents, CopyExpiry, Volumes
from aenv_cli.runtime.volumes.usage import volume_layers

log = logging.getLogger(__name__)


class Node:
    def __init__(self, core: Core, coordinator: Coordinator, backends: Backends | None = None) -> None:
        self.home = core.home
        self.settings = core.settings
        self.id = core.node_id
        self.instance_id = new_id()
        self._coordinator = coordinator
        self._hands_over = False

        catalog, records, running, supervisor = core.catalog, core.records, core.running, core.supervisor
        backends = backends or Backends.local(core)
        self.projects, self.running_quota = Projects(backends.projects), RunningQuota(backends.projects)
        self.secrets = Secrets(backends.secrets)
        self.egress, self.egress_log = Egress(self.secrets, running, supervisor.services), core.egress_log
        self.snapshots = snapshots = core.snapshots
        self.transfers = transfers = core.transfers
        logs = Logs(core.home.output, core.settings.log_limit_mb << 20, records, snapshots)
        main_launcher = MainLauncher(records, logs)
        saver = Saver(records, snapshots, running, supervisor, main_launcher)
        idle = IdleWatch(records, running, core.activity, saver, core.members)
        memory = MemoryBudget(core.settings, running, core.activity, idle)
        self.templates = Templates(
            catalog,
            snapshots,
            transfers,
            supervisor.services,
            coordinator,
            self.running_quota,
            default_architecture(core.settings.platform),
        )
        in_cluster = bool(coordinator.member_id)
        # In a cluster every checkpoint is in the store, and its chain would grow for ever.
        compactor = Compactor(
            catalog, core.layers, core.durability, running, transfers.remotes, skips_stored=not in_cluster
        )
        self.pushes = Pushes(core.settings, compactor, transfers)
        contents = Contents(core, backends.volumes, compactor, in_cluster=in_cluster)
        claims = Claims(core, backends.volumes, contents, saver.end_machine)
        self.volumes = Volumes(core, backends.volumes, contents, claims, self.pushes)
        self.container_volumes = ContainerVolumes(self.volumes)
        remover = Remover(records, supervisor, claims.release, self.container_volumes.follow_removal)
        stopper = Stopper(records, running, supervisor, core.activity, saver, remover)
        attachments = Attachments(core, backends.volumes, contents, claims, self.volumes, self.templates)
        starter = Starter(
            records,
            snapshots,
            running,
            supervisor,
            core.launcher,
            memory,
            self.running_quota,
            coordinator,
            main_launcher,
            core.members,
            attachments,
            self.egress,
        )
        timeouts = Timeouts(records, supervisor, saver, remover, coordinator)
        self.sandboxes = Sandboxes(
            records,
            snapshots,
            running,
            supervisor,
            core.activity,
            starter,
            saver,
            remover,
            timeouts,
            coordinator,
        )
        self.events = core.events
        step_snapshots = StepSnapshots(catalog, snapshots, core.history)
        self.history = History(core.history, core.events, step_snapshots, records.look_up, saver.save_step)
        self.steps = StepReferences(self.history, snapshots, records.look_up, coordinator)
        retention = Retention(core.history, step_snapshots, core.settings.history_hours)
        self.commands = Commands(self.history)
        self.connections = PortConnections()
        self.shutdown = Shutdown(running, supervisor, starter, self.sandboxes)
        self.ports = PublishedPorts(records, self.sandboxes, self.connections)
        self.extension_params = ExtensionParams(records, supervisor)
        self.metrics = GuestMetrics(records, running)
        self.grading = Grading(core, saver, memory, self.running_quota)
        self.diffs = Diffs(core.layers, self.sandboxes, snapshots, transfers)
        followers = Followers(records, running, supervisor, logs)
        starts = Starts(core, starter, self.sandboxes, self.ports, main_launcher, stopper, saver)
        self.containers = Containers(
            core.settings,
            self.sandboxes,
            self.templates,
            logs,
            core.events,
            Waiting(records, core.events),
            followers,
            starts,
            stopper,
        )
        uploads = Uploads(core.home.root / "uploads")
        self.builds = Builds(
            Supplies(
                catalog,
                snapshots,
                supervisor.services,
                transfers,
                self.templates,
                uploads,
                self.running_quota,
            )
        )
        self.tags = Tags(catalog, snapshots, self.templates, self.builds)
        self.images = Images(catalog, snapshots, self.templates, core.layers)
        self.image_factory = ImageFactory(
            self.images, snapshots, core.layers, transfers, self.templates, self.builds, self.sandboxes, Shape
        )

        self.networks = Networks(core, self.sandboxes, backends.networks)
        self.network_groups = Groups(core, saver)
        self.network_copies = Copies(
            core, self.sandboxes, remover, self.running_quota, backends.networks, coordinator.member_id
        )
        self.network_captures = NetworkCaptures(
            core,
            self.sandboxes,
            self.containers,
            self.networks,
            self.network_groups,
            self.network_copies,
            backends.place_network_copies,
        )
        # A cluster would take a template's eviction for its removal.
        eviction = Eviction(core, compactor, self.templates, self.projects, evicts_templates=not in_cluster)
        self.disk_usage = DiskUsage(core, compactor, eviction, self.volumes)
        self.disk_quota = DiskQuota(
            backends.projects,
            catalog,
            core.layers,
            partial(volume_layers, backends.volumes, contents),
            [uploads.disk_use, self.volumes.folders.disk_use],
        )
        self.block_traffic = partial(block_traffic, core.supervisor)
        self.fsck = Fsck(core, self.volumes.folders)
        reclaimer = GuestCacheReclaimer(
            core.settings.reclaim_seconds, records, running, supervisor, core.activity
        )
        self._background = (
            followers,
            stopper,
            Restarter(records, starts),
            timeouts,
            retention,
            idle,
            Upkeep(core, self.sandboxes),
            reclaimer,
            compactor,
            eviction,
            SnapshotExpiry(snapshots),
            CopyExpiry(self.volumes),
            self.ports,
            self.egress,
        )
        self._finish_upgrade = partial(leave_overwritten_storage, core, saver, self.sandboxes)

    @classmethod
    @asynccontextmanager
    async def open(cls, home: Home, settings: Settings) -> AsyncIterator[Self]:
        """Be the home's node, outside any cluster. At the end no process or mount stays."""
        async with Core.open(home, settings) as core, cls(core, Standalone()).started() as node:
            yield node

    @asynccontextmanager
    async def started(self) -> AsyncIterator[Self]:
        """Run the timers and open the published ports. At the end, what runs is paused."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._pause_all)
            stack.push_async_callback(self.builds.close)
            if self._coordinator.may_run:
                await self._finish_upgrade()
            for work in self._background:
                work.start()
                stack.push_async_callback(work.close)
            yield self

    def hand_over(self) -> None:
        """Leave the sandboxes running at the end, for the node that takes this one's place."""
        self._hands_over = True

    async def _pause_all(self) -> None:
        if self._coordinator.may_run and not self._hands_over:
            for error in await self.shutdown.pause_all():
                log.error("left a sandbox running, for the next node to adopt: %s", error)
