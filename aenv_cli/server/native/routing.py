"""What these routes share. Names may hold slashes, so they come in the query and never in the path."""

import difflib
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, TypeVar

from fastapi import Depends, Query
from pydantic import ConfigDict

from aenv_cli.causes import BLAME, Blame
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import MainProcess, Sandbox, Snapshot, Status
from aenv_cli.server.context import NodeDep, Router, api_router
from aenv_cli.server.dispatch import (
    Dispatch,
)
from aenv_cli.server.views import (
    Detail,
    Listed,
    SnapshotInfo,
    Text,
    Wire,
    detail_fields,
    info_of,
    listed_fields,
)

NATIVE = "/aenv/v1"

Failure = TypeVar("Failure", bound=AenvError)
Reference = Annotated[Text, Query(description="A name, an ID or a unique prefix of the ID.")]


class Body(Wire):
    """A newer client's option is refused, never ignored."""

    model_config = ConfigDict(extra="forbid")


def native_router(*, while_draining: bool = False, dispatch: Dispatch | None = None) -> Router:
    return api_router("aenv", NATIVE, dispatch=dispatch, while_draining=while_draining)


def suggesting(error: Failure, reference: str, names: Iterable[str]) -> Failure:
    by_lower_case = {name.lower(): name for name in names if name != reference}
    if close := difflib.get_close_matches(reference.lower(), by_lower_case, n=1):
        error.hint = f"did you mean {by_lower_case[close[0]]!r}?"
    return error


def find_sandbox(node: Node, reference: str) -> Sandbox:
    try:
        return node.sandboxes.find(reference)
    except NotFound as error:
        if node.history.removal(reference):
            raise
        raise suggesting(error, reference, node.sandboxes.names()) from None


async def find_snapshot(node: Node, reference: str) -> Snapshot:
    reference = await node.steps.resolve(reference)
    try:
        return node.snapshots.find(reference)
    except NotFound as error:
        if node.sandboxes.look_up(reference):
            error.hint = f"that is a sandbox: snapshot it first, with `aenv snapshot create {reference}`"
            raise
        raise suggesting(error, reference, node.snapshots.names()) from None


async def _sandbox_id(sandbox: Reference, node: NodeDep) -> str:
    return find_sandbox(node, sandbox).id


# From the query's `sandbox`.
SandboxId = Annotated[str, Depends(_sandbox_id)]


class Port(Wire):
    address: str = "127.0.0.1"
    host_port: int = 0
    guest_port: int


class MainRow(Wire):
    """The latest run of a main process."""

    argv: list[str]
    started_at: datetime | None
    finished_at: datetime | None
    exit_code: int | None
    oom_killed: bool
    error: str
    health: str

    @classmethod
    def of(cls, main: MainProcess) -> "MainRow":
        has_exited = main.status == "exited"
        return cls(
            argv=list(main.spec.argv),
            started_at=main.started_at,
            finished_at=main.finished_at if has_exited else None,
            exit_code=main.exit_code if has_exited else None,
            oom_killed=main.oom_killed,
            error=main.error,
            health=main.health.status if main.health else "",
        )


class NetworkRow(Wire):
    """A sandbox's place in a private network."""

    network_id: str
    name: str
    address: str
    aliases: list[str]


class Row(Listed):
    state: Status  # type: ignore[assignment]
    # Paused for being idle. It counts as running, since any use wakes it.
    idle: bool
    ports: list[Port]
    # Whether each command is followed by a snapshot.
    record: bool = False
    # Why it has crashed.
    cause: str | None = None
    blame: Blame | None = None
    main: MainRow | None = None
    networks: list[NetworkRow] = []


class Described(Row, Detail):
    pass


def _our_fields(sandbox: Sandbox) -> dict[str, object]:
    ports = [port.model_dump() for port in sandbox.options.ports]
    ours: dict[str, object] = {"state": sandbox.status, "idle": sandbox.idle, "ports": ports}
    if sandbox.options.record:
        ours["record"] = True
    if sandbox.options.networks:
        ours["networks"] = [
            NetworkRow(
                network_id=one.network_id,
                name=one.network_name,
                address=str(one.address.ip),
                aliases=[*one.aliases],
            )
            for one in sandbox.options.networks
        ]
    if sandbox.main:
        ours["main"] = MainRow.of(sandbox.main)
    if cause := sandbox.cause_of_crash:
        ours |= {"cause": cause, "blame": BLAME.get(cause, "host")}
    return ours


def row_of(sandbox: Sandbox) -> Row:
    return Row.model_validate(listed_fields(sandbox) | _our_fields(sandbox))


def describe(node: Node, sandbox: Sandbox) -> Described:
    if closed := node.ports.closed(sandbox):
        taken = [f"port {port.host_port} is not published: another program has it" for port in closed]
        sandbox = sandbox.but(warnings=(*sandbox.warnings, *taken))
    last = node.snapshots.get(sandbox.snapshot_id) if sandbox.state == "paused" else None
    return Described.model_validate(detail_fields(sandbox, last, node.settings.domain) | _our_fields(sandbox))


async def describe_saved(node: Node, saved: Snapshot, *, sync: bool) -> SnapshotInfo:
    """Answer a request for a snapshot. With `sync`, that waits until it would survive a power cut."""
    if sync:
        await node.snapshots.flush()
    return info_of(node.snapshots.get(saved.id))
