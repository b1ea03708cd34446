"""The node's connection to the storage process."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, pidfd_send_signal
from typing import Any, Self

from aenv_cli.errors import AenvError, Incompatible, MissingDependency, Unsupported
from aenv_cli.files import socket_address
from aenv_cli.registry.manifest import LayerChain, Run
from aenv_cli.runtime.storage import protocol, ublk
from aenv_cli.runtime.storage.connection import Connection
from aenv_cli.runtime.storage.mount import clear_dead_mounts
from aenv_cli.runtime.storage.protocol import BlockDeviceKind, Options, Outage, Stats
from aenv_cli.runtime.storage.recording import MAX_RANGES
from aenv_cli.runtime.storage.swarm.protocol import Roster

log = logging.getLogger(__name__)

START_SECONDS = 60
STOP_SECONDS = 10


def choose_block_device(setting: BlockDeviceKind) -> tuple[BlockDeviceKind, str]:
    """Return the kind that serves disks on this host and, where `auto` passes ublk over, the reason."""
    if setting != "ublk":
        return "fuse", "it has not been measured to be faster" if setting == "auto" else ""
    if obstacle := ublk.obstacle():
        raise MissingDependency(f"cannot serve disks through ublk: {obstacle}", hint=protocol.UBLK_HINT)
    return "ublk", ""


class Storage:
    """Made by `start`. An attachment's name is any text that the caller chooses.

    A process of another installation of aenv serves on until nothing is attached. It is then replaced, and
    calls wait for its successor.
    """

    def __init__(self, options: Options, log_path: Path, block_device: BlockDeviceKind) -> None:
        self.pid = 0
        self.block_device = block_device
        self.is_outdated = False
        self._options = options
        self._log_path = log_path
        self._hint = f"see {log_path}"
        self._pidfd: int | None = None
        self._died = asyncio.Event()
        self._attached: set[str] = set()
        self._replacing: asyncio.Task[None] | None = None

    @classmethod
    async def start(
        cls,
        *,
        run_dir: Path,
        layers_dir: Path,
        cache_dir: Path,
        remotes_dir: Path,
        cache_bytes: int,
        log_path: Path,
        block_device: BlockDeviceKind = "fuse",
    ) -> Self:
        """Adopt the live process of `run_dir`, or start one that outlives the caller."""
        options = Options(
            run_dir=run_dir.absolute(),
            layers_dir=layers_dir.absolute(),
            cache_dir=cache_dir.absolute(),
            remotes_dir=remotes_dir.absolute(),
            cache_bytes=cache_bytes,
        )
        options.run_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage = cls(options, log_path, choose_block_device(block_device)[0])
        if not await storage._adopt():
            await storage._launch()
        elif storage.is_outdated:
            storage._attached.update(await storage.attachments())
            storage._replace_if_unused()
        return storage

    async def _launch(self) -> None:
        await asyncio.to_thread(_spawn, self._options, self._log_path)
        if not await self._adopt():
            raise AenvError("cannot start the storage process: it does not answer", hint=self._hint)
        # If aenv was upgraded under this node, another process would be no different.
        self.is_outdated = False

    async def _adopt(self) -> bool:
        options = self._options
        try:
            with socket_address(options.run_dir / protocol.SOCKET_NAME) as address:
                _, self._connection = await asyncio.get_running_loop().create_unix_connection(
                    lambda: Connection(self._hint), address
                )
        except (FileNotFoundError, ConnectionError):
            return False
        try:
            hello = await self._call("hello", cache_bytes=options.cache_bytes)
            self.pid = hello["pid"]
            if hello["version"] != protocol.VERSION:
                raise Incompatible(
                    f"the storage process (PID {self.pid}) belongs to another version of aenv",
                    hint="run `aenv daemon stop` with that version",
                )
            self._pidfd = os.pidfd_open(self.pid)
        except BaseException as error:
            was_dying = self._connection.lost.done() or isinstance(error, ProcessLookupError)
            await self.close()
            if was_dying and isinstance(error, Exception):
                return False
            raise
        self.is_outdated = hello.get("installation") != protocol.INSTALLATION
        self._died.clear()
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_death)
        return True

    def _replace_if_unused(self) -> None:
        if self.is_outdated and not self._attached and not self._replacing and self.alive:
            self._replacing = asyncio.create_task(self._replace())

    async def _replace(self) -> None:
        try:
            if self._connection.waiting:
                await asyncio.wait(self._connection.waiting.values())
            await self.stop()
            await self._launch()
            log.info("replaced the storage process of another installation")
        except (AenvError, OSError) as error:  # From here on it counts as dead, and is started again.
            log.error("cannot replace the storage process: %s", error)
        finally:
            self._replacing = None

    async def _await_replacement(self) -> None:
        if self._replacing and self._replacing is not asyncio.current_task():
            await asyncio.wait([self._replacing])

    @property
    def alive(self) -> bool:
        """False once the process has died or the connection was closed."""
        return bool(self._replacing) or not (self._died.is_set() or self._connection.lost.done())

    async def wait_closed(self) -> None:
        """Return when the process has died, and `recover_disks` may take its layers."""
        while self._replacing or not self._died.is_set():
            await self._died.wait()
            await self._await_replacement()

    async def attach_disk(
        self, name: str, volume: LayerChain, *, max_bytes: int | None = None, read_only: bool = False
    ) -> Path:
        """Put an empty writable layer on the chain, and return the file or device for a VMM to open."""
        return await self._attach(
            "attach_disk",
            name,
            volume=volume,
            max_bytes=max_bytes,
            read_only=read_only,
            kind=self.block_device,
        )

    async def attach_memory(self, name: str, volume: LayerChain, *, private: bool = False) -> Path:
        """Return a file to map privately. Unless `private`, equal chains share it and its page cache."""
        return await self._attach("attach_memory", name, volume=volume, private=private)

    async def reserve_disk(self, name: str, size: int, max_bytes: int | None = None) -> Path:
        """Return a file or device whose reads fail until `attach_disk` is given the same name."""
        return await self._attach(
            "reserve_disk", name, size=size, max_bytes=max_bytes, kind=self.block_device
        )

    async def reserve_memory(self, name: str, size: int) -> Path:
        """The same for `attach_memory`. The file's page cache is not shared."""
        return await self._attach("reserve_memory", name, size=size)

    async def seal(self, name: str) -> LayerChain:
        """Make a layer of what was written since the last seal, if anything was. The disk goes on."""
        return LayerChain(**await self._call("seal", name=name))

    async def follow_merge(self, name: str, run: Run, merged: str) -> LayerChain:
        """Have a disk read from one layer in place of a run, if it has that run. Return its chain."""
        return LayerChain(**await self._call("follow_merge", name=name, run=run, merged=merged))

    async def detach(self, name: str) -> None:
        """Take the file away and discard its unsealed writes. An unknown name is no error."""
        await self._call("detach", name=name)
        self._attached.discard(name)
        self._replace_if_unused()

    async def abandon(self, names: Sequence[str]) -> bool:
        """Fail the reads with which a killed VMM waits for a store: until then it cannot exit.

        Return whether a memory file that it shares still has reads that wait.
        """
        return bool(await self._call_if_known("abandon", names=names))

    async def longest_wait(
        self, names: Sequence[str], *, blocking: int = 0, endless: bool = False
    ) -> Outage | None:
        """Describe the read that has waited longest for a store, if any waits.

        With a process as `blocking`, a read of memory counts only while that process stands still.
        With `endless`, the reads that wait now go on waiting for as long as their store is away.
        """
        found = await self._call_if_known("longest_wait", names=names, blocking=blocking, endless=endless)
        return Outage(**found) if found else None

    async def last_failure(self, names: Sequence[str]) -> Outage | None:
        """Describe the last read that a store failed. Of shared memory, it may be another machine's."""
        found = await self._call_if_known("last_failure", names=names)
        return Outage(**found) if found else None

    async def attachments(self) -> dict[str, LayerChain]:
        return {name: LayerChain(**chain) for name, chain in (await self._call("attachments")).items()}

    async def record(self, name: str) -> None:
        """Start noting what is read from an attachment. Memory must be attached as `private`."""
        await self._call("record", name=name)

    async def recorded(self, name: str) -> list[tuple[int, int]]:
        """End the recording, and return the offset and length of each range read, in ascending order."""
        return [(offset, length) for offset, length in await self._call("recorded", name=name)]

    async def prefetch(self, volume: LayerChain, ranges: Sequence[tuple[int, int]]) -> None:
        """Fetch a chain's indexes, and those of the ranges that are neither local nor cached.

        Reads that come meanwhile share its requests, so it may run beside a restore.
        """
        await self._call("prefetch", volume=volume, ranges=ranges[:MAX_RANGES])

    async def set_roster(self, roster: Roster) -> None:
        """Have it ask these peers for blocks, until another node connects."""
        await self._call_if_known("set_roster", roster=roster)

    async def stats(self) -> Stats:
        return Stats(**await self._call("stats"))

    async def prune_cache(self) -> int:
        """Let go of all that is kept of deleted layers, and return how many cached bytes that freed."""
        return int(await self._call("prune_cache"))

    async def shrink_cache(self, by: int) -> None:
        await self._call("shrink_cache", by=by)

    async def close(self) -> None:
        """Drop the connection. The process goes on."""
        await self._await_replacement()
        self._forget_process()
        await self._connection.close()

    async def stop(self) -> None:
        """Unmount and end the process. Disks still attached are left for `recover_disks`."""
        await self._await_replacement()
        self.is_outdated = False
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await self._call("stop")
        if not await self._ends_in_time() and self._pidfd is not None:
            with suppress(ProcessLookupError):
                pidfd_send_signal(self._pidfd, SIGKILL)
            await self._ends_in_time()
        await self.close()
        await asyncio.to_thread(clear_dead_mounts, self._options.run_dir)
        await asyncio.to_thread(ublk.remove_devices, self._options.run_dir)

    async def _ends_in_time(self) -> bool:
        if self._pidfd is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._died.wait(), STOP_SECONDS)
        return self._died.is_set()

    async def _attach(self, method: str, name: str, **arguments: object) -> Path:
        self._attached.add(name)
        try:
            return Path(await self._call(method, name=name, **arguments))
        except asyncio.CancelledError:
            # The process goes on with the request, and nobody would know of the attachment.
            self._connection.send("detach", {"name": name})
            raise

    async def _call_if_known(self, method: str, **arguments: object) -> Any:
        """Return None if the process is one that an earlier version started, and lacks the method."""
        with suppress(Unsupported):
            return await self._call(method, **arguments)
        return None

    async def _call(self, method: str, **arguments: object) -> Any:
        await self._await_replacement()
        return protocol.result_of(await self._connection.call(method, arguments))

    def _on_death(self) -> None:
        self._forget_process()
        # If it is our child, nobody should find it among the processes after `wait_closed`.
        with suppress(ChildProcessError):
            os.waitpid(self.pid, os.WNOHANG)
        self._died.set()

    def _forget_process(self) -> None:
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None


def _spawn(options: Options, log_path: Path) -> None:
    log_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(log_path, "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "aenv_cli.runtime.storage", options.model_dump_json()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            # numpy would start a thread a core for linear algebra, and malloc an arena a thread.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"},
            start_new_session=True,
        )
    assert process.stdout is not None
    threading.Thread(target=process.wait, name="storage-reaper", daemon=True).start()
    deadline = threading.Timer(START_SECONDS, process.kill)
    deadline.start()
    with process.stdout:
        line = process.stdout.readline()
    deadline.cancel()
    if line:
        protocol.result_of(json.loads(line))
