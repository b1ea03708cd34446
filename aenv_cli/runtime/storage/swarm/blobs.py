"""A layer's blob as the swarm sees it: its ending, its blocks decompressed, and their table of hashes."""

import logging
import time
from collections.abc import Callable
from functools import partial

from aenv_cli.errors import AenvError, CorruptData
from aenv_cli.registry.block_hashes import HASH_BYTES, ending_start, hash_blocks, table_size
from aenv_cli.registry.layers import RemoteBlob
from aenv_cli.registry.objects import table_name
from aenv_cli.runtime.storage.cache import BLOCK
from aenv_cli.runtime.storage.lazy import Fetch, LazyBlob
from aenv_cli.runtime.storage.swarm.download import Shared
from aenv_cli.runtime.storage.swarm.service import Swarm

log = logging.getLogger(__name__)

# After this long, a table that could not be read is tried again.
_TABLE_RETRY_SECONDS = 60

# Reads a range of a blob from its store in one attempt, and passes it through a check.
Request = Callable[[RemoteBlob, int, int, Callable[[bytes], bytes]], bytes]


def _part(hashes: bytes, offset: int, length: int) -> bytes:
    return hashes[table_size(offset) : table_size(offset + length)]


class SharedBlob:
    """Its methods take a way to fetch from the store, and return one that asks peers first."""

    def __init__(self, swarm: Swarm, layer: str, blob: RemoteBlob, request: Request) -> None:
        self._swarm = swarm
        self._layer = layer
        self._request = request
        # Called at each fetch: a layer may be open before it is in the store, or before a peer has joined.
        self._copy = partial(swarm.copy_of, layer, blob)
        self._table_failed_at = -float("inf")

    def stored(self, key: str, from_store: Fetch) -> Fetch:
        def fetch(offset: int, length: int) -> bytes:
            copy = self._copy()
            if not (copy and copy.hashes) or offset < (start := ending_start(copy.size) * BLOCK):
                return from_store(offset, length)
            ending = copy.hashes.ending
            blob = Shared(key, copy.size, from_store, lambda at, count: _part(ending, at - start, count))
            return self._swarm.fetch(blob, offset, length)

        return fetch

    def decoded(self, key: str, table_key: str, size: int, from_store: Fetch) -> Fetch:
        fetch_table = partial(self._fetch_table, table_key, table_size(size))
        table = LazyBlob(self._layer, table_key, table_size(size), fetch_table, self._swarm.cache)

        def fetch(offset: int, length: int) -> bytes:
            copy = self._copy()
            if not (copy and copy.hashes and copy.hashes.table):
                return from_store(offset, length)
            hashes = partial(self._hashes, table)
            blob = Shared(key, size, from_store, hashes, copy.holder, self._layer, takes_extras=True)
            return self._swarm.fetch(blob, offset, length)

        return fetch

    def _hashes(self, table: LazyBlob, offset: int, length: int) -> bytes:
        if time.monotonic() - self._table_failed_at < _TABLE_RETRY_SECONDS:
            return b""
        try:
            return table.read_at(offset // BLOCK * HASH_BYTES, table_size(length))
        except AenvError as error:
            self._table_failed_at = time.monotonic()
            log.warning("reading layer %s from its store alone for now: %s", self._layer, error)
            return b""

    def _fetch_table(self, key: str, size: int, offset: int, length: int) -> bytes:
        copy = self._copy()
        if not (copy and copy.hashes):
            raise AenvError("there are no peers")
        hashes = partial(_part, copy.hashes.table)
        table = RemoteBlob(location=copy.location, digest=table_name(copy.digest), size=size)

        def from_store(offset: int, length: int) -> bytes:
            def verify(data: bytes) -> bytes:
                if hash_blocks(data) != hashes(offset, length):
                    raise CorruptData("it does not match its hashes")
                return data

            return self._request(table, offset, length, verify)

        return self._swarm.fetch(Shared(key, size, from_store, hashes), offset, length)
