"""Secrets, and a sandbox's record of egress."""

from datetime import UTC, datetime

from aenv_cli.runtime.network.journal import Entry, Outcome
from aenv_cli.server.context import NodeDep
from aenv_cli.server.control import secrets
from aenv_cli.server.control.secrets import NewSecret, SecretUpdate, SecretView
from aenv_cli.server.native.routing import Reference, native_router
from aenv_cli.server.views import Text, Wire

router = native_router()


class EntryView(Wire):
    kind: str
    outcome: Outcome
    name: str
    address: str
    port: int
    protocol: str
    detail: str
    first_at: datetime
    last_at: datetime
    times: int

    @classmethod
    def of(cls, entry: Entry) -> "EntryView":
        first, last = (datetime.fromtimestamp(time, UTC) for time in (entry.first, entry.last))
        return cls(**entry.visit._asdict(), first_at=first, last_at=last, times=entry.times)


class EgressView(Wire):
    sandbox_id: str
    removed: bool
    entries: list[EntryView]


@router.get("/sandbox/egress")
async def egress(sandbox: Reference, node: NodeDep) -> EgressView:
    """The names that a sandbox has looked up and its connections, also after its removal."""
    found = node.history.find(sandbox)
    entries = [EntryView.of(entry) for entry in await node.egress_log.read(found.sandbox_id)]
    return EgressView(sandbox_id=found.sandbox_id, removed=found.removal is not None, entries=entries)


@router.get("/secrets")
async def list_secrets(node: NodeDep) -> list[SecretView]:
    return [SecretView.of(secret) for secret in await node.secrets.all()]


@router.post("/secrets", status_code=201)
async def create_secret(body: NewSecret, node: NodeDep) -> SecretView:
    return await secrets.create(body, node)


@router.put("/secret")
async def update_secret(secret: Text, body: SecretUpdate, node: NodeDep) -> SecretView:
    return SecretView.of(await secrets.updated(node, secret, body))


@router.delete("/secret", status_code=204)
async def remove_secret(secret: Text, node: NodeDep) -> None:
    await secrets.remove(secret, node)
