"""The gate in front of the control plane. What is not listed here needs the API key."""

import hmac

from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_cli.errors import AenvError, InvalidInput, Unauthorized
from aenv_cli.server.context import VOUCHED, is_local
from aenv_cli.server.errors import error_response

# URLs below it are handed out by routes that did check the key, and each carries its own signature.
SIGNED_PREFIX = "/signed/"
# Below it each route checks the token of its volume.
VOLUME_CONTENT_PREFIX = "/volumecontent/"
# These bound the work that a request causes before anything is known of its sender.
HEADERS_LIMIT = 512
# The longest path that Linux takes fits, with each of its bytes escaped.
QUERY_LIMIT = 16 << 10
PARAMETERS_LIMIT = 32


def same_secret(given: str, expected: str) -> bool:
    return bool(expected) and hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def needs_key(path: str) -> bool:
    return path != "/health" and not path.startswith((SIGNED_PREFIX, VOLUME_CONTENT_PREFIX))


def check_head(scope: Scope) -> None:
    if len(scope["headers"]) > HEADERS_LIMIT:
        raise InvalidInput(f"the request has more than {HEADERS_LIMIT} headers, the limit")


def keyless_query(scope: Scope) -> QueryParams:
    query = scope["query_string"]
    if len(query) > QUERY_LIMIT or query.count(b"&") >= PARAMETERS_LIMIT:
        raise Unauthorized(
            f"this URL's query is over the limit of {QUERY_LIMIT >> 10} KiB or {PARAMETERS_LIMIT} parameters"
        )
    return QueryParams(query)


def has_key(scope: Scope, api_key: str) -> bool:
    headers = Headers(scope=scope)
    given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    return is_local(scope) or bool(scope.get(VOUCHED)) or same_secret(given, api_key)


def check_key(scope: Scope, api_key: str) -> None:
    """Refuse a request that may not reach a route."""
    if not needs_key(scope["path"]):
        keyless_query(scope)
    elif not has_key(scope, api_key):
        raise Unauthorized("the API key is missing or wrong", hint="`aenv auth` saves the server's key")


class RequireKey:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_key(scope, self._api_key)
        except AenvError as refusal:
            await error_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
