"""What a client asks before anything else: whether an engine answers, and which."""

import os
import platform
from collections import Counter
from datetime import UTC, datetime

import psutil
from fastapi import Response

from aenv_cli import __version__
from aenv_cli.architectures import HOST
from aenv_cli.runtime.projects import current_project
from aenv_cli.server.context import NodeDep
from aenv_cli.server.docker.parameters import timestamp
from aenv_cli.server.docker.paths import API_VERSION, OLDEST_API_VERSION, dotted
from aenv_cli.server.docker.routing import USES_IMAGES, docker_router
from aenv_cli.server.errors import json_response

# The first release of Docker's with our version of the API. Harnesses compare it with the oldest they accept.
ENGINE_VERSION = "25.0.0"

router = docker_router()


@router.api_route("/_ping", methods=["GET", "HEAD"])
async def ping() -> Response:
    # Builder 1 is the classic one, which a client reaches through POST /build with no BuildKit session.
    headers = {"Builder-Version": "1", "Swarm": "inactive", "Cache-Control": "no-store"}
    return Response("OK", headers=headers, media_type="text/plain")


@router.get("/version")
async def version() -> Response:
    details = {
        "ApiVersion": dotted(API_VERSION),
        "MinAPIVersion": dotted(OLDEST_API_VERSION),
        "Os": "linux",
        "Arch": HOST,
        "KernelVersion": platform.release(),
        "GitCommit": "",
        "GoVersion": "",
        "BuildTime": "",
    }
    components = [
        {"Name": "Engine", "Version": ENGINE_VERSION, "Details": {**details, "Experimental": "false"}},
        {"Name": "aenv", "Version": __version__},
    ]
    about = {"Platform": {"Name": f"aenv {__version__}"}, "Version": ENGINE_VERSION, "Components": components}
    return json_response(about | details)


@router.get("/info")
@USES_IMAGES
async def info(node: NodeDep) -> Response:
    """In a cluster it describes the node that was asked, and counts only that one's containers."""
    statuses = Counter(one.status for one in node.sandboxes.by_start() if one.main)
    return json_response(
        {
            "ID": node.id,
            "Name": platform.node(),
            "ServerVersion": ENGINE_VERSION,
            "OperatingSystem": f"aenv {__version__}",
            "OSType": "linux",
            "Architecture": platform.machine(),
            "KernelVersion": platform.release(),
            "Containers": statuses.total(),
            "ContainersRunning": statuses["running"],
            "ContainersPaused": statuses["paused"],
            "ContainersStopped": statuses.total() - statuses["running"] - statuses["paused"],
            "Images": sum(1 for _ in node.images.newest_first()),
            "NCPU": os.cpu_count(),
            "MemTotal": psutil.virtual_memory().total,
            "SystemTime": timestamp(datetime.now(UTC)),
            "DockerRootDir": "" if current_project() else str(node.home.root),
            "IndexServerAddress": "https://index.docker.io/v1/",
            "Driver": "overlaybd",
            "LoggingDriver": "json-file",
            "CgroupDriver": "cgroupfs",
            "CgroupVersion": "2",
            "DefaultRuntime": "aenv",
            "Runtimes": {"aenv": {}},
            "Plugins": {"Volume": ["local"], "Network": ["bridge", "null"], "Log": ["json-file"]},
            "Swarm": {"LocalNodeState": "inactive"},
            "SecurityOptions": [],
            "Labels": [],
            # The command line warns of each limit that an engine does not claim.
            **dict.fromkeys(("MemoryLimit", "SwapLimit", "CpuCfsPeriod", "CpuCfsQuota", "PidsLimit"), True),
            "LiveRestoreEnabled": True,
            "ExperimentalBuild": False,
        }
    )
