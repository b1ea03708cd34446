"""All routes, put together."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from aenv_cli import __version__
from aenv_cli.server.access.gate import Gate
from aenv_cli.server.context import Service
from aenv_cli.server.control import routers as control_routers
from aenv_cli.server.docker.app import ROUTERS as DOCKER_ROUTERS
from aenv_cli.server.docker.app import DockerApi
from aenv_cli.server.errors import handle_errors
from aenv_cli.server.native import routers as native_routers
from aenv_cli.server.openapi import describe_api
from aenv_cli.server.prometheus import CountRequests
from aenv_cli.server.route_table import add_routes
from aenv_cli.server.traffic import AccessTokens, SandboxTraffic

ROUTERS = (*control_routers, *native_routers)


def gate_of(service: Service) -> Gate:
    return Gate(service, (*ROUTERS, *DOCKER_ROUTERS))


def create_app(service: Service, tokens: AccessTokens) -> ASGIApp:
    api = FastAPI(title="aenv", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    api.state.service = service
    handle_errors(api)
    add_routes(api, ROUTERS)
    describe_api(api)
    guarded = gate_of(service).before(DockerApi(service, api))
    return CountRequests(SandboxTraffic(guarded, service, tokens), service.registry)
