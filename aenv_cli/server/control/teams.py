"""E2B's teams and their keys, which are projects and theirs."""

from datetime import datetime
from typing import Annotated

from fastapi import Header

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.tenancy import Key
from aenv_cli.runtime.tenancy.directory import KEY_PREFIX, new_key
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.views import Text, Wire

router = api_router("teams")

TeamId = Annotated[str, Header(alias="X-Team-ID", description="A project's name.")]
_VALUE_LENGTH = len(new_key()) - len(KEY_PREFIX)


class Team(Wire):
    team_id: str
    name: str
    # Always empty: keys are stored hashed.
    api_key: str
    is_default: bool


class Named(Wire):
    name: Text


class Mask(Wire):
    prefix: str
    value_length: int
    masked_value_prefix: str
    masked_value_suffix: str


class TeamKey(Wire):
    id: str
    name: str
    mask: Mask
    created_at: datetime
    # Only in the answer that makes it.
    key: str = ""


def _team_key(key: Key) -> TeamKey:
    mask = Mask(
        prefix=KEY_PREFIX, value_length=_VALUE_LENGTH, masked_value_prefix="", masked_value_suffix=key.ending
    )
    return TeamKey(id=key.id, name=key.name, mask=mask, created_at=key.created_at)


@router.get("/teams")
async def list_teams(node: NodeDep) -> list[Team]:
    return [
        Team(team_id=one.name, name=one.name, api_key="", is_default=one.name == current_project())
        for one in await node.projects.all()
    ]


@router.get("/api-keys")
async def list_keys(node: NodeDep, team: TeamId = "") -> list[TeamKey]:
    return [_team_key(key) for key in await node.projects.keys() if team in ("", key.project)]


@router.post("/api-keys", status_code=201)
async def create_key(body: Named, node: NodeDep, team: TeamId = "") -> TeamKey:
    if not team:
        raise InvalidInput("a key needs a project", hint="send its name as X-Team-ID")
    key, secret = await node.projects.create_key(body.name, team)
    return _team_key(key).model_copy(update={"key": secret})


@router.patch("/api-keys/{key_id}")
async def rename_key(key_id: str, body: Named, node: NodeDep) -> dict[str, str]:
    await node.projects.rename_key(key_id, body.name)
    return {}


@router.delete("/api-keys/{key_id}", status_code=204)
async def remove_key(key_id: str, node: NodeDep) -> None:
    await node.projects.remove_key(key_id)
