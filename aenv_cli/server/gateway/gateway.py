"""Deciding which node serves a request."""

import asyncio
import json
from contextlib import nullcontext, suppress
from typing import Any

from starlette.datastructures import Headers, QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_cli.architectures import Architecture, parse_platform
from aenv_cli.cluster import Cluster
from aenv_cli.cluster.ownership.index import Found
from aenv_cli.cluster.peers import PEER_PATH
from aenv_cli.cluster.scheduling.placement import Need
from aenv_cli.cluster.schema import ALIVE, Member
from aenv_cli.errors import AenvError, Busy, Conflict
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import Sandbox, Snapshot, is_id
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.server.access.gate import Gate
from aenv_cli.server.auth import check_head
from aenv_cli.server.connection import while_connected
from aenv_cli.server.context import is_local, limited
from aenv_cli.server.dispatch import (
    About,
    Does,
)
from aenv_cli.server.docker.paths import is_docker
from aenv_cli.server.envd import ENVD_PORT
from aenv_cli.server.errors import as_aenv_error, error_response, json_response
from aenv_cli.server.gateway import networks
from aenv_cli.server.gateway.calls import Calls
from aenv_cli.server.gateway.folders import node_with_folders
from aenv_cli.server.gateway.hops import Hops, hops_of, is_call
from aenv_cli.server.gateway.links import Links, NotConnected
from aenv_cli.server.gateway.local import BUILD_PIN_SECONDS, NODE_HEADER, Local
from aenv_cli.server.gateway.subjects import Subject, context_pin, link_pin, subject_of, template_pin
from aenv_cli.server.idempotency import REMEMBER_SECONDS
from aenv_cli.server.native.routing import NATIVE, row_of
from aenv_cli.server.native.streams import jsonable
from aenv_cli.server.traffic import AccessTokens, Target, target_of
from aenv_cli.server.traffic.tokens import Signature, caller_of
from aenv_cli.server.views import listed_of

# Requests that need no key make at most so many reads of etcd at a time, which also holds the node's lease.
KEYLESS_READS = 16


