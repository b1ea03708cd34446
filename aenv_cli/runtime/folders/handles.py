"""The files that a guest holds open. It is only a cache, but for those that have lost their names."""

import os
import threading

# For each sandbox, so that no guest can use up the node's descriptors.
MAX_OPEN_FILES = 1024


class Handles:
    """A caller gets a descriptor of its own, so that another thread's close cannot swap the file under it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By folder and handle: the node and the descriptor, least recently used first.
        self._files: dict[tuple[int, int], tuple[int, int]] = {}
        self._closed = False

    def add(self, folder: int, handle: int, node: int, fd: int) -> None:
        with self._lock:
            if self._closed or (folder, handle) in self._files:
                return
            self._files[folder, handle] = (node, os.dup(fd))
            oldest = next(iter(self._files)) if len(self._files) > MAX_OPEN_FILES else None
        if oldest:
            self.remove(*oldest)

    def get(self, folder: int, handle: int) -> int | None:
        with self._lock:
            if not (found := self._files.pop((folder, handle), None)):
                return None
            self._files[folder, handle] = found
            return os.dup(found[1])

    def any_of(self, folder: int, node: int) -> int | None:
        with self._lock:
            fds = (fd for (where, _), (what, fd) in self._files.items() if (where, what) == (folder, node))
            return next(map(os.dup, fds), None)

    def remove(self, folder: int, handle: int) -> None:
        with self._lock:
            found = self._files.pop((folder, handle), None)
        if found:
            os.close(found[1])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            keys = list(self._files)
        for key in keys:
            self.remove(*key)
