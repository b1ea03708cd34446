"""What takes space, in the home and in stores, and getting it back."""

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import Request, Response

from aenv_cli.errors import AenvError
from aenv_cli.registry.access import LentAccess
from aenv_cli.registry.stores import collect_store, delete_snapshot, list_snapshots
from aenv_cli.runtime.build.uploads import IN_USE_SECONDS, KEPT_SECONDS
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.native.routing import Body, native_router
from aenv_cli.server.native.streams import Stream, Streamed
from aenv_cli.server.views import Text, Wire

router = native_router()


class Collect(Body):
    cached_too: bool = False


class InStore(Body):
    url: Text
    access: LentAccess = LentAccess()


class CollectStore(InStore):
    dry_run: bool = False


@router.get("/space")
async def usage(node: NodeDep) -> list[dict[str, object]]:
    return [asdict(row) for row in await node.disk_usage.usage()]


@router.post("/space/collect")
async def collect(body: Collect, node: NodeDep) -> Response:
    """Stream a result with the `bytes` that were freed in the home."""

    async def work(_: Stream) -> object:
        uploads = node.builds.uploads.prune(IN_USE_SECONDS if body.cached_too else KEPT_SECONDS)
        return {"bytes": uploads + await node.disk_usage.collect(cached_too=body.cached_too)}

    return Streamed(work)


@router.post("/store/collect")
async def collect_in_store(body: CollectStore, request: Request) -> Response:
    """Stream a result with the `objects` and `bytes` that nothing in the store refers to."""
    access = access_for(request, body.access)

    async def work(_: Stream) -> object:
        return asdict(await in_thread(lambda _: collect_store(body.url, access, dry_run=body.dry_run)))

    return Streamed(work)


class StoredInfo(Wire):
    url: str
    pushed_at: datetime
    # Why it cannot be read. It then has none of the other fields.
    error: str | None = None
    snapshot_id: str | None = None
    image: str | None = None
    labels: dict[str, str] | None = None
    # Compressed, with the layers that it shares with others.
    size_bytes: int | None = None


@router.post("/store/list")
async def list_store(body: InStore, request: Request) -> list[StoredInfo]:
    access = access_for(request, body.access)
    rows = []
    for url, pushed_at, stored in await in_thread(lambda _: list_snapshots(body.url, access)):
        facts: dict[str, object] = {"url": url, "pushed_at": datetime.fromtimestamp(pushed_at, UTC)}
        if isinstance(stored, AenvError):
            facts["error"] = stored.message
        else:
            manifest = stored.manifest
            facts |= {"snapshot_id": manifest.id, "image": manifest.image, "labels": manifest.labels}
            facts["size_bytes"] = sum(blob.size for blob in stored.blobs.values())
        rows.append(StoredInfo.model_validate(facts))
    return rows


@router.post("/store/remove", status_code=204)
async def remove_from_store(body: InStore, request: Request) -> None:
    access = access_for(request, body.access)
    await in_thread(lambda _: delete_snapshot(body.url, access))
