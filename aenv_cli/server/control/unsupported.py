"""E2B's features that aenv lacks. Each says so, where a 404 would read as a missing object."""

from aenv_cli.errors import Unsupported
from aenv_cli.server.context import api_router

router = api_router("unsupported")

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


@router.api_route("/teams/{rest:path}", methods=_METHODS, include_in_schema=False)
@router.api_route("/admin/{rest:path}", methods=_METHODS, include_in_schema=False)
@router.api_route("/access-tokens{rest:path}", methods=_METHODS, include_in_schema=False)
async def accounts() -> None:
    raise Unsupported(
        "aenv has no user accounts, and keeps no history of a team's use",
        hint="`aenv key` and `aenv project` manage teams, and `aenv project ls` shows their use",
    )


@router.post("/templates", include_in_schema=False)
@router.post("/templates/{rest:path}", include_in_schema=False)
async def older_builds() -> None:
    raise Unsupported(
        "aenv does not offer E2B's first way to build, which pushes an image to E2B's registry",
        hint="use an SDK's Template.build, or `aenv build`",
    )
