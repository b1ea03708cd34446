"""All routes, put together."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from aenv_cli import __version__
from aenv_cli.server.auth import RequireKey
from aenv_cli.server.context import Service
from aenv_cli.server.control import routers as control_routers
from aenv_cli.server.errors import handle_errors


def create_app(service: Service) -> ASGIApp:
    api = FastAPI(title="aenv", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    api.state.service = service
    handle_errors(api)
    for router in control_routers:
        api.include_router(router)
    return RequireKey(api, service.api_key)
