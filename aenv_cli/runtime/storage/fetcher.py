"""Opens layers that have no local file, and bears with the stores that hold them."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aenv_cli.errors import AenvError, CorruptData, NotFound, RemoteError
from aenv_cli.overlaybd import Layer
from aenv_cli.overlaybd.layer import ending_bytes, is_compressed, untar
from aenv_cli.overlaybd.source import Window
from aenv_cli.overlaybd.zfile import ZFile
from aenv_cli.registry.layers import LayerStore, RemoteBlob, split_location
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.retry import Backoff, Refused
from aenv_cli.runtime.storage.cache import Cache
from aenv_cli.runtime.storage.lazy import Fetch, LazyBlob
from aenv_cli.runtime.storage.swarm.blobs import SharedBlob
from aenv_cli.runtime.storage.swarm.service import Swarm

T = TypeVar("T")

# How long a read waits for a store that is away, before it fails.
PATIENCE_SECONDS = 120
# How often a corrupt or short reply is asked for.
CORRUPT_ATTEMPTS = 4
_CORRUPT_PAUSE_SECONDS = 0.05
# A blob's key in the cache stands for its blocks decompressed. These end its other keys.
_STORED, _TABLE = "raw", "table"


def _key(blob: RemoteBlob) -> str:
    # A ranged read cannot check the digest, so what a project's server sends is cached for it alone.
    project, _ = split_location(blob.location)
    return hashlib.sha256(f"{project}{blob.digest}/{blob.size}".encode()).hexdigest()[:32]


class Fetcher:
    def __init__(
        self,
        store: LayerStore,
        remotes: Remotes,
        cache: Cache,
        patience: float = PATIENCE_SECONDS,
        swarm: Swarm | None = None,
    ) -> None:
        self.cache = cache
        self.requests = 0
        self.fetched_bytes = 0
        self._store = store
        self._remotes = remotes
        self._patience = patience
        self._swarm = swarm
        self._counting = threading.Lock()
        # The locations whose last request failed, and how.
        self._away: dict[str, RemoteError] = {}

    def open(self, layer: str) -> Layer:
        """Open a layer's remote copy. For a ZFile that takes one request, or none if it is cached."""
        # Copies with one digest stand in for each other at any read; the others only here.
        blobs = {_key(blob): blob for blob in self._store.copies(layer)}.values()
        if not blobs:
            raise NotFound(f"layer {layer} is missing", hint="pull its image or snapshot again")
        return self._first_success(
            lambda: [partial(self._open_once, layer, blob) for blob in self._likeliest_first(blobs)]
        )

    def explain_wait(self, layer: str) -> RemoteError:
        locations = [blob.location for blob in self._store.copies(layer)]
        silent = f"no answer from {' or '.join(locations) or f'the store of layer {layer}'}"
        hint = "check the store and the network"
        return next(filter(None, map(self._away.get, locations)), RemoteError(silent, hint=hint))

    def _likeliest_first(self, blobs: Iterable[RemoteBlob]) -> list[RemoteBlob]:
        """A store that stalls would otherwise delay every read that another one can serve."""
        return sorted(blobs, key=lambda blob: blob.location in self._away)

    def drop_unreferenced(self) -> None:
        """Empty the cache of the blobs that no known layer is a copy of."""
        keys = {_key(blob) for layer in self._store.ids() for blob in self._store.copies(layer)}
        self.cache.forget(lambda key: key.removesuffix(_STORED).removesuffix(_TABLE) not in keys)

    def _open_once(self, layer: str, blob: RemoteBlob) -> Layer:
        is_opening = True

        def fetch(offset: int, length: int, verify: Callable[[bytes], bytes] = bytes) -> bytes:
            def attempts() -> list[Callable[[], bytes]]:
                # The record is read anew, because a push may have added a copy.
                known = self._likeliest_first(self._store.copies(layer))
                copies = [copy for copy in known if _key(copy) == _key(blob)]
                return [partial(self._request, copy, offset, length, verify) for copy in copies or [blob]]

            # While opening, `open` does the repeating.
            return _any_of(attempts()) if is_opening else self._first_success(attempts)

        key, shared = _key(blob), self._swarm and SharedBlob(self._swarm, layer, blob, self._request)
        fetch_stored = shared.stored(key + _STORED, fetch) if shared else fetch
        stored = LazyBlob(layer, key + _STORED, blob.size, fetch_stored, self.cache)
        try:
            stored.read_at(blob.size - ending_bytes(blob.size), ending_bytes(blob.size))
            source = untar(stored)
            if is_compressed(source):
                start = source.start if isinstance(source, Window) else 0
                zfile = ZFile(source)
                decoded: Fetch = partial(_fetch_decoded, zfile, start, fetch)
                if shared:
                    decoded = shared.decoded(key, key + _TABLE, zfile.size, decoded)
                decoded = partial(_decode_if_cached, zfile, start, stored, decoded)
                source = LazyBlob(layer, key, zfile.size, decoded, self.cache)
            opened = Layer(source, name=layer, unwrapped=True)
        except CorruptData:
            # What is cached as stored has passed no checksum of the format's.
            self.cache.forget(lambda cached: cached == stored.key)
            raise
        is_opening = False
        return opened

    def _request(self, blob: RemoteBlob, offset: int, length: int, verify: Callable[[bytes], bytes]) -> bytes:
        with self._counting:
            self.requests += 1
        try:
            data = self._remotes.open(blob).read_at(offset, length)
        except RemoteError as error:
            self._away[blob.location] = RemoteError(error.message, hint=error.hint)  # Without its frames.
            raise
        self._away.pop(blob.location, None)
        with self._counting:
            self.fetched_bytes += len(data)
        try:
            return verify(data)
        except CorruptData as error:
            message = f"cannot read {blob.digest} from {blob.location}: {error.message}"
            raise CorruptData(message, hint="the copy there is damaged: push it again") from None

    def _first_success(self, attempts: Callable[[], Iterable[Callable[[], T]]]) -> T:
        backoff, corrupt = Backoff(self._patience), 0
        while True:
            try:
                return _any_of(attempts())
            except RemoteError as error:
                backoff.wait(error)
            except CorruptData:
                if (corrupt := corrupt + 1) >= CORRUPT_ATTEMPTS:
                    raise
                time.sleep(_CORRUPT_PAUSE_SECONDS * corrupt)


def _any_of(attempts: Iterable[Callable[[], T]]) -> T:
    """Return the first result. If all fail, raise the error that is likeliest to pass."""
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except AenvError as error:
            errors.append(error)
    raise max(
        errors,
        key=lambda error: (
            isinstance(error, RemoteError) and not isinstance(error, Refused),
            isinstance(error, CorruptData),
        ),
    )


def _decode(zfile: ZFile, offset: int, length: int, data: bytes) -> bytes:
    skip = offset % zfile.block_size
    return zfile.decode(offset, length, data)[skip : skip + length]


def _fetch_decoded(
    zfile: ZFile,
    start: int,
    fetch: Callable[[int, int, Callable[[bytes], bytes]], bytes],
    offset: int,
    length: int,
) -> bytes:
    position, size = zfile.stored_range(offset, length)
    return fetch(start + position, size, partial(_decode, zfile, offset, length))


def _decode_if_cached(
    zfile: ZFile, start: int, stored: LazyBlob, otherwise: Fetch, offset: int, length: int
) -> bytes:
    """The blob's end came with its jump table. For a small layer that is all of it."""
    position, size = zfile.stored_range(offset, length)
    if data := stored.read_cached(start + position, size):
        with suppress(CorruptData):
            return _decode(zfile, offset, length, data)
    return otherwise(offset, length)
