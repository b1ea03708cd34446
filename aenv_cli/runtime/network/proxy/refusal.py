"""Why the proxy ends a connection. The words go to the guest and into the record, so they hold no secret."""

from http import HTTPStatus
from typing import ClassVar

from aenv_cli.runtime.network.journal import Outcome


class Refusal(Exception):
    """The rules forbid it."""

    outcome: ClassVar[Outcome] = "refused"
    status: ClassVar[HTTPStatus] = HTTPStatus.FORBIDDEN

    def __init__(self, reason: str, *, name: str = "") -> None:
        """`name` is the host that was asked for, if that is not the connection's own."""
        super().__init__(reason)
        self.name = name

    def as_response(self) -> bytes:
        body = f"aenv's egress proxy: {self}\n".encode()
        head = f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nContent-Type: text/plain\r\n"
        return f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body


class Failure(Refusal):
    """The rules allow it, and it cannot be done."""

    outcome = "failed"
    status = HTTPStatus.BAD_GATEWAY
