"""The gate in front of the control plane: whose key a request has, and whether that key may ask for it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_cli.errors import AenvError, Forbidden, Unauthorized
from aenv_cli.runtime.projects import Caller, acting_as
from aenv_cli.runtime.tenancy import Projects
from aenv_cli.server.access.rules import Rule, rule_of
from aenv_cli.server.auth import has_key, keyless_query, needs_key, project_key_of
from aenv_cli.server.connection import connection_of
from aenv_cli.server.context import Service
from aenv_cli.server.docker.paths import is_docker, split_version
from aenv_cli.server.errors import error_response

_ADMITTED = "aenv.admitted"


class Gate:
    def __init__(self, service: Service, routers: Iterable[APIRouter]) -> None:
        self._service = service
        self._routes = [route for router in routers for route in router.routes]

    async def serve(self, scope: Scope, answer: Callable[[], Awaitable[None]]) -> None:
        """Run `answer` for the request's caller, or raise. A request passes each node's gate once."""
        node = self._service.node
        if not needs_key(scope["path"]):
            keyless_query(scope)
        elif not (scope.get(_ADMITTED) or has_key(scope, self._service.api_key)):
            caller = await project_caller(scope, node.projects)
            if caller is None:
                raise Unauthorized(
                    "the API key is missing or wrong", hint="`aenv auth` saves the server's key"
                )
            if (rule := self._rule(scope)) is Rule.OPERATOR:
                raise Forbidden(
                    f"only the operator may ask for this, and the key is project {caller.project}'s",
                    hint="`aenv project ls` shows what the project uses",
                )
            if rule in (Rule.STORES, Rule.IMPORTS):
                await node.disk_quota.check(caller.project, afresh=rule is Rule.IMPORTS)
            scope[_ADMITTED] = True
            async with while_key_lasts(scope, caller, node.projects):
                with acting_as(caller):
                    await answer()
            return
        await answer()

    def _rule(self, scope: Scope) -> Rule:
        if is_docker(scope):
            scope = {**scope, "path": split_version(scope["path"])[1]}
        for route in self._routes:
            if route.matches(scope)[0] is Match.FULL:
                return rule_of(scope["method"], getattr(route, "path", "")) or Rule.OPERATOR
        return Rule.SCOPED  # The answer is the API's description, or that there is no such route.

    def before(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            has_passed = False

            async def answer() -> None:
                nonlocal has_passed
                has_passed = True
                await app(scope, receive, send)

            try:
                await self.serve(scope, answer)
            except AenvError as refusal:
                if has_passed:
                    raise
                await error_response(refusal)(scope, receive, send)

        return guarded


async def project_caller(scope: Scope, projects: Projects) -> Caller | None:
    digest = project_key_of(scope)
    return await projects.caller_of(digest) if digest else None


@asynccontextmanager
async def while_key_lasts(scope: Scope, caller: Caller, projects: Projects) -> AsyncIterator[None]:
    """Hang up when the caller's key is removed. The request then ends as it does when a client leaves."""
    if scope["type"] == "http":
        with projects.watching(caller, connection_of(scope).transport.abort):
            yield
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            with projects.watching(caller, lambda: limit.reschedule(0)):
                yield
