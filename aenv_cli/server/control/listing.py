"""Listing sandboxes, with E2B's filters."""

from collections.abc import Callable
from typing import Annotated, Literal
from urllib.parse import unquote, unquote_plus

from fastapi import Query, Request, Response
from pydantic import AwareDatetime

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.build.names import split_tag, untagged
from aenv_cli.runtime.records import Sandbox, SandboxState, is_id
from aenv_cli.server.context import api_router
from aenv_cli.server.control.paging import PAGE_LIMIT, Limit, NextToken
from aenv_cli.server.rows import every_sandbox, sandbox_page
from aenv_cli.server.views import Listed, e2b_state, listed_of

router = api_router("sandboxes")

# An idle sandbox is kept as paused, and shown as running.
_STATES: dict[str, list[SandboxState]] = {"running": ["running", "paused"], "paused": ["paused", "crashed"]}


def _matching(metadata: str) -> Callable[[Sandbox], bool]:
    # The SDKs encode each key and value twice, before the query's own encoding.
    pairs = [pair.partition("=")[::2] for pair in metadata.split("&") if pair]
    wanted = {unquote(unquote_plus(key)): unquote(unquote_plus(value)) for key, value in pairs}
    return lambda sandbox: wanted.items() <= sandbox.options.metadata.items()


@router.get("/v2/sandboxes")
async def list_sandboxes(
    request: Request,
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
    has_metadata = _matching(metadata)
    tag = split_tag(template)[1]
    spellings = {untagged(template), *filter(is_id, [tag])}  # A named snapshot's ID is NAME:ID.

    def keep(row: Sandbox) -> bool:
        return (
            e2b_state(row) in words
            and has_metadata(row)
            and (not template or bool(spellings & {row.shown_template_id, row.template_name}))
            and (not started_after or row.started_at >= started_after)
        )

    rows = await sandbox_page(
        request, response, keep, limit=limit, token=next_token, states=states, newest_first=order == "desc"
    )
    return [listed_of(row) for row in rows]


@router.get("/sandboxes")
async def list_running(
    request: Request, response: Response, metadata: str = "", next_token: NextToken = ""
) -> list[Listed]:
    has_metadata = _matching(metadata)
    rows = await every_sandbox(
        request,
        response,
        lambda row: row.is_live and has_metadata(row),
        token=next_token,
        states=_STATES["running"],
    )
    return [listed_of(row) for row in rows]
