"""E2B's record of a sandbox, which can be read for as long as its history stays."""

from datetime import datetime

from aenv_cli.runtime.history import Summary
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.views import Wire

router = api_router("sandboxes")


class SandboxRecord(Wire):
    template_id: str
    alias: str
    sandbox_id: str
    started_at: datetime
    stopped_at: datetime | None
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    # Whether its metrics and its logs are gone, which they are once it is removed.
    retention_expired: bool
    events_retention_expired: bool


@router.get("/unstable/sandboxes/{sandbox_id}/record")
async def record(sandbox_id: str, node: NodeDep) -> SandboxRecord:
    removal = None if node.sandboxes.look_up(sandbox_id) else node.history.removal(sandbox_id)
    stopped_at: datetime | None
    if removal and removal.summary:
        sandbox_id, summary, stopped_at = removal.sandbox_id, removal.summary, removal.time
    else:
        sandbox = node.sandboxes.find(sandbox_id)
        sandbox_id, summary = sandbox.id, Summary.of(sandbox)
        stopped_at = None if sandbox.is_live else sandbox.end_at
    return SandboxRecord(
        template_id=summary.template_id,
        alias=summary.template_name,
        sandbox_id=sandbox_id,
        started_at=summary.started_at,
        stopped_at=stopped_at,
        cpu_count=summary.cpus,
        memory_mb=summary.memory_mb,
        disk_size_mb=summary.disk_mb,
        retention_expired=removal is not None,
        events_retention_expired=removal is not None,
    )
