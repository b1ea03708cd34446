"""One request to envd: its guest, the user that it acts for, and how its paths are read."""

import asyncio
import base64
import posixpath
from contextlib import suppress

from starlette.requests import Request

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.agent import User
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox


def valid_text(text: str) -> str:
    """A guest's names may be any bytes, and protobuf's JSON holds only Unicode."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")


def _named_user(request: Request) -> str:
    if name := request.query_params.get("username"):
        return name
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic" or request.scope["path"] == "/files":  # A signature covers only the query.
        return ""
    with suppress(ValueError):
        return base64.b64decode(credentials).decode().partition(":")[0]
    raise InvalidInput("the Authorization header does not hold a user's name in base64")


class Call:
    def __init__(self, node: Node, request: Request, sandbox: Sandbox, guest: Guest) -> None:
        self.node = node
        self.request = request
        self.sandbox = sandbox
        self.guest = guest
        self.files = guest.agent.files
        self.username = _named_user(request)
        self._received = asyncio.get_running_loop().time()
        self._user: User | None = None

    @property
    def env(self) -> dict[str, str]:
        ours = {"E2B_SANDBOX_ID": self.sandbox.id, "E2B_TEMPLATE_ID": self.sandbox.shown_template_id}
        return {"E2B_SANDBOX": "true", **self.guest.env, **ours}

    def number(self, header: str) -> int:
        """Return 0 for a header that is absent."""
        text = self.request.headers.get(header, "0")
        if not text.isdecimal() or len(text) > 18:
            raise InvalidInput(f"the header {header} must be a whole number")
        return int(text)

    @property
    def timeout(self) -> float:
        """Seconds; 0 is none."""
        return self.number("connect-timeout-ms") / 1000

    def deadline(self) -> asyncio.Timeout:
        return asyncio.timeout_at(self._received + self.timeout if self.timeout else None)

    @property
    def is_overdue(self) -> bool:
        return bool(self.timeout) and asyncio.get_running_loop().time() >= self._received + self.timeout

    async def user(self) -> User:
        self._user = self._user or await self.guest.agent.user(self.username or self.guest.config.user)
        return self._user

    async def resolve(self, path: str) -> str:
        """A relative path starts at the user's home. Only the empty one means the working folder."""
        if self.username:
            await self.user()  # An unknown user is refused, whatever the path.
        path = path or self.guest.config.workdir
        if path.startswith("/"):
            return path
        if path.startswith("~"):
            if path[1:2] not in ("", "/"):
                raise InvalidInput(f"cannot expand {path!r}", hint="`~` stands only for the user's own home")
            path = path[1:].lstrip("/")
        return posixpath.normpath(posixpath.join((await self.user()).home or "/", path))
