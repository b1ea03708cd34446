"""What a gateway adds to a command, and how a cluster's own costs grow with its size."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.bench.members import member, member_settings
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig
from aenv_cli.bench.simulation import simulation
from aenv_cli.client import Sandbox

NODES, SANDBOXES = 200, 100_000
_WARM_UP = 5


@dataclass
class Costs:
    """By operation: its times in milliseconds, and how many of etcd's keys each call read."""

    times: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    keys: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    etcd_bytes: int = 0


def command_samples(routes: Sequence[Sandbox], rounds: int) -> list[list[float]]:
    """Time a command through each handle of one sandbox, in turns so that all meet the same noise."""
    samples: list[list[float]] = [[] for _ in routes]
    for _ in range(_WARM_UP + rounds):
        for sandbox, times in zip(routes, samples, strict=True):
            with timed(times):
                sandbox.exec(["true"], check=True)
    return [times[_WARM_UP:] for times in samples]


async def scale_samples(folder: Path, sizes: Sequence[tuple[int, int]], rounds: int) -> list[Costs]:
    """Measure clusters of so many nodes and sandboxes, each on an etcd of its own, in turns."""
    async with AsyncExitStack() as stack:
        clusters = []
        for index, (nodes, sandboxes) in enumerate(sizes):
            etcd = stack.enter_context(ScratchEtcd(folder / f"etcd-{index}"))
            cluster = await stack.enter_async_context(simulation(etcd.url))
            await cluster.add_nodes(nodes)
            await cluster.fill(sandboxes)
            clusters.append((cluster, Costs(etcd_bytes=etcd.database_bytes)))
        for _ in range(rounds):
            for cluster, costs in clusters:
                operations = {"create": cluster.create, "look-up": cluster.look_up, "list": cluster.list_page}
                for name, operation in operations.items():
                    before = cluster.etcd.keys_read
                    with timed(costs.times[name]):
                        await operation()
                    costs.keys[name].append(cluster.etcd.keys_read - before)
        return [costs for _, costs in clusters]


def scale_rows(folder: Path, nodes: int, sandboxes: int, rounds: int) -> list[Row]:
    tenth, full = asyncio.run(
        scale_samples(folder, [(nodes // 10, sandboxes // 10), (nodes, sandboxes)], rounds)
    )
    size = f"{nodes} simulated nodes, {sandboxes:,} sandboxes"
    rows = [
        Row(
            f"{name}, {size}",
            "ms",
            times,
            "a tenth",
            tenth.times[name],
            at_most=None if name == "list" else 2,
        )
        for name, times in full.times.items()
    ]
    most = max(max(keys) for keys in full.keys.values())
    return [
        *rows,
        Row("most keys that one request read", "keys", [most]),
        Row("etcd's size for each sandbox", "B", [full.etcd_bytes / sandboxes]),
    ]


def _gateway_row(rig: Rig) -> Row:
    with ExitStack() as stack:
        etcd = stack.enter_context(ScratchEtcd(rig.folder / "etcd"))
        (rig.folder / "store").mkdir()
        settings = member_settings(rig.settings, etcd.url, (rig.folder / "store").as_uri())
        clients = [stack.enter_context(member(rig.folder / name, settings)) for name in ("first", "second")]
        sandbox = stack.enter_context(clients[0].start(TEMPLATE, timeout=0))
        (url,) = (row["url"] for row in clients[0].nodes.list() if row["id"] == sandbox.info.raw["nodeID"])
        clients.sort(key=lambda client: client.connection.url != url)
        direct, forwarded = command_samples(
            [one.sandbox(sandbox.id) for one in clients], len(rig.rounds(200))
        )
    return Row("a command through a gateway", "ms", forwarded, "sent to the owner", direct, at_most=1.5)


def run(rig: Rig) -> list[Row]:
    nodes, sandboxes = (20, 1000) if rig.quick else (NODES, SANDBOXES)
    gateway = _gateway_row(rig)
    rig.say(f"Filling etcd with {sandboxes:,} sandboxes")
    return [gateway, *scale_rows(rig.folder, nodes, sandboxes, len(rig.rounds(300)))]
