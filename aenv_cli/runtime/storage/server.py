"""The life of the storage process."""

import fcntl
import importlib
import io
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from aenv_cli.errors import AenvError, Conflict
from aenv_cli.files import socket_address
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import LayerChain
from aenv_cli.registry.remote import Remotes
from aenv_cli.runtime.storage import protocol
from aenv_cli.runtime.storage.attachments import Attachments
from aenv_cli.runtime.storage.cache import DiskCache
from aenv_cli.runtime.storage.chains import Chains
from aenv_cli.runtime.storage.control import Control, Methods, accept_each
from aenv_cli.runtime.storage.fetcher import Fetcher
from aenv_cli.runtime.storage.fuse import FuseMounts
from aenv_cli.runtime.storage.outages import Outages
from aenv_cli.runtime.storage.prefetch import prefetch
from aenv_cli.runtime.storage.protocol import Message, Options, Stats
from aenv_cli.runtime.storage.recovery import own_workspace
from aenv_cli.runtime.storage.swarm.protocol import SWARM_SOCKET, Roster
from aenv_cli.runtime.storage.swarm.service import Swarm
from aenv_cli.runtime.storage.ublk import UblkServer, remove_devices

log = logging.getLogger(__name__)

SWEEP_SECONDS = 2
# With no node and nothing attached for this long, the process ends.
ABANDONED_SECONDS = 60
_LOCK_SECONDS = 10


class Server:
    def __init__(self, options: Options, stack: ExitStack) -> None:
        self._stopping = threading.Event()
        stack.enter_context(_take_lock(options.run_dir / "storage.lock"))
        store = LayerStore(options.layers_dir)
        self._cache = DiskCache(options.cache_dir, options.cache_bytes)
        self._swarm = swarm = Swarm(store, self._cache)
        self._fetcher = Fetcher(store, Remotes(options.remotes_dir), self._cache, swarm=swarm)
        self._chains = chains = Chains(store, self._fetcher)
        workspace = stack.enter_context(own_workspace(options.layers_dir))
        fuse = FuseMounts(options.run_dir, on_unmounted=self.stop)
        stack.callback(fuse.close)
        self._control = control = Control()
        remove_devices(options.run_dir)
        self._ublk = ublk = UblkServer(options.run_dir)
        on_retired = partial(control.announce, "retired")
        self._attachments = attachments = Attachments(chains, workspace, fuse, ublk, on_retired)
        stack.callback(attachments.close)
        stack.callback(ublk.close)
        outages = Outages(attachments, control, self._fetcher)
        methods: Methods = {
            "hello": self._hello,
            "stop": self.stop,
            "attachments": self._attached,
            "attach_disk": attachments.attach_disk,
            "attach_memory": attachments.attach_memory,
            "reserve_disk": attachments.reserve_disk,
            "reserve_memory": attachments.reserve_memory,
            "seal": attachments.seal,
            "follow_merge": attachments.follow_merge,
            "detach": attachments.detach,
            "abandon": attachments.abandon,
            "longest_wait": outages.longest_wait,
            "last_failure": outages.last_failure,
            "record": attachments.record,
            "recorded": attachments.recorded,
            "prefetch": self._prefetch,
            "stats": self._stats,
            "prune_cache": self._prune_cache,
            "shrink_cache": self._cache.shrink,
            "set_roster": lambda roster: self._set_roster(Roster(**roster)),
        }
        accept_each(_listen(options.run_dir / SWARM_SOCKET, stack), swarm.serve)
        control.listen(_listen(options.run_dir / protocol.SOCKET_NAME, stack), methods, self._is_quick)

    def run(self) -> None:
        needed_at = time.monotonic()
        while not self._stopping.wait(SWEEP_SECONDS):
            try:
                self._attachments.sweep()
                self._swarm.sweep()
                self._control.announce("cached", *self._ublk.take_used())
            except Exception:
                log.exception("cannot sweep")
            if self._control.connections or self._attachments.attached():
                needed_at = time.monotonic()
            elif time.monotonic() - needed_at > ABANDONED_SECONDS:
                return

    def stop(self) -> None:
        self._stopping.set()

    def _is_quick(self, method: str, arguments: Message) -> bool:
        if arguments.get("kind") == "ublk":
            return False
        if method in ("attach_disk", "attach_memory"):
            return self._chains.is_at_hand(tuple(arguments.get("volume", {}).get("layers", ())))
        return method in ("reserve_disk", "reserve_memory", "longest_wait")

    def _hello(self, cache_bytes: int, **_: object) -> Message:
        self._cache.resize(cache_bytes)
        self._swarm.update(Roster())  # The new node may be in no cluster.
        return {"version": protocol.VERSION, "pid": os.getpid(), "installation": protocol.INSTALLATION}

    def _set_roster(self, roster: Roster) -> None:
        self._swarm.update(roster)
        if roster.store.startswith("s3://"):  # Otherwise a member's first guest waits for boto3 to load.
            importlib.import_module("aenv_cli.registry.objects.s3")

    def _prefetch(self, chain: LayerChain, ranges: list[list[int]]) -> None:
        # More than this would push its own beginning out of the cache.
        prefetch(self._chains.get(chain), ranges, max_bytes=self._cache.limit // 2)

    def _stats(self) -> Stats:
        return Stats(
            cache_bytes=self._cache.size,
            cache_limit=self._cache.limit,
            fetched_bytes=self._fetcher.fetched_bytes,
            requests=self._fetcher.requests,
            received_bytes=self._swarm.received_bytes,
            served_bytes=self._swarm.served_bytes,
            resting_peers=len(self._swarm.links.resting()),
        )

    def _prune_cache(self) -> int:
        before = self._cache.size
        self._attachments.sweep()
        self._swarm.sweep()
        self._fetcher.drop_unreferenced()
        return max(0, before - self._cache.size)

    def _attached(self) -> dict[str, LayerChain]:
        self._control.settle()
        return self._attachments.attached()


def _take_lock(path: Path) -> io.FileIO:
    """Become the one process of this folder. A predecessor may still be on its way out."""
    file = io.FileIO(path, "a")
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.02)
    file.close()
    raise Conflict(f"cannot start the storage process: another one holds {path}")


def _listen(path: Path, stack: ExitStack) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    path.unlink(missing_ok=True)
    with socket_address(path) as address:
        listener.bind(address)
    stack.callback(path.unlink, missing_ok=True)
    listener.listen(socket.SOMAXCONN)
    return listener


def _report(message: Message) -> None:
    """Tell whoever started us how that went. They may be gone."""
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), protocol.encode(message))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    os.umask(0o077)
    # A request gives up the interpreter at each system call, and would wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    status = 1
    try:
        with ExitStack() as stack:
            with file_errors("start the storage process"):
                server = Server(Options.model_validate_json(sys.argv[1]), stack)
            # The handler runs in the main thread, which may hold the lock of the event that `stop` sets.
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.stop).start())
            _report({"result": None})
            server.run()
        status = 0
    except AenvError as error:
        _report(protocol.failure(error))
    except Exception:
        log.exception("the storage process failed")
    # Threads may be waiting for a store, and an orderly exit would wait for them.
    os._exit(status)
