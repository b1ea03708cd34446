"""E2B's features that aenv lacks. Each says so, where a 404 would read as a missing object."""

from aenv_cli.errors import Unsupported
from aenv_cli.server.context import api_router

router = api_router("unsupported")

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


@router.api_route("/volumes{rest:path}", methods=_METHODS, include_in_schema=False)
@router.api_route("/volumecontent{rest:path}", methods=_METHODS, include_in_schema=False)
async def volumes() -> None:
    raise Unsupported("aenv does not offer volumes yet", hint="snapshot a sandbox to keep its files")


@router.api_route("/secrets{rest:path}", methods=_METHODS, include_in_schema=False)
async def secrets() -> None:
    raise Unsupported("aenv does not offer secrets yet", hint="pass envVars when you create the sandbox")
