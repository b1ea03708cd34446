"""Takes sandboxes' traffic out of the stream of requests, ahead of the API key's gate, and checks it."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_cli.errors import (
    AenvError,
    Conflict,
    Forbidden,
    GuestUnresponsive,
    InvalidInput,
    NotFound,
    Unauthorized,
)
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.main_process import variables_of
from aenv_cli.runtime.templates import interpreter
from aenv_cli.server.access.gate import project_caller, while_key_lasts
from aenv_cli.server.auth import check_head, has_key, same_secret
from aenv_cli.server.connection import while_connected
from aenv_cli.server.context import Service
from aenv_cli.server.envd import ENVD_PORT, Envd, envd_error
from aenv_cli.server.errors import as_aenv_error, error_response
from aenv_cli.server.prometheus import ROUTE
from aenv_cli.server.traffic.addresses import PublicAddresses
from aenv_cli.server.traffic.forwarding import (
    TRAFFIC_TOKEN,
    BadGateway,
    dial,
    headers_for_guest,
    host_mask,
    listening_ports,
)
from aenv_cli.server.traffic.http import proxy_http
from aenv_cli.server.traffic.targets import Target, target_of
from aenv_cli.server.traffic.tokens import AccessTokens, Signature, caller_of
from aenv_cli.server.traffic.websocket import proxy_websocket

# A sandbox that traffic wakes gets its own timeout again, but at least this.
WAKE_SECONDS = 300
# In a request's scope: it has a key of the sandbox's project.
_IS_OWNER = "aenv.is_owner"


def _not_found(sandbox: Sandbox | None = None) -> BadGateway:
    # The SDKs look for these words. A 404 would read as a missing file.
    hint = f"it is {sandbox.state}" if sandbox else None
    return BadGateway("The sandbox was not found", hint=hint)


class SandboxTraffic:
    def __init__(self, api: ASGIApp, service: Service, tokens: AccessTokens) -> None:
        self._api = api
        self._service = service
        self._node = service.node
        self._envd = Envd(service)
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_head(scope)
            target = target_of(scope)
            if target is None and (signature := Signature.of(scope)):
                with while_connected(scope):
                    target = Target(await self._tokens.signer(signature, caller_of(scope)), ENVD_PORT)
                if target is None:
                    return
        except AenvError as error:
            await error_response(error)(scope, receive, send)
            return
        if target is None:
            await self._api(scope, receive, send)
            return
        inside = target.inside(scope)
        scope[ROUTE] = self._envd.route_name(inside["path"]) if target.port == ENVD_PORT else "proxy"
        try:
            if scope["type"] == "http":
                with while_connected(scope):
                    await self._serve(target, inside, receive, send)
            else:
                await self._serve(target, inside, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._refusal(target, inside, as_aenv_error(error))(scope, receive, send)

    def _refusal(self, target: Target, scope: Scope, error: AenvError) -> Response:
        if isinstance(error, GuestUnresponsive):
            sandbox = self._node.sandboxes.get(target.sandbox_id)
            error = (
                BadGateway(error.message, hint=error.hint)
                if sandbox and sandbox.is_live
                else _not_found(sandbox)
            )
        if target.port == ENVD_PORT and not isinstance(error, BadGateway):
            return envd_error(scope["path"], error)
        return error_response(error)

    async def _serve(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        # Never a name or a prefix: a public port is only as hard to find as its sandbox's ID.
        sandbox = self._node.sandboxes.get(target.sandbox_id)
        if sandbox is None:
            raise _not_found()
        # Another project's key counts as none.
        caller = await project_caller(scope, self._node.projects) if sandbox.project else None
        if caller and caller.project == sandbox.project:
            async with while_key_lasts(scope, caller, self._node.projects):
                await self._serve_port(sandbox, target, {**scope, _IS_OWNER: True}, receive, send)
        else:
            await self._serve_port(sandbox, target, scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return _IS_OWNER in scope or has_key(scope, self._service.api_key)

    async def _serve_port(
        self, sandbox: Sandbox, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if target.port != ENVD_PORT:
            await self._proxy(sandbox, target, scope, receive, send)
        elif scope["type"] != "http":
            raise InvalidInput("envd takes no WebSocket")
        elif scope["path"] == "/health":
            await self._check_health(sandbox, scope)
            await Response(status_code=204)(scope, receive, send)
        elif self._opens_envd(sandbox, scope):
            self._tokens.note_use(sandbox.id, sandbox.access_token)
            async with self._running(sandbox) as guest:
                await self._envd.serve(sandbox, guest, scope, receive, send)
        else:
            raise Unauthorized(
                "the sandbox's access token is missing or wrong",
                hint="send the envdAccessToken of its create or connect as X-Access-Token",
            )

    def _opens_envd(self, sandbox: Sandbox, scope: Scope) -> bool:
        token = Headers(scope=scope).get("x-access-token", "")
        if same_secret(token, sandbox.access_token) or self._has_key(scope):
            return True
        if (signature := Signature.of(scope)) and signature.is_by(sandbox):
            signature.check_expiration()
            return True
        return False

    async def _check_health(self, sandbox: Sandbox, scope: Scope) -> None:
        """Anyone may ask, but only who has the token wakes the sandbox, or holds off its idle pause."""
        if not sandbox.idle and self._opens_envd(sandbox, scope):
            async with self._running(sandbox):
                return
        if not sandbox.is_live:
            raise _not_found(sandbox)

    async def _proxy(
        self, sandbox: Sandbox, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        key, port = self._service.api_key, target.port
        token = Headers(scope=scope).get(TRAFFIC_TOKEN.decode(), "")
        if sandbox.options.private_ports and not (
            same_secret(token, sandbox.traffic_token) or self._has_key(scope)
        ):
            raise Forbidden(
                "the sandbox's traffic token is missing or wrong",
                hint=f"send its trafficAccessToken as {TRAFFIC_TOKEN.decode()}",
            )
        headers = headers_for_guest(scope, sandbox, port, key)
        if port == interpreter.PORT and self._opens_envd(sandbox, scope):
            headers.append((interpreter.VARIABLES_HEADER, json.dumps(variables_of(sandbox)).encode()))
        relay = proxy_http if scope["type"] == "http" else proxy_websocket
        addresses = PublicAddresses(
            scope,
            target,
            hostname=sandbox.hostname,
            mask=host_mask(sandbox, port),
            domain=self._node.settings.domain,
        )
        with self._node.connections.admitting(sandbox.id):
            async with self._running(sandbox) as guest, dial(guest, sandbox, port) as stream:
                send = addresses.sending(send, partial(listening_ports, guest))
                await relay(stream, headers, scope, receive, send)

    @asynccontextmanager
    async def _running(self, sandbox: Sandbox) -> AsyncIterator[Guest]:
        async with AsyncExitStack() as stack:
            try:
                guest = await self._enter(stack, sandbox.id)
            except NotFound:
                raise _not_found() from None
            self._service.node.metrics.note_use(sandbox.id)
            yield guest

    async def _enter(self, stack: AsyncExitStack, sandbox_id: str) -> Guest:
        sandboxes = self._node.sandboxes
        try:
            return await stack.enter_async_context(sandboxes.guest(sandbox_id))
        except GuestUnresponsive:
            raise
        except Conflict:
            sandbox = sandboxes.find(sandbox_id)
        if sandbox.state == "crashed" or not sandbox.options.auto_resume:
            raise _not_found(sandbox)
        await sandboxes.resume(
            sandbox_id, timeout=sandbox.options.timeout and max(sandbox.options.timeout, WAKE_SECONDS)
        )
        return await stack.enter_async_context(sandboxes.guest(sandbox_id))
