"""Listing sandboxes, with E2B's filters."""

from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import unquote, unquote_plus

from fastapi import Query, Response
from pydantic import AwareDatetime

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.records import Sandbox, SandboxState
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.paging import PAGE_LIMIT, Limit, NextToken, cursor_of, page
from aenv_cli.server.control.references import catalog_name
from aenv_cli.server.views import Listed, e2b_state, listed_of

router = api_router("sandboxes")

# A sandbox that dozes is kept as paused, and shown as running.
_STATES: dict[str, list[SandboxState]] = {"running": ["running", "paused"], "paused": ["paused", "crashed"]}


def _matching(sandboxes: Iterator[Sandbox], metadata: str) -> Iterator[Sandbox]:
    # The SDKs encode each key and value twice, before the query's own encoding.
    pairs = [pair.partition("=")[::2] for pair in metadata.split("&") if pair]
    wanted = {unquote(unquote_plus(key)): unquote(unquote_plus(value)) for key, value in pairs}
    return (sandbox for sandbox in sandboxes if wanted.items() <= sandbox.options.metadata.items())


@router.get("/v2/sandboxes")
async def list_sandboxes(
    node: NodeDep,
    response: Response,
    state: Annotated[list[str] | None, Query()] = None,
    metadata: str = "",
    template: str = "",
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    limit: Limit = PAGE_LIMIT,
    next_token: NextToken = "",
) -> list[Listed]:
    words = {word for text in state or () for word in text.split(",") if word} or _STATES.keys()
    if unknown := words - _STATES.keys():
        raise InvalidInput(f"state: {min(unknown)!r} is neither running nor paused")
    states = {one for word in words for one in _STATES[word]}
    rows = node.catalog.sandboxes.by_start(states, newest_first=order == "desc", past=cursor_of(next_token))
    rows = _matching((row for row in rows if e2b_state(row) in words), metadata)
    if template:
        rows = (row for row in rows if catalog_name(template) in (row.template_id, row.template_name))
    if started_after:
        rows = (row for row in rows if row.started_at >= started_after)
    return [listed_of(row) for row in page(rows, limit, response, lambda row: (row.started_at, row.id))]


@router.get("/sandboxes")
async def list_running(node: NodeDep, metadata: str = "") -> list[Listed]:
    rows = node.catalog.sandboxes.by_start(_STATES["running"])
    return [listed_of(row) for row in _matching(rows, metadata) if row.is_live]
