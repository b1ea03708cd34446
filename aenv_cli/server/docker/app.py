"""The Engine API's routes, put together."""

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_cli.errors import InvalidInput
from aenv_cli.server.context import Service
from aenv_cli.server.docker import (
    containers,
    events,
    images,
    networks,
    processes,
    system,
    unsupported,
    volumes,
)
from aenv_cli.server.docker.errors import error_response, handle_errors
from aenv_cli.server.docker.paths import API_VERSION, OLDEST_API_VERSION, dotted, is_docker, split_version
from aenv_cli.server.docker.processes.executions import Executions
from aenv_cli.server.docker.routing import ASKED_VERSION
from aenv_cli.server.route_table import add_routes

ROUTERS = (
    system.router,
    *processes.routers,
    events.router,
    *containers.routers,
    *images.routers,
    networks.router,
    volumes.router,
    unsupported.router,
)

# Clients learn the version from the answer to a ping, even if that is an error.
_HEADERS = [
    (b"api-version", dotted(API_VERSION).encode()),
    (b"ostype", b"linux"),
    (b"docker-experimental", b"false"),
]


class DockerApi:
    """Serves the requests below the prefix, and leaves the others to `rest`."""

    def __init__(self, service: Service, rest: ASGIApp) -> None:
        self._rest = rest
        self._api = FastAPI(openapi_url=None, redirect_slashes=False)
        self._api.state.service = service
        self._api.state.executions = Executions(service.tasks)
        handle_errors(self._api)
        add_routes(self._api, ROUTERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_docker(scope):
            return await self._rest(scope, receive, send)

        async def signed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        version, path = split_version(scope["path"])
        if version > API_VERSION:
            problem = f"too new. Maximum supported API version is {dotted(API_VERSION)}"
        elif version < OLDEST_API_VERSION:
            problem = f"too old. Minimum supported API version is {dotted(OLDEST_API_VERSION)}"
        else:
            scope.update({"path": path, ASKED_VERSION: version})
            return await self._api(scope, receive, signed)
        refusal = InvalidInput(f"client version {dotted(version)} is {problem}")
        return await error_response(refusal)(scope, receive, signed)
