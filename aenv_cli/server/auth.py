"""Which key a request has. What is not listed here needs one."""

import hmac

from starlette.datastructures import Headers, QueryParams
from starlette.types import Scope

from aenv_cli.errors import InvalidInput, Unauthorized
from aenv_cli.runtime.tenancy import digest_of, is_key
from aenv_cli.server.context import LOCAL, PROJECT_KEY, VOUCHED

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


def _given_key(scope: Scope) -> str:
    headers = Headers(scope=scope)
    return headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")


def has_key(scope: Scope, api_key: str) -> bool:
    """Whether the caller is the operator."""
    return bool(scope.get(LOCAL) or scope.get(VOUCHED)) or same_secret(_given_key(scope), api_key)


def project_key_of(scope: Scope) -> str:
    """Return the digest of what has the shape of a project's key, if the request came with that."""
    given = _given_key(scope)
    return scope.get(PROJECT_KEY) or (digest_of(given) if is_key(given) else "")
