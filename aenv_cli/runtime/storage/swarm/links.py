"""Asks the other nodes, and leaves alone those that have failed."""

import io
import logging
import time
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from aenv_cli.runtime.storage.swarm.protocol import MAX_REPLY_BYTES, Announce, Peer, Reply, Request, Roster
from aenv_cli.runtime.storage.swarm.ring import Ring

if TYPE_CHECKING:
    import urllib3

log = logging.getLogger(__name__)

ANSWER_SECONDS = 2
# For a peer that answers, but slowly or wrongly. It is also the longest time between probes.
REST_SECONDS = 60
# A peer whose answers, so many in a row, each took longer than this is slower than a store.
SLOW_ANSWERS, SLOW_SECONDS, _SLOW_BYTES_PER_SECOND = 8, 0.25, 10 << 20
_CONNECTIONS, _CONNECTED_PEERS = 16, 256
_CHUNK_BYTES = 1 << 20


class PeerFailed(Exception):
    """The store has every block, so this never reaches a reader."""


class _Rest(NamedTuple):
    # When the peer began to fail.
    since: float
    probe_at: float

    def prolonged(self) -> "_Rest":
        """Each pause is as long as all before it."""
        now = time.monotonic()
        return _Rest(self.since, now + min(now - self.since, REST_SECONDS))


def _connect(authority: str) -> "urllib3.PoolManager":
    # Imported here, so that a storage process without peers never loads an HTTP client.
    import ssl

    import urllib3

    return urllib3.PoolManager(
        _CONNECTED_PEERS,
        maxsize=_CONNECTIONS,
        retries=False,
        timeout=urllib3.Timeout(total=ANSWER_SECONDS),
        ssl_context=ssl.create_default_context(cafile=authority or None),
    )


class Links:
    """A peer that fails **rests** until it has answered a probe, so that it delays reads only once."""

    def __init__(self) -> None:
        self.roster = Roster()
        self.ring = Ring(self.roster)
        self._pools: urllib3.PoolManager | None = None
        self._resting: dict[str, _Rest] = {}
        # The last rest of each peer that has answered a probe since.
        self._ended: dict[str, _Rest] = {}
        self._slow_answers: Counter[str] = Counter()

    def update(self, roster: Roster) -> None:
        former = self.roster
        if roster.peers and not (former.peers and former.authority == roster.authority):
            self._pools = _connect(roster.authority)
        self.roster, self.ring = roster, Ring(roster)
        for node, peer in former.peers.items():
            if roster.peers.get(node) != peer:
                self._resting.pop(node, None)
                self._ended.pop(node, None)

    def resting(self) -> tuple[str, ...]:
        return tuple(self._resting.copy())

    def may_ask(self, node: str) -> bool:
        return node in self.roster.peers and node not in self._resting

    def rest(self, node: str, cause: object, seconds: float = REST_SECONDS) -> None:
        if not self.may_ask(node):
            return
        now, last = time.monotonic(), self._ended.pop(node, None)
        # One that answers probes and fails reads would otherwise delay a read after each probe.
        if last and not seconds and now - last.probe_at < REST_SECONDS:
            self._resting[node] = last.prolonged()
        else:
            self._resting[node] = _Rest(now, now + seconds)
        log.warning("not asking node %s for blocks for now: %s", node, cause)

    def due_for_probe(self) -> list[str]:
        return [node for node, rest in self._resting.copy().items() if rest.probe_at <= time.monotonic()]

    def probe(self, node: str) -> bool:
        """End a peer's rest if it answers."""
        if not (rest := self._resting.get(node)) or not (peer := self.roster.peers.get(node)):
            return False
        try:
            self._post(peer, Announce(node=self.roster.node, held=[]))
        except PeerFailed:
            self._resting[node] = rest.prolonged()
            return False
        self._ended[node] = rest
        self._resting.pop(node, None)
        return True

    def ask(self, node: str, request: Request) -> tuple[Reply, memoryview]:
        if not (peer := self.roster.peers.get(node)) or node in self._resting:
            raise PeerFailed
        began = time.monotonic()
        try:
            reply, data = self._post(peer, request)
        except PeerFailed as failure:
            self.rest(node, failure, seconds=0)
            raise
        if reply.is_busy:
            raise PeerFailed
        spent = time.monotonic() - began - reply.held_seconds - len(data) / _SLOW_BYTES_PER_SECOND
        self._slow_answers[node] = self._slow_answers[node] + 1 if spent > SLOW_SECONDS else 0
        if self._slow_answers[node] >= SLOW_ANSWERS:
            self._slow_answers[node] = 0
            self.rest(node, "it is slow")
        return reply, data

    def _post(self, peer: Peer, request: Request) -> tuple[Reply, memoryview]:
        from urllib3.exceptions import HTTPError

        assert self._pools
        deadline, body, sent = time.monotonic() + ANSWER_SECONDS, io.BytesIO(), request.model_dump_json()
        try:
            # A response that is read to its end gives its connection back, and any other closes it.
            with self._pools.urlopen(
                "POST", peer.url, redirect=False, body=sent, headers=peer.headers, preload_content=False
            ) as response:
                if response.status != 200:
                    raise PeerFailed(f"it answers with status {response.status}")
                while chunk := response.read1(_CHUNK_BYTES):
                    body.write(chunk)
                    if time.monotonic() > deadline or body.tell() > MAX_REPLY_BYTES:
                        raise PeerFailed("its answer does not end in time")
            body.seek(0)
            return Reply.model_validate_json(body.readline()), body.getbuffer()[body.tell() :]
        except (HTTPError, OSError) as error:
            raise PeerFailed(error) from None
        except ValueError:
            raise PeerFailed("its answer is not valid") from None
