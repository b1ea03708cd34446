"""The cluster's volumes. Their records and claims are in etcd, and their content is in the store."""

import logging
from contextlib import suppress

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import Etcd, Item, Json
from aenv_cli.cluster.membership.bootstrap import closing_to_older_nodes
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import SandboxIndex
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.schema import VOLUME_CLAIMS, VOLUME_NAMES, VOLUMES, ClusterConfig, Stored
from aenv_cli.cluster.store.roots import Roots, volume_root
from aenv_cli.errors import AenvError, Busy
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.projects import unscoped
from aenv_cli.runtime.volumes import Claim, LocalDirectory, Volume
from aenv_cli.runtime.volumes.claims import is_holding
from aenv_cli.runtime.volumes.directory import Answer, Question, Standing, name_taken

log = logging.getLogger(__name__)

# An answer may have to wait for an upload.
_ASK_SECONDS = 3600


class Answered(Record):
    standing: Standing


def _volume(item: Item) -> Volume:
    return schema.parse(Volume, item).but(revision=item.revision)


def _claim_key(volume_id: str, sandbox_id: str = "") -> str:
    return f"{VOLUME_CLAIMS}{volume_id}/{sandbox_id}"


class EtcdVolumes:
    def __init__(
        self,
        core: Core,
        config: ClusterConfig,
        etcd: Etcd,
        lease: NodeLease,
        roots: Roots,
        index: SandboxIndex,
        members: Members,
        peers: Peers,
    ) -> None:
        self._core = core
        self._config = config
        self._etcd = etcd
        self._lease = lease
        self._roots = roots
        self._index = index
        self._members = members
        self._peers = peers

    async def get(self, volume_id: str) -> Volume | None:
        item = await self._etcd.get(VOLUMES + volume_id)
        return _volume(item) if item else None

    async def named(self, key: str) -> Volume | None:
        item = await self._etcd.get(VOLUME_NAMES + key)
        return await self.get(item.value.decode()) if item else None

    async def all(self) -> list[Volume]:
        items = await self._etcd.read(self._etcd.under(VOLUMES))
        return sorted(map(_volume, items), key=lambda volume: volume.key)

    async def claims(self, volume_id: str) -> list[Claim]:
        items = await self._etcd.read(self._etcd.under(_claim_key(volume_id)))
        return [schema.parse(Claim, item) for item in items]

    async def add(self, volume: Volume, claim: Claim | None = None) -> None:
        etcd, name_key = self._etcd, VOLUME_NAMES + volume.key
        changes = await closing_to_older_nodes(etcd, self._members, "volumes")
        await self._upload(volume)
        changes += [*self._puts(volume, claim), etcd.put(name_key, volume.id)]
        if not await etcd.commit(
            changes, only_if=[etcd.is_at(name_key, 0), etcd.is_at(VOLUMES + volume.id, 0)]
        ):
            await self._discard(volume)
            raise name_taken(volume)

    async def replace(self, before: Volume, after: Volume, claim: Claim | None = None) -> bool:
        if has_new_content := before.snapshot_id != after.snapshot_id:
            await self._upload(after)
        is_done = await self._commit(before, self._puts(after, claim))
        if has_new_content:
            await self._discard(before if is_done else after)
        return is_done

    async def delete(self, volume: Volume) -> bool:
        etcd = self._etcd
        claims = {"request_delete_range": etcd.under(_claim_key(volume.id))}
        changes = [etcd.delete(VOLUMES + volume.id), etcd.delete(VOLUME_NAMES + volume.key), claims]
        if is_done := await self._commit(volume, changes):
            await self._discard(volume)
        return is_done

    def _puts(self, volume: Volume, claim: Claim | None) -> list[Json]:
        changes = [self._etcd.put(VOLUMES + volume.id, volume.model_dump_json(exclude={"revision"}))]
        if claim:
            changes.append(self._etcd.put(_claim_key(volume.id, claim.sandbox_id), claim.model_dump_json()))
        return changes

    async def _commit(self, before: Volume, changes: list[Json]) -> bool:
        """The sandboxes of a node that has lost its lease may be another's, so it must not save them."""
        unchanged = self._etcd.is_at(VOLUMES + before.id, before.revision)
        if await self._etcd.commit(changes, only_if=[unchanged, self._lease.is_current]):
            return True
        if await self.get(before.id) == before:
            raise Busy(f"node {self._core.node_id} has lost its lease", hint="try again in a moment")
        return False

    async def drop_claim(self, volume_id: str, sandbox_id: str) -> None:
        await self._etcd.commit([self._etcd.delete(_claim_key(volume_id, sandbox_id))])

    async def _upload(self, volume: Volume) -> None:
        if volume.snapshot_id:
            content = self._core.snapshots.get(volume.snapshot_id)
            await self._roots.push(content, volume_root(self._config, content.id))

    async def _discard(self, volume: Volume) -> None:
        if volume.snapshot_id:
            with suppress(AenvError):  # The store's collection finds it later.
                await self._roots.delete(volume_root(self._config, volume.snapshot_id))

    async def fetch(self, volume: Volume) -> None:
        root = volume_root(self._config, volume.snapshot_id)
        await self._roots.fetch(Stored(id=volume.snapshot_id, root=root))
        await self._roots.cover(self._core.snapshots.get(volume.snapshot_id))

    async def ask(self, question: Question, claimed_on: str, answer_here: Answer) -> Standing:
        with unscoped():
            found = await self._index.get(question.sandbox_id)
            # One that was lost is found again if its node comes back.
            if found and (found.entry.lost or question.wants == "nothing"):
                return "holding" if found.entry.lost or is_holding(found.entry.sandbox) else "stopped"
            node = found.entry.node if found else claimed_on
            standing: Standing = "gone"
            if node == self._core.node_id:
                standing = await answer_here(question)
            elif member := await self._members.living(node):
                standing = (
                    await self._peers.call(member, "volume", question, Answered, _ASK_SECONDS)
                ).standing
            if standing == "gone" and await self._index.get(question.sandbox_id):
                raise Busy(
                    f"sandbox {question.sandbox_id}, which mounts the volume, is moving to another node",
                    hint="try again in a moment",
                )
            return standing

    async def take_in(self) -> None:
        """Give the cluster the volumes that the home had before it joined."""
        local = LocalDirectory(self._core)
        for volume in await local.all():
            if not await self.get(volume.id):
                shared = volume
                if await self.named(volume.key):
                    shared = volume.but(name=f"{volume.name}-{volume.id[:12]}")
                    log.warning(
                        "volume %s is now %s: the cluster has one of that name", volume.key, shared.key
                    )
                await self.add(shared)
            for claim in await local.claims(volume.id):
                await self._etcd.commit(self._puts(volume, claim)[1:])
            await local.delete(volume)
