"""What a sandbox's life cycle asks of the volumes, which are built on top of it."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aenv_cli.runtime.records import Sandbox, Snapshot


class VolumeMounts(Protocol):
    def registered(self, sandbox: Sandbox, snapshot: Snapshot) -> AbstractAsyncContextManager[Sandbox]:
        """Surround the commit of a sandbox that gets no machine yet. Yield the record to commit."""

    def attached(
        self, sandbox: Sandbox, snapshot: Snapshot, *, rolls_back: bool
    ) -> AbstractAsyncContextManager[tuple[Sandbox, Snapshot]]:
        """Surround a launch. Yield the record to commit, and the snapshot to start from."""
