"""Who may mount the host's files."""

from fastapi import Request

from aenv_cli.errors import Forbidden
from aenv_cli.server.context import is_local


def check_host_path(request: Request, path: str) -> None:
    if not is_local(request.scope):
        raise Forbidden(f"a remote caller cannot mount {path}", hint="put the files into a volume")
