"""What nodes ask of each other, and the requests whose answer is put together from several nodes'."""

import asyncio
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from aenv_cli.cluster import Cluster, swarm
from aenv_cli.cluster.cluster import AskLoad
from aenv_cli.cluster.ownership.networks import Give
from aenv_cli.cluster.ownership.removals import AskRemoval
from aenv_cli.cluster.ownership.volumes import Answered
from aenv_cli.cluster.peers import PEER_PATH
from aenv_cli.cluster.scheduling.copies import Share
from aenv_cli.cluster.scheduling.forks import Children
from aenv_cli.cluster.scheduling.handover import Copy
from aenv_cli.cluster.scheduling.migration import Take
from aenv_cli.cluster.schema import Member
from aenv_cli.cluster.tenancy import AskDisk
from aenv_cli.errors import AenvError, InvalidInput, NotFound, Unauthorized
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.volumes.directory import Question
from aenv_cli.server.control.paging import PAGE_LIMIT
from aenv_cli.server.errors import json_response
from aenv_cli.server.traffic.tokens import AccessTokens, Signature, caller_of

_SURVEY_SECONDS = 10
# Of signatures, on other nodes. They share their connections with placement and migration.
_SEARCHES = 16


class Signer(Record):
    sandbox_id: str


class Signed(Record):
    value: str
    before: str
    expiration: str


class Calls:
    def __init__(self, cluster: Cluster, tokens: AccessTokens) -> None:
        self._cluster = cluster
        self._tokens = tokens
        self._searches = asyncio.Semaphore(_SEARCHES)

    async def answer(self, request: Request) -> Response:
        cluster, verb, body = (
            self._cluster,
            request.scope["path"].removeprefix(PEER_PATH),
            await request.body(),
        )
        if verb == swarm.VERB:
            return Response(await cluster.relay.answer(body), media_type="application/octet-stream")
        reply: Record
        if verb == "load":
            reply = cluster.admission.load(AskLoad.model_validate_json(body).snapshot_id)
        elif verb == "take":
            reply = await cluster.migrations.take(Take.model_validate_json(body))
        elif verb == "copy":
            reply = await cluster.migrations.handovers.receive(Copy.model_validate_json(body))
        elif verb == "children":
            reply = await cluster.forks.start(
                Children.model_validate_json(body), cluster.node.sandboxes.start_children
            )
        elif verb == "give":
            await cluster.migrations.give_as_asked(Give.model_validate_json(body))
            reply = Record()
        elif verb == "copies":
            reply = await cluster.copies.start(
                Share.model_validate_json(body), cluster.node.network_copies.start
            )
        elif verb == "projects":
            await cluster.projects.read(fresh=True)
            reply = Record()
        elif verb == "disk":
            reply = await cluster.node.disk_quota.here(AskDisk.model_validate_json(body).project)
        elif verb == "removal":
            reply = cluster.removals.answer(AskRemoval.model_validate_json(body))
        elif verb == "volume":
            reply = Answered(standing=await cluster.node.volumes.answer(Question.model_validate_json(body)))
        elif verb == "signer":
            signature = Signature(**Signed.model_validate_json(body).model_dump())
            # Apart from the clients on that node's host, whose turns may be waiting for that node.
            caller = f"node {caller_of(request.scope)}"
            reply = Signer(sandbox_id=await self._tokens.signer(signature, caller))
        else:
            raise NotFound(f"node {cluster.node.id} knows no call {verb!r}", hint="upgrade aenv on it")
        return Response(reply.model_dump_json(), media_type="application/json")

    async def signer(self, signature: Signature, caller: str) -> str:
        """A signed URL names no sandbox, so every node tries the tokens of its own."""
        return await self._tokens.signer(signature, caller, self._signer_elsewhere)

    async def _signer_elsewhere(self, signature: Signature) -> str | None:
        cluster, signed = self._cluster, Signed(**asdict(signature))
        failure: AenvError | None = None
        async with self._searches:
            calls = [
                asyncio.create_task(self._ask_signer(one, signed))
                for one in cluster.members.alive
                if one.id != cluster.node.id
            ]
            try:
                for call in asyncio.as_completed(calls):  # A node that hangs delays no other's answer.
                    if isinstance(reply := await call, Signer):
                        return reply.sandbox_id
                    failure = failure if isinstance(reply, Unauthorized) else reply
            finally:
                for task in calls:
                    task.cancel()
        if failure:
            raise failure
        return None

    async def _ask_signer(self, member: Member, signed: Signed) -> Signer | AenvError:
        try:
            return await self._cluster.peers.call(member, "signer", signed, Signer, _SURVEY_SECONDS)
        except AenvError as error:
            return error

    async def survey(self, request: Request) -> Response:
        path, query = request.scope["path"], request.query_params
        if path.endswith("/nodes"):
            return json_response(await self._nodes())
        if path.endswith("/metrics"):
            wanted = set(filter(None, query.get("sandbox_ids", "").split(",")))
            shares = await self._by_owner(wanted, must_exist=False)
            parts = await self._ask_each(
                path, {one: {"sandbox_ids": ",".join(ids)} for one, ids in shares.items()}
            )
            return json_response(
                {"sandboxes": {id_: row for one in parts for id_, row in one["sandboxes"].items()}}
            )
        shares = {one: [] for one in self._cluster.members.alive}
        if named := query.getlist("sandbox"):
            shares = await self._by_owner(set(named), must_exist=True)
        parts = await self._ask_each(path, {one: {"sandbox": ids} for one, ids in shares.items()})
        return json_response([row for part in parts for row in part])

    async def _by_owner(self, references: set[str], *, must_exist: bool) -> dict[Member, list[str]]:
        if len(references) > PAGE_LIMIT:
            raise InvalidInput(f"name at most {PAGE_LIMIT} sandboxes at a time")
        ordered, shares = sorted(references), defaultdict(list)
        located = await asyncio.gather(*map(self._cluster.routing.look_up, ordered))
        for reference, (found, owner) in zip(ordered, located, strict=True):
            if found and owner:
                shares[owner].append(found.id)
            elif must_exist and not found:
                raise NotFound(f"no sandbox {reference!r}", hint="`aenv ls` lists the sandboxes")
        return shares

    async def _ask(self, member: Member, target: str) -> Any:
        return json.loads(await self._cluster.peers.request(member, "GET", target, _SURVEY_SECONDS))

    async def _ask_each(self, path: str, queries: dict[Member, dict[str, Any]]) -> list[Any]:
        asked = (self._ask(one, f"{path}?{urlencode(query, doseq=True)}") for one, query in queries.items())
        return await asyncio.gather(*asked)

    async def _nodes(self) -> list[dict[str, object]]:
        members = self._cluster.members
        await members.refresh()

        async def row(member: Member, is_alive: bool) -> dict[str, object]:
            known = {"id": member.id, "hostname": member.hostname, **self._cluster.describe(member)}
            try:
                (told,) = await self._ask(member, "/nodes") if is_alive else [{"status": "down"}]
            except AenvError:
                told = {"status": "unreachable"}
            return {**known, **told}

        return await asyncio.gather(*(row(state.member, state.is_alive) for state in members.states.values()))
