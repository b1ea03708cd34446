"""Three nodes, each with its own home and network namespace, beside a real etcd and a real S3 server.

While it is open, the calling thread lives in the clients' namespace, as do the threads and processes that it
starts.
"""

import json
import os
import signal
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.client import Client
from aenv_cli.errors import AenvError, Busy, RemoteError
from aenv_cli.runtime.network import kernel
from tests.support.docker import SMALL_CONTAINERS
from tests.support.fork_servers import ForkedCli
from tests.support.netns import Namespace, World, closed_world
from tests.support.node import AENV, SMALL, ScratchNode
from tests.support.sdks import eventually
from tests.support.seeds import quick_boots
from tests.support.servers import S3Server, s3_server
from tests.support.threads import can_run

API_KEY = "e2b_" + "c1" * 20
# Long enough that a loaded machine does not pass for a dead one.
LEASE_SECONDS = int(os.environ.get("AENV_LEASE_SECONDS", 5))
SERVICES, CLIENTS = "198.51.100.10", "198.51.100.20"
STORE = "s3://bucket/cluster"
COUNTER = "(n=0; while :; do n=$((n+1)); echo $n >/dev/shm/n; mv /dev/shm/n /dev/shm/count; sleep 1; done)"


def patiently(call, seconds=120):
    """Repeat a call while the cluster says that it is between two states."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except (Busy, RemoteError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)


def start_counting(sandbox) -> None:
    sandbox.exec(
        [
            "sh",
            "-c",
            f"{COUNTER} </dev/null >/dev/null 2>&1 & sleep 0.1; until [ -e /dev/shm/count ]; do :; done",
        ]
    )


def count_of(sandbox) -> int:
    return int(patiently(lambda: sandbox.exec(["cat", "/dev/shm/count"])).text)


def assert_counts_on(sandbox, before: int) -> None:
    """The count lives in the guest's memory alone, so it goes on only if the process has survived."""
    now = count_of(sandbox)
    assert now >= before
    eventually(lambda: count_of(sandbox) > now)


