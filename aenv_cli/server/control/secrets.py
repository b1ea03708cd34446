"""Secrets, on E2B's routes and on ours. No answer holds a value."""

from datetime import datetime
from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from aenv_cli.runtime.node import Node
from aenv_cli.runtime.secrets import Secret
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.paging import PAGE_LIMIT, Limit, NextToken, cursor_of, page
from aenv_cli.server.views import Text, Wire

router = api_router("secrets")


class SecretUpdate(Wire):
    value: Text = Field(repr=False)
    metadata: dict[Text, Text] | None = None


class NewSecret(SecretUpdate):
    name: Text
    randomized_placeholder: bool = False


class SecretView(Wire):
    secret_id: str
    name: str
    current_version: int
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime
    randomized_placeholder: bool
    placeholder: str | None = None

    @classmethod
    def of(cls, secret: Secret, *, with_placeholder: bool = True) -> "SecretView":
        facts = secret.model_dump(include={"metadata", "created_at", "updated_at"})
        if with_placeholder:
            facts["placeholder"] = secret.placeholder
        return cls(
            secret_id=secret.id,
            name=secret.label,
            current_version=secret.revision,
            randomized_placeholder=secret.is_randomized,
            **facts,
        )


@router.post("/secrets", status_code=201)
async def create(body: NewSecret, node: NodeDep) -> SecretView:
    randomized = body.randomized_placeholder
    secret = await node.secrets.create(body.name, body.value, body.metadata or {}, randomized=randomized)
    await node.egress.refresh()  # A running sandbox's rule may name one that was removed.
    return SecretView.of(secret)


@router.get("/secrets")
async def list_secrets(
    node: NodeDep, response: Response, limit: Limit = PAGE_LIMIT, next_token: NextToken = ""
) -> list[SecretView]:
    cursor = cursor_of(next_token)
    rows = (one for one in await node.secrets.all() if not cursor or (one.created_at, one.id) < cursor)
    return [SecretView.of(one) for one in page(rows, limit, response, lambda one: (one.created_at, one.id))]


@router.get("/secrets/{secret}")
async def get(
    secret: str, node: NodeDep, with_placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True
) -> SecretView:
    return SecretView.of(await node.secrets.find(secret), with_placeholder=with_placeholder)


async def updated(node: Node, reference: str, body: SecretUpdate) -> Secret:
    secret = await node.secrets.update(reference, body.value, body.metadata)
    await node.egress.refresh()
    return secret


@router.post("/secrets/{secret}")
async def update(secret: str, body: SecretUpdate, node: NodeDep) -> SecretView:
    return SecretView.of(await updated(node, secret, body), with_placeholder=False)


@router.delete("/secrets/{secret}", status_code=204)
async def remove(secret: str, node: NodeDep) -> None:
    await node.secrets.remove(secret)
    await node.egress.refresh()
