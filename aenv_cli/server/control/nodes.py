"""The node's health, and AgentENV's view of nodes."""

import platform
import shutil
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import psutil
from fastapi import Request

from aenv_cli import __version__
from aenv_cli.errors import Conflict, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.vmm.host import cpu_info
from aenv_cli.server.context import NodeDep, Service, api_router, service_of
from aenv_cli.server.dispatch import (
    SURVEY,
    About,
    Dispatch,
)
from aenv_cli.server.views import Wire

if TYPE_CHECKING:
    from aenv_cli.cluster import Cluster

router = api_router("nodes")


def _allocated(sandboxes: Iterable[Sandbox]) -> tuple[int, int, int]:
    count = cpus = memory = 0
    for sandbox in sandboxes:
        count, cpus, memory = count + 1, cpus + sandbox.cpus, memory + (sandbox.memory_mb << 20)
    return count, cpus, memory


def _disk(node: Node) -> dict[str, object]:
    mounts = [
        one for one in psutil.disk_partitions(all=True) if node.home.root.is_relative_to(one.mountpoint)
    ]
    mount, usage = max(mounts, key=lambda one: len(one.mountpoint)), shutil.disk_usage(node.home.root)
    names = {"mountPoint": mount.mountpoint, "device": mount.device, "filesystemType": mount.fstype}
    return {**names, "usedBytes": usage.used, "totalBytes": usage.total}


def describe(service: Service) -> dict[str, object]:
    node, cluster = service.node, service.cluster
    running, cpus, memory = _allocated(node.sandboxes.by_start(["running"]))
    paused, paused_cpus, paused_memory = _allocated(
        one for one in node.sandboxes.by_start(["paused"]) if not one.is_stopped
    )
    ram, cpu, starts = psutil.virtual_memory(), cpu_info(), node.sandboxes.starts
    return {
        "id": node.id,
        "serviceInstanceID": node.instance_id,
        "clusterID": node.id,
        "hostname": socket.gethostname(),
        "version": __version__,
        "commit": "",
        "status": "ready",
        "sandboxCount": running,
        "sandboxPausedCount": paused,
        "sandboxStartingCount": starts.under_way,
        "createSuccesses": starts.succeeded,
        "createFails": starts.failed,
        "machineInfo": {
            "cpuFamily": cpu.get("cpu family", ""),
            "cpuModel": cpu.get("model", ""),
            "cpuModelName": cpu.get("model name", ""),
            "cpuArchitecture": platform.machine(),
        },
        "metrics": {
            "allocatedCPU": cpus,
            "allocatedMemoryBytes": memory,
            "pausedAllocatedCPU": paused_cpus,
            "pausedAllocatedMemoryBytes": paused_memory,
            "cpuCount": psutil.cpu_count(),
            "cpuPercent": round(psutil.cpu_percent()),
            "memoryUsedBytes": ram.total - ram.available,
            "memoryTotalBytes": ram.total,
            "disks": [_disk(node)],
        },
    } | (cluster.describe(cluster.lease.member) if cluster else {})


def cluster_of(request: Request) -> "Cluster":
    if cluster := service_of(request).cluster:
        return cluster
    raise Conflict("this node is not in a cluster", hint="`aenv serve --etcd URL --store URL` makes one")


def _check_is_this(node: Node, node_id: str) -> None:
    if node_id != node.id:
        raise NotFound(f"no node {node_id!r}", hint="GET /nodes lists them")


@router.get("/health", status_code=204)
async def health() -> None:
    """The only route that needs no key."""


@router.get("/nodes")
@SURVEY
async def list_nodes(request: Request) -> list[dict[str, object]]:
    return [describe(service_of(request))]


@router.get("/nodes/{node_id}")
@Dispatch(About.NODE, by=("node_id",))
async def get_node(node_id: str, node: NodeDep, request: Request) -> dict[str, object]:
    _check_is_this(node, node_id)
    templates = [snapshot.id for snapshot in node.snapshots.newest_first(["template"])]
    return describe(service_of(request)) | {"cachedBuilds": templates}


class NodeStatus(Wire):
    status: Literal["ready", "draining"]


@router.post("/nodes/{node_id}", status_code=204)
@Dispatch(About.NODE, by=("node_id",))
async def set_node_status(node_id: str, body: NodeStatus, node: NodeDep, request: Request) -> None:
    """A draining node takes no new sandboxes, and keeps those that it has."""
    _check_is_this(node, node_id)
    await cluster_of(request).cordon(body.status == "draining")