class Host(ScratchNode):
    def __init__(self, root: Path, namespace: Namespace, env: dict[str, str]) -> None:
        super().__init__(root, env)
        self.namespace = namespace
        self.url = f"http://{namespace.address}:8000"
        self.remote = Client(self.url, api_key=API_KEY, home=root.parent / "client")
        self.api = httpx.Client(
            base_url=self.url, headers={"X-API-Key": API_KEY}, timeout=120, trust_env=False
        )
        self.process: subprocess.Popen | None = None
        self.is_cut_off = False

    def start(self, **env: str) -> None:
        self.home.create()
        argv = self.namespace.command(*self.command, "serve", "--listen", f"{self.namespace.address}:8000")
        with open(self.home.logs / "serve.log", "ab") as log:
            self.process = ForkedCli(
                argv,
                env=self.environ(env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )

    def is_ready(self) -> bool:
        assert self.process.poll() is None, self.log()[-3000:]
        with suppress(httpx.TransportError):
            return self.api.get("/ready", timeout=2).status_code == 204
        return False

    def _query(self, query: str) -> list[tuple]:
        with closing(sqlite3.connect(f"file:{self.home.catalog}?mode=ro", uri=True)) as catalog:
            return catalog.execute(query).fetchall()

    @property
    def id(self) -> str:
        return self._query("SELECT value FROM meta WHERE key = 'node_id'")[0][0]

    def machines(self) -> dict[str, str]:
        """The state of each sandbox's VMM as the kernel has it: "runs" or "stopped"."""
        states = {}
        query = "SELECT id, json_extract(record, '$.machine.pid') FROM sandboxes WHERE state = 'running'"
        for sandbox_id, pid in self._query(query):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    states[sandbox_id] = "runs" if can_run(pid) else "stopped"
        return states

    def kill_node(self) -> None:
        """Its VMMs, its storage process and its watchdog stay."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def kill_host(self) -> None:
        self.kill_node()
        inside = self.namespace.path.stat().st_ino
        doomed = {*self.processes(), *self._vmms()}
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").stat().st_ino == inside:
                    doomed.add(process)
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                if process.pid != self.namespace.pid:
                    process.kill()

    def _vmms(self) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/fd/2").readlink().is_relative_to(self.home.root):
                    yield process

    def stop(self) -> None:
        self.process.terminate()
        assert self.process.wait(180) == 0, self.log()[-3000:]
        self.process = None

    def cut_off(self, *addresses: str) -> None:
        """Drop the packets from and to these hosts, or to all but the clients."""
        others = (
            f"{{ {', '.join(addresses)} }}" if addresses else f"!= {{ {CLIENTS}, {self.namespace.address} }}"
        )
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; ip {side} {others} drop; }}"
            for hook, side in (("input", "saddr"), ("output", "daddr"))
        ]
        self.namespace.run("nft", "-f", "-", input="table ip partition {\n" + "\n".join(chains) + "\n}\n")
        self.is_cut_off = True

    def heal(self) -> None:
        if self.is_cut_off:
            self.namespace.run("nft", "delete", "table", "ip", "partition")
            self.is_cut_off = False
        if self.process:
            self.process.send_signal(signal.SIGCONT)
        else:
            self.start()

    def metric(self, series: str) -> float:
        lines = self.api.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{series} "))

    def block_bytes(self, direction: str) -> float:
        return self.metric(f'aenv_block_bytes_total{{direction="{direction}"}}')

    def records(self) -> list[dict]:
        lines = (self.home.logs / "serve.log").read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


class Cluster:
    def __init__(
        self, hosts: list[Host], etcd: ScratchEtcd, s3: S3Server, services: Namespace, world: World
    ) -> None:
        self.hosts = hosts
        self.etcd = etcd
        self.s3 = s3
        self.services = services
        self.world = world

    def owner(self, sandbox_id: str, *, asking: Host | None = None) -> Host:
        info = patiently((asking or self.hosts[0]).remote.sandbox(sandbox_id).refresh)
        return next(host for host in self.hosts if host.id == info.raw["nodeID"])

    def others(self, host: Host) -> list[Host]:
        return [one for one in self.hosts if one is not host]

    def open_only(self, *hosts: Host) -> None:
        """Cordon the others by draining them, and let every node know."""
        for host in hosts:
            patiently(host.remote.nodes.uncordon)
        for host in self.hosts:
            if host not in hosts:
                assert not patiently(host.remote.nodes.drain).failures
        for host in self.hosts:
            patiently(host.remote.nodes.list)

    def heal(self) -> None:
        if not self.etcd.is_running:
            self.services.call(self.etcd.start)
        for host in self.hosts:
            host.heal()
        for host in self.hosts:
            eventually(host.is_ready, 180)
        for host in self.hosts:
            eventually(
                lambda host=host: "down" not in {row["status"] for row in patiently(host.remote.nodes.list)}
            )

    def clear(self) -> None:
        client = self.hosts[0].remote
        for host in self.hosts:
            patiently(host.remote.nodes.uncordon)
        for host in self.hosts:  # Otherwise a node learns of that only at its next look at etcd.
            assert "cordoned" not in {row["status"] for row in patiently(host.remote.nodes.list)}
        for info in patiently(client.sandboxes):
            patiently(client.sandbox(info.id).remove)
        for snapshot in patiently(lambda: client.snapshots("snapshot")):
            with suppress(AenvError):
                client.remove_snapshot(snapshot)

    def tracebacks(self) -> list[str]:
        return [
            record["exception"] for host in self.hosts for record in host.records() if "exception" in record
        ]


@contextmanager
def three_nodes(folder: Path, command: list[str] = AENV, *, network: str = "none") -> Iterator[Cluster]:
    boots = quick_boots(SMALL)  # It may download, which nothing inside can.
    with ExitStack() as stack:
        world = stack.enter_context(closed_world())
        services, clients = world.add_host(SERVICES), world.add_host(CLIENTS)
        namespaces = [world.add_host(f"198.51.100.{number}") for number in (1, 2, 3)]
        etcd = services.call(stack.enter_context, ScratchEtcd(folder / "etcd", host=SERVICES))
        s3 = services.call(stack.enter_context, s3_server(folder / "s3", host=SERVICES))
        stack.enter_context(kernel.inside(clients.path))
        env = {
            **s3.env,
            "AENV_ETCD": etcd.url,
            "AENV_STORE": STORE,
            "AENV_API_KEY": API_KEY,
            "AENV_LEASE_SECONDS": str(LEASE_SECONDS),
            **SMALL_CONTAINERS,
            **boots,
            "AENV_NETWORK": network,
            "AENV_IMAGE_METADATA_KEY": "trainer/image",
        }
        hosts = [Host(folder / f"node{number}", one, env) for number, one in enumerate(namespaces, 1)]
        for host in hosts:
            host.use(command)
            stack.callback(host.kill_host)
            stack.enter_context(host.remote)
            stack.enter_context(host.api)
        cluster = Cluster(hosts, etcd, s3, services, world)
        cluster.heal()
        yield cluster
        cluster.heal()
        for host in hosts:
            host.stop()
        for host in hosts:
            eventually(lambda host=host: not host.processes(), 10)
