"""The node's part in sharing blocks. Its storage process does the rest, as docs/peers.md describes."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.peers import PEER_HEADER, PEER_PATH, credential
from aenv_cli.cluster.schema import ClusterConfig
from aenv_cli.cluster.work_queue import WorkQueue, finished
from aenv_cli.errors import AenvError, Unsupported
from aenv_cli.files import socket_address
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.storage.swarm.pace import Pace
from aenv_cli.runtime.storage.swarm.protocol import SWARM_SOCKET, Peer, Reply, Roster

VERB = "swarm"
# The storage process limits the bytes.
REQUESTS_PER_SECOND, MAX_REQUESTS = 1000, 256
_RELAY_SECONDS = 5
_BUSY = Reply(is_busy=True).line()


class Relay:
    """Passes members' requests to the storage process, at a pace that leaves both free for their guests."""

    def __init__(self, run_dir: Path) -> None:
        self._socket = run_dir / SWARM_SOCKET
        self._under_way = 0
        self._pace = Pace(REQUESTS_PER_SECOND)

    async def answer(self, request: bytes) -> bytes:
        if self._under_way >= MAX_REQUESTS or (delay := self._pace.reserve(1)) is None:
            return _BUSY
        self._under_way += 1
        try:
            await asyncio.sleep(delay)
            return await self._ask(request)
        finally:
            self._under_way -= 1

    async def _ask(self, request: bytes) -> bytes:
        with suppress(OSError):
            async with asyncio.timeout(_RELAY_SECONDS):
                with socket_address(self._socket) as address:
                    reader, writer = await asyncio.open_unix_connection(address, limit=1 << 20)
                try:
                    writer.write(request)
                    writer.write_eof()
                    if reply := await reader.read():
                        return reply
                finally:
                    writer.close()
        raise Unsupported(
            "this node's storage process does not answer that request for blocks", hint="read from the store"
        )


class RosterFeed:
    """Keeps the storage process informed of the live members."""

    def __init__(self, core: Core, config: ClusterConfig, members: Members) -> None:
        self._core = core
        self._config = config
        self._members = members
        self._sent: tuple[int, int] | None = None
        self._changes = 0
        self._queue = WorkQueue("tell the storage process of", lambda _: self._send(), patience=0)
        members.on_change.add(self._changed)

    def _changed(self) -> None:
        self._changes += 1
        self._queue.plan("the members")

    async def refresh(self) -> None:
        """Call this now and then, since the storage process may have been replaced."""
        with suppress(AenvError):  # The queue logs it and tries again, and reads go to the store meanwhile.
            await finished(self._queue.plan("the members"))

    async def _send(self) -> None:
        storage = (await self._core.supervisor.services()).storage
        if (state := (storage.pid, self._changes)) != self._sent:
            await storage.set_roster(self._roster())
            self._sent = state

    def _roster(self) -> Roster:
        own, authority = self._core.node_id, self._core.settings.cluster_ca
        peers = {
            node: Peer(
                url=state.member.url + PEER_PATH + VERB,
                headers={PEER_HEADER: credential(self._config.secret, node)},
                revision=state.revision,
            )
            for node, state in self._members.states.items()
            if state.is_alive and node != own
        }
        authority = authority and os.path.abspath(authority)
        return Roster(node=own, store=self._config.store, peers=peers, authority=authority)

    async def close(self) -> None:
        await self._queue.close()
