"""Where volumes' records are kept: in the catalog, or for a cluster in etcd."""

from collections.abc import Awaitable, Callable
from typing import Literal, Protocol

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.catalog.volumes import Claim, Volume
from aenv_cli.runtime.core import Core

# A stopped sandbox still mounts its volumes, but leaves their places to others.
Standing = Literal["holding", "stopped", "gone"]
# What is asked of it: its place, which only a stopped one gives up, or that it saves what it has written.
Wish = Literal["nothing", "place", "content"]


class Question(Record):
    """For the node of a sandbox that has a claim on a volume."""

    volume_id: str
    sandbox_id: str
    wants: Wish


Answer = Callable[[Question], Awaitable[Standing]]


def no_volume(reference: str) -> NotFound:
    return NotFound(f"no volume {reference!r}", hint="`aenv volume ls` lists the volumes")


def name_taken(volume: Volume) -> Conflict:
    return Conflict(f"a volume named {volume.label!r} exists", hint="choose another name, or remove that one")


class Directory(Protocol):
    """It knows nothing of projects: a key is a qualified name."""

    async def get(self, volume_id: str) -> Volume | None: ...

    async def named(self, key: str) -> Volume | None: ...

    async def all(self) -> list[Volume]:
        """Sorted by key."""

    async def claims(self, volume_id: str) -> list[Claim]: ...

    async def add(self, volume: Volume, claim: Claim | None = None) -> None:
        """Raise Conflict if its name or its ID is taken. The caller pins its content."""

    async def replace(self, before: Volume, after: Volume, claim: Claim | None = None) -> bool:
        """Return False, and do nothing, if the volume has changed since `before` was read."""

    async def delete(self, volume: Volume) -> bool:
        """Like `replace`. Its claims go with it."""

    async def drop_claim(self, volume_id: str, sandbox_id: str) -> None: ...

    async def fetch(self, volume: Volume) -> None:
        """Make the snapshot with its content known to this node. The caller pins it."""

    async def ask(self, question: Question, claimed_on: str, answer_here: Answer) -> Standing:
        """Put a question to the sandbox's node, which is `claimed_on` unless it has moved."""


class LocalDirectory:
    def __init__(self, core: Core) -> None:
        self._catalog = core.catalog
        self._table = core.catalog.volumes
        self._durability = core.durability

    async def get(self, volume_id: str) -> Volume | None:
        return self._table.get(volume_id)

    async def named(self, key: str) -> Volume | None:
        return self._table.named(key)

    async def all(self) -> list[Volume]:
        return self._table.all()

    async def claims(self, volume_id: str) -> list[Claim]:
        return self._table.claims(volume_id)

    async def add(self, volume: Volume, claim: Claim | None = None) -> None:
        if self._table.get(volume.id) or self._table.named(volume.key):
            raise name_taken(volume)
        self._put(volume, claim)

    async def replace(self, before: Volume, after: Volume, claim: Claim | None = None) -> bool:
        if self._table.get(before.id) != before:
            return False
        self._put(after.but(revision=before.revision + 1), claim)
        if before.snapshot_id != after.snapshot_id:
            self._durability.consider(before.snapshot_id)
        return True

    def _put(self, volume: Volume, claim: Claim | None) -> None:
        with self._catalog.transaction():
            self._table.put(volume)
            if claim:
                self._table.put_claim(volume.id, claim)

    async def delete(self, volume: Volume) -> bool:
        if self._table.get(volume.id) != volume:
            return False
        with self._catalog.transaction():
            self._table.delete(volume.id)
        self._durability.consider(volume.snapshot_id)
        return True

    async def drop_claim(self, volume_id: str, sandbox_id: str) -> None:
        with self._catalog.transaction():
            self._table.delete_claim(volume_id, sandbox_id)

    async def fetch(self, volume: Volume) -> None:
        """The catalog has it."""

    async def ask(self, question: Question, claimed_on: str, answer_here: Answer) -> Standing:
        return await answer_here(question)
