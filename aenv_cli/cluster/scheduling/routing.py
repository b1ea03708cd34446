"""Which node serves a sandbox, or the later requests of something that began on one node."""

import hashlib

from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import Found, SandboxIndex
from aenv_cli.cluster.schema import PINS, Member
from aenv_cli.runtime.projects import qualified

CACHED_OWNERS = 65536


class Routing:
    """An owner in the cache may be out of date. It then passes the request on, and the answer corrects us."""

    def __init__(self, etcd: Etcd, index: SandboxIndex, members: Members) -> None:
        self._etcd = etcd
        self._index = index
        self._members = members
        self._owners: dict[str, str] = {}

    def remembered(self, sandbox_id: str) -> Member | None:
        state = self._members.states.get(self._owners.get(qualified(sandbox_id), ""))
        return state.member if state and state.is_alive else None

    def forget(self, sandbox_id: str) -> None:
        self._owners.pop(qualified(sandbox_id), None)

    async def look_up(self, reference: str) -> tuple[Found | None, Member | None]:
        """Return a sandbox's entry, and its owner if that is alive."""
        self.forget(reference)
        found = await self._index.find(reference)
        if found is None:
            return None, None
        if len(self._owners) >= CACHED_OWNERS:
            self._owners.clear()
        self._owners[qualified(found.id)] = found.entry.node
        return found, await self._members.living(found.entry.node)

    async def pinned(self, subject: str) -> Member | None:
        item = await self._etcd.get(_pin_key(subject))
        return await self._members.living(item.value.decode()) if item else None

    async def pin(self, subject: str, member: Member, seconds: int, *, replace: bool = False) -> Member:
        """Tie a subject to a node for a while, and return it. Without `replace`, a living holder keeps it."""
        etcd, key = self._etcd, _pin_key(subject)
        while True:
            item = await etcd.get(key)
            holder = await self._members.living(item.value.decode()) if item and not replace else None
            pin = etcd.put(key, (holder or member).id, await etcd.grant(seconds))
            if await etcd.commit([pin], only_if=[etcd.is_at(key, item.revision if item else 0)]):
                return holder or member


def _pin_key(subject: str) -> str:
    return PINS + hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:32]
