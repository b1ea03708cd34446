"""This storage process as one of the swarm."""

import socket
import threading
from contextlib import suppress

from aenv_cli.registry import block_hashes
from aenv_cli.registry.layers import LayerStore, RemoteBlob, split_location
from aenv_cli.runtime.storage.cache import BLOCK, DiskCache
from aenv_cli.runtime.storage.swarm import protocol
from aenv_cli.runtime.storage.swarm.announcer import Announcer
from aenv_cli.runtime.storage.swarm.arrivals import Arrivals
from aenv_cli.runtime.storage.swarm.download import Download, Shared, at_once
from aenv_cli.runtime.storage.swarm.links import Links, PeerFailed
from aenv_cli.runtime.storage.swarm.protocol import REGION_BLOCKS, Announce, Locate, Region, Reply, Roster
from aenv_cli.runtime.storage.swarm.serving import BlockServer
from aenv_cli.runtime.storage.swarm.tracker import Tracker

_RELAY_SECONDS = 10


class Swarm:
    """It does nothing until its roster names a peer."""

    def __init__(self, layers: LayerStore, cache: DiskCache) -> None:
        self.links = Links()
        self.cache = cache
        self.arrivals = Arrivals()
        self.received_bytes = 0
        self.served_bytes = 0
        self._layers = layers
        self._tracker = Tracker()
        self._server = BlockServer(layers, cache, self.arrivals)
        self._announcer = Announcer(self.links, cache, self._ask_tracker)
        self._counting = threading.Lock()

    def update(self, roster: Roster) -> None:
        self.links.update(roster)
        self._tracker.note_members(roster.peers)
        self._announcer.wake()

    def sweep(self) -> None:
        self._server.sweep()
        self._announcer.wake()

    def copy_of(self, layer: str, blob: RemoteBlob) -> RemoteBlob | None:
        """Return a blob's copy in the cluster's store, if it has hashes and there are peers."""
        roster = self.links.roster
        # A project's server may send anything for a digest, and a member must not pass that on.
        if not roster.peers or split_location(blob.location)[0]:
            return None
        for copy in self._layers.copies(layer):
            has_hashes = copy.hashes and copy.hashes.version == block_hashes.VERSION
            if has_hashes and (copy.location, copy.digest, copy.size) == (
                roster.store,
                blob.digest,
                blob.size,
            ):
                return copy
        return None

    def fetch(self, blob: Shared, offset: int, length: int) -> bytes:
        """Return whole blocks, of which only the blob's last may be short."""
        view, downloads = memoryview(bytearray(length)), []
        first, stop = offset // BLOCK, -(-(offset + length) // BLOCK)
        for number in range(first // REGION_BLOCKS, -(-stop // REGION_BLOCKS)):
            region = Region(blob.key, number)
            run = range(max(0, first - region.first_block), min(REGION_BLOCKS, stop - region.first_block))
            start, count = region.extent(run, blob.size)
            downloads.append(Download(self, blob, region, run, view[start - offset :][:count]))
        at_once([download.run for download in downloads])
        return bytes(view)

    def locate(self, request: Locate) -> Reply:
        """If the tracker fails, all nodes turn to the same next one. After that the store is quicker."""
        failed = self.links.resting()
        for _ in range(2):
            node = self.links.ring.tracker(request.region, but=failed)
            with suppress(PeerFailed):
                return self._ask_tracker(node, request.model_copy(update={"avoid": request.avoid + failed}))
            failed += (node,)
        return Reply()

    def note_received(self, count: int) -> None:
        with self._counting:
            self.received_bytes += count

    def _ask_tracker(self, node: str, request: Locate | Announce) -> Reply:
        if node == self.links.roster.node:
            return self._tracker.answer(request)
        return self.links.ask(node, request)[0]

    def serve(self, stream: socket.socket) -> None:
        """Answer one request of a member, which this node has passed on."""
        stream.settimeout(_RELAY_SECONDS)
        with suppress(OSError, ValueError), stream, stream.makefile("rb") as incoming:
            request = protocol.REQUEST.validate_json(incoming.read(protocol.MAX_REQUEST_BYTES))
            if isinstance(request, protocol.Read):
                reply, parts = self._server.read(request)
            else:
                reply, parts = self._tracker.answer(request), []
            with self._counting:
                self.served_bytes += sum(map(len, parts))
            for part in (reply.line(), *parts):
                stream.sendall(part)
