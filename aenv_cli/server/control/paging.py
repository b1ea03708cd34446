"""E2B's pages: a bare array, with the next one's cursor in a header."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, TypeVar

from fastapi import Query, Response

from aenv_cli.errors import InvalidInput

T = TypeVar("T")

PAGE_LIMIT = 100
Limit = Annotated[int, Query(ge=1, le=PAGE_LIMIT)]
NextToken = Annotated[str, Query(alias="nextToken")]
# A row's time and ID, which is the order of every listing.
Cursor = tuple[datetime, str]


def cursor_of(token: str) -> Cursor | None:
    if not token:
        return None
    time, _, row = token.partition("_")
    try:
        return datetime.fromtimestamp(float(time), UTC), row
    except (ValueError, OverflowError, OSError):
        raise InvalidInput("nextToken is not one that this server gave out") from None


def page(rows: Iterable[T], limit: int, response: Response, position: Callable[[T], Cursor]) -> list[T]:
    taken = list(islice(rows, limit + 1))
    if len(taken) > limit:
        set_next_token(response, position(taken[limit - 1]))
    return taken[:limit]


def set_next_token(response: Response, last: Cursor) -> None:
    response.headers["X-Next-Token"] = f"{last[0].timestamp()!r}_{last[1]}"
