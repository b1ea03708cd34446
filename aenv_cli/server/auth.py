"""The gate in front of the control plane. What is not listed here needs the API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_cli.errors import Unauthorized
from aenv_cli.server.context import VOUCHED, is_local
from aenv_cli.server.errors import error_response

# URLs below it are handed out by routes that did check the key, and each carries its own signature.
SIGNED_PREFIX = "/signed/"


def same_secret(given: str, expected: str) -> bool:
    return bool(expected) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def needs_key(path: str) -> bool:
    return path != "/health" and not path.startswith(SIGNED_PREFIX)


def has_key(scope: Scope, api_key: str) -> bool:
    headers = Headers(scope=scope)
    given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    return is_local(scope) or bool(scope.get(VOUCHED)) or same_secret(given, api_key)


class RequireKey:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not needs_key(scope["path"]) or has_key(scope, self._api_key):
            await self._app(scope, receive, send)
        else:
            refusal = Unauthorized(
                "the API key is missing or wrong", hint="`aenv auth` saves the server's key"
            )
            await error_response(refusal)(scope, receive, send)