class Gateway:
    def __init__(
        self, app: ASGIApp, gate: Gate, cluster: Cluster, api_key: str, tokens: AccessTokens
    ) -> None:
        self._cluster = cluster
        self._node = cluster.node
        self._gate = gate
        self._local = Local(app, cluster)
        self._calls = Calls(cluster, tokens)
        self._hops = Hops(cluster.config.secret, cluster.node.id, api_key)
        self._keyless_reads = asyncio.Semaphore(KEYLESS_READS)
        self._links = Links(cluster.peers.tls)
        cluster.members.on_absent.add(self._links.give_up)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            self._hops.receive(scope)
            await self._route(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_begun:
                raise
            await error_response(as_aenv_error(error))(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        check_head(scope)
        if target := target_of(scope):
            await self._to_owner(Subject(About.TRAFFIC, (target.sandbox_id,)), scope, receive, send)
        elif signature := Signature.of(scope):
            await self._route_signed(signature, scope, receive, send)
        elif scope["path"] == "/ready":
            self._cluster.fence.check()
            await Response(status_code=204)(scope, receive, send)
        else:
            await self._gate.serve(scope, lambda: self._route_api(subject_of(scope), scope, receive, send))

    async def _route_signed(self, signature: Signature, scope: Scope, receive: Receive, send: Send) -> None:
        signer = None
        with while_connected(scope):
            signer = Target(await self._calls.signer(signature, caller_of(scope)), ENVD_PORT)
        if signer:
            scope["headers"] = signer.naming(scope["headers"])  # So that no node searches again.
            await self._route(scope, receive, send)

    async def _route_api(self, subject: Subject, scope: Scope, receive: Receive, send: Send) -> None:
        cluster, path = self._cluster, scope["path"]
        about, is_first_hop = subject.about, not hops_of(scope)
        if scope["type"] != "http":
            await self._local.serve_traffic(scope, receive, send)  # Which refuses it.
        elif is_call(scope) and path.startswith(PEER_PATH):
            await (await self._calls.answer(Request(scope, receive)))(scope, receive, send)
        elif about is About.SANDBOX:
            await self._to_owner(subject, scope, receive, send)
        elif about is About.NETWORK:
            members = await networks.a_member_of(cluster, subject.references[0])
            await self._to_owner(subject._replace(references=members), scope, receive, send)
        elif about is About.CONTAINER_IN_BODY:
            body, receive = await _read_ahead(scope, receive)
            subject = subject._replace(references=networks.container_in(body))
            await self._to_owner(subject, scope, receive, send)
        elif about is About.ANYWHERE or not is_first_hop:
            await self._local.serve(subject, scope, receive, send)
        elif about is About.SURVEY:
            await (await self._calls.survey(Request(scope, receive)))(scope, receive, send)
        elif about in (About.TEMPLATE, About.UPLOAD_LINK):
            pin = (template_pin if about is About.TEMPLATE else link_pin)(subject.references[0])
            async with self._keyless_reads if about is About.UPLOAD_LINK else nullcontext():
                member = await cluster.routing.pinned(pin)
            await self._to(member, subject, scope, receive, send)
        elif about is About.BUILD_CONTEXT:
            # A caller on this host may name its paths, so its builds stay here.
            pin, here = context_pin(subject.references[0]), cluster.lease.member
            member = await cluster.routing.pin(pin, here, BUILD_PIN_SECONDS) if not is_local(scope) else None
            await self._to(member, subject, scope, receive, send)
        elif about is About.FOLDER:
            async with self._keyless_reads:
                node = await self._node.volumes.folders.node_of(subject.references[0])
            await self._to(await cluster.living_node(node) if node else None, subject, scope, receive, send)
        elif about is About.NODE:
            await self._to(await cluster.living_node(subject.references[0]), subject, scope, receive, send)
        else:
            body, receive = await _read_ahead(scope, receive)
            if is_docker(scope):
                body = _as_a_start(body)
            place = self._place_sandbox if about is About.NEW_SANDBOX else self._place_build
            member = await place(body, scope) or cluster.lease.member
            with cluster.placement.sending(member):
                await self._to(member, subject, scope, receive, send)

    async def _to(
        self, member: Member | None, subject: Subject, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if member is None or member.id == self._node.id:
            await self._local.serve(subject, scope, receive, send)
        else:
            await self._links.forward(member, self._hops.headers_for(member.id, scope), scope, receive, send)

    async def _place_sandbox(self, body: dict[str, Any], scope: Scope) -> Member | None:
        cluster = self._cluster
        target = str(body.get("templateID") or body.get("target") or body.get("image") or "")
        if body.get("ports"):  # They are wanted on the host that was asked.
            return None
        if holder := await node_with_folders(self._node, body):
            return await cluster.living_node(holder)
        joined = await networks.networks_in(cluster, body)
        if with_peers := await networks.node_with_members(cluster, joined):
            return with_peers
        asked = parse_platform(
            str(body.get("platform") or QueryParams(scope["query_string"]).get("platform", ""))
        )
        snapshot = self._template(target, asked)
        if target and not snapshot:
            await self._local.refresh_snapshots()
            with suppress(AenvError, UnicodeError):  # The route says what is wrong with it.
                target = await self._node.steps.resolve(target)
            snapshot = self._template(target, asked)
        if target and not snapshot:
            if body.get("cold") and (owner := (await cluster.routing.look_up(target))[1]):
                return owner
            if is_local(scope) and not self._node.templates.knows(target):  # It may be a path of this host.
                return None
        frozen = snapshot.manifest.frozen if snapshot and not (body.get("cold") or "image" in body) else None
        can_boot = not snapshot or snapshot.kind == "template"
        default = self._node.templates.default_architecture
        need = Need(
            snapshot.id if snapshot else "",
            frozen.platform if frozen else None,
            can_boot,
            architecture=snapshot.manifest.architecture if snapshot else asked or default,
            by_default=not asked and (not snapshot or target in BUILTINS),
        )
        if joined:
            chosen = await cluster.placement.choose(need)
            return await networks.first_node_of(cluster, joined[0], chosen, is_local=is_local(scope))
        if not (key := Headers(scope=scope).get("idempotency-key")):
            return await cluster.placement.choose(need)
        pin = qualified(f"create {key}")
        return await cluster.routing.pinned(pin) or await cluster.routing.pin(
            pin, await cluster.placement.choose(need), REMEMBER_SECONDS
        )

    def _template(self, reference: str, architecture: Architecture | None = None) -> Snapshot | None:
        with suppress(AenvError, UnicodeError):
            return self._node.templates.look_up(self._node.tags.target(reference), architecture)
        return None

    async def _place_build(self, body: dict[str, Any], scope: Scope) -> Member | None:
        routing, pin = self._cluster.routing, template_pin(str(body.get("name") or body.get("alias")))
        if scope["path"].startswith(NATIVE):
            return None if is_local(scope) else await routing.pinned(context_pin(str(body.get("context"))))
        need = Need(architecture=self._node.templates.default_architecture, by_default=True)
        member = await routing.pinned(pin) or await self._cluster.placement.choose(need)
        return await routing.pin(pin, member, BUILD_PIN_SECONDS)

    async def _to_owner(self, subject: Subject, scope: Scope, receive: Receive, send: Send) -> None:
        cluster, is_traffic = self._cluster, subject.about is About.TRAFFIC
        for reference in filter(is_id, subject.references) if is_traffic else subject.references:
            if sandbox := await self._own(reference, subject):
                return await self._serve_own(sandbox.id, subject, scope, receive, send)
            if not hops_of(scope) and (owner := cluster.routing.remembered(reference)):
                with suppress(NotConnected):
                    return await self._forward(reference, owner, scope, receive, send)
            async with self._keyless_reads if is_traffic else nullcontext():
                found, owner = await cluster.routing.look_up(reference)
            if not found or (is_traffic and found.id != reference):
                continue
            if owner and owner.id != self._node.id:
                return await self._forward(found.id, owner, scope, receive, send)
            if await self._own(found.id, subject):
                return await self._serve_own(found.id, subject, scope, receive, send)
            if found.entry.lost and not is_traffic:
                return await (await self._answer_for_lost(found, subject, scope))(scope, receive, send)
            if not found.entry.lost and not (owner and found.id in cluster.sync.marks):
                raise Busy(
                    f"sandbox {found.id} is on node {found.entry.node}, which does not answer",
                    hint="try again in a moment: that node comes back, or another takes over",
                    cause="node_unreachable",
                )
        # The routes know how to say that there is no such sandbox. Only a stale copy could mislead them.
        if any(map(self._node.sandboxes.look_up, subject.references)):
            cluster.fence.check()
        return await self._to(await self._last_owner(subject), subject, scope, receive, send)

    async def _last_owner(self, subject: Subject) -> Member | None:
        """The other node that can tell what became of a sandbox that is gone, if there is one."""
        if subject.about is About.TRAFFIC or not subject.references:
            return None
        reference = subject.references[0]
        if subject.uses_snapshots and self._template(reference):
            return None
        return (await self._cluster.removals.find(reference))[1]

    async def _own(self, reference: str, subject: Subject) -> Sandbox | None:
        """Return the sandbox with that ID if this node may serve it, once it is not moving."""
        cluster, sandboxes = self._cluster, self._node.sandboxes
        await cluster.migrations.at_rest(reference)
        sandbox = sandboxes.get(reference)
        if sandbox is None:
            return None
        cluster.fence.check()
        if sandbox.state == "paused" and subject.does is Does.RESUME_SANDBOX and not cluster.admission.room:
            with suppress(AenvError):  # The resume then says why this node cannot take it.
                await cluster.migrations.give(sandbox.id, to_run=True)
            return sandboxes.get(reference)
        return sandbox

    async def _serve_own(
        self, sandbox_id: str, subject: Subject, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with self._cluster.migrations.serving(sandbox_id):
            await self._local.serve(subject, scope, receive, send)

    async def _forward(
        self, sandbox_id: str, owner: Member, scope: Scope, receive: Receive, send: Send
    ) -> None:
        expected = (NODE_HEADER, owner.id.encode())

        async def checking(message: Message) -> None:
            if message["type"] == "http.response.start" and expected not in message["headers"]:
                self._cluster.routing.forget(sandbox_id)
            await send(message)

        await self._links.forward(owner, self._hops.headers_for(owner.id, scope), scope, receive, checking)

    async def _answer_for_lost(self, found: Found, subject: Subject, scope: Scope) -> Response:
        sandbox = found.entry.shown
        if subject.does is Does.SHOW_SANDBOX:
            view = row_of if scope["path"].startswith(NATIVE) else listed_of
            return json_response(jsonable(view(sandbox)))
        if subject.does is Does.REMOVE_SANDBOX:
            owner = found.entry.node
            is_away = [self._cluster.etcd.is_at(ALIVE + owner, 0)] if owner != self._node.id else []
            if not await self._cluster.index.write(found, None, only_if=is_away):
                raise Busy(f"sandbox {found.id} has just been found again", hint="try again")
            self._cluster.removals.note_given_up(sandbox)
            return Response(status_code=204)
        raise Conflict(
            f"sandbox {found.id} was {sandbox.crash_reason}",
            hint=f"it goes on if that node comes back; `aenv rm {found.id}` gives it up",
            cause="node_lost",
        )


def _as_a_start(container: dict[str, Any]) -> dict[str, Any]:
    """What bears on placement in Docker's request for a container, in the words of our own request."""
    host = container.get("HostConfig")
    has_ports = isinstance(host, dict) and (host.get("PortBindings") or host.get("PublishAllPorts"))
    joins = networks.joins_of_container(container)
    return {"target": container.get("Image"), "ports": has_ports, "HostConfig": host, "networks": joins}


async def _read_ahead(scope: Scope, receive: Receive) -> tuple[dict[str, Any], Receive]:
    """Return a small JSON body, and the means to receive it again. The route reports a bad one."""
    data = await limited(Request(scope, receive)).body()
    waiting: list[Message] = [{"type": "http.request", "body": data}]

    async def again() -> Message:
        return waiting.pop() if waiting else await receive()

    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(data), dict):
            return body, again
    return {}, again
