"""A running guest as commands meet it: the agent, with the image's and the sandbox's defaults."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from aenv_cli.errors import AenvError
from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.runtime.agent import Agent, Command, Op
from aenv_cli.runtime.records import new_id

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Marks a template's start command, which runs for the sandbox's whole life and does not make it busy.
SERVICE_TAG = "start-cmd"
_SHELL_TIMEOUT = 30


@dataclass(frozen=True)
class Guest:
    agent: Agent
    config: ImageConfig
    sandbox_env: Mapping[str, str]
    sandbox_id: str

    @property
    def env(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.config.env, **self.sandbox_env}

    def command(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        stdin: bool = False,
        pty: tuple[int, int] | None = None,
        tag: str = "",
    ) -> Command:
        return Command(
            argv=tuple(argv),
            env={**self.env, **(env or {})},
            cwd=cwd or self.config.workdir or "/",
            user=user or self.config.user,
            stdin=stdin,
            pty=pty,
            tag=tag,
        )

    async def try_shell(self) -> None:
        """Touch what any first command does, so that it is cached. An image may have no shell."""
        command = self.command(["/bin/sh", "-c", "env"])
        if self.agent.supports(Op.START):  # With an ID it takes the same way through the guest as a user's.
            command = replace(command, id=new_id())
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_SHELL_TIMEOUT):
                await self.agent.run(command)

    def shell(self, script: str) -> list[str]:
        return [*(self.config.shell or ("/bin/sh", "-c")), script]
