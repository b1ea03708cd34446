"""The node's side of the proxy: starting or adopting its process, and keeping it told."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from aenv_cli.errors import AenvError
from aenv_cli.files import socket_address
from aenv_cli.runtime.network.journal import Journal, gap
from aenv_cli.runtime.network.proxy.protocol import (
    LINE_LIMIT,
    Assignment,
    Reply,
    Request,
    Supplies,
    Surroundings,
)
from aenv_cli.runtime.network.proxy_rules import ProxyRules
from aenv_cli.runtime.tasks import in_background, to_the_end

log = logging.getLogger(__name__)

SOCKET_NAME = "proxy.sock"
_ANSWER_SECONDS = 60
_POLL_SECONDS = 1.0
_STOP_SECONDS = 5
_DIED = gap("the proxy died, and its last connections may be missing")


class ProxyProcess:
    """The process starts at the first need. It ends by itself once it has neither a machine nor a node."""

    def __init__(self, run_dir: Path, log_path: Path, surroundings: Surroundings) -> None:
        self._socket, self._log_path, self._surroundings = run_dir / SOCKET_NAME, log_path, surroundings
        self._machines: dict[str, Assignment] = {}
        self._journals: dict[str, Journal] = {}
        # None leaves an adopted process with what the last node gave it.
        self._supplies: Supplies | None = None
        self._link: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._lock = asyncio.Lock()
        self._polling: asyncio.Task[object] | None = None

    async def adopt(self, machines: Mapping[str, tuple[Assignment, Journal]]) -> None:
        """Take over from the last node. A failure is mended later, and meanwhile connections are refused."""
        for name, (assignment, journal) in machines.items():
            self._machines[name], self._journals[name] = assignment, journal
        if machines or self._socket.exists():
            with suppress(AenvError):
                await self._call(Request())

    async def serve(self, machine: str, assignment: Assignment, journal: Journal) -> None:
        self._machines[machine], self._journals[machine] = assignment, journal
        await self._call(Request(machines={machine: assignment}))

    async def drop(self, machine: str) -> None:
        """Return once the proxy has left the machine's slot."""
        if self._machines.pop(machine, None):
            try:
                await self._call(Request(machines={machine: None}))
            finally:
                self._journals.pop(machine, None)

    def rules(self) -> set[ProxyRules]:
        """Those of the machines that it serves."""
        return {one.rules.proxy for one in self._machines.values() if one.rules.proxy}

    async def supply(self, supplies: Supplies) -> None:
        if supplies != self._supplies:
            self._supplies = supplies
            if self._link or self._machines:
                await self._call(Request(supplies=supplies))

    async def collect(self, machine: str) -> None:
        """Bring a machine's journal up to date."""
        if machine in self._machines:
            await self._call(Request())

    async def stop(self) -> None:
        if self._polling:
            self._polling.cancel()
        async with self._lock:
            if self._link:
                with suppress(OSError):
                    self._link[1].write_eof()
                    await asyncio.wait_for(self._link[0].read(), _STOP_SECONDS)
                self._hang_up()
            self._socket.unlink(missing_ok=True)

    async def _call(self, request: Request) -> None:
        if not self._polling:
            self._polling = in_background(self._poll(), "watch the egress proxy")
        # A caller that left between the request and its reply would hand the next one a wrong answer.
        await to_the_end(self._call_in_turn(request))

    async def _call_in_turn(self, request: Request) -> None:
        async with self._lock:
            for is_last in (False, True):
                try:
                    if self._link or await self._connect():
                        await self._exchange(request)
                    return
                except (OSError, ValidationError) as error:
                    self._hang_up()
                    for journal in self._journals.values():
                        journal.add(_DIED)
                    log.warning("the egress proxy does not answer: %s", error)
                    if is_last:
                        message = "cannot use the egress proxy: it does not answer"
                        raise AenvError(message, hint=f"see {self._log_path}") from None

    async def _connect(self) -> bool:
        """Tell a process all that it must know. Return False if there is none, and no need of one."""
        with socket_address(self._socket) as address:
            try:
                self._link = await asyncio.open_unix_connection(address, limit=LINE_LIMIT)
            except (FileNotFoundError, ConnectionError):
                self._socket.unlink(missing_ok=True)
                if not self._machines:
                    return False
                await asyncio.to_thread(_spawn, address, self._log_path)
                self._link = await asyncio.open_unix_connection(address, limit=LINE_LIMIT)
        hello = await self._exchange(Request(surroundings=self._surroundings, supplies=self._supplies))
        await self._exchange(Request(machines={**dict.fromkeys(hello.machines), **self._machines}))
        return True

    async def _exchange(self, request: Request) -> Reply:
        assert self._link
        reader, writer = self._link
        if writer.is_closing():
            raise ConnectionError("it has hung up")
        writer.write(request.model_dump_json().encode() + b"\n")
        if not (line := await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS)):
            raise ConnectionError("it has hung up")
        reply = Reply.model_validate_json(line)
        for machine, entries in reply.entries.items():
            if journal := self._journals.get(machine):
                journal.merge(entries)
        if reply.error:
            raise AenvError(f"the egress proxy fails: {reply.error}", hint=f"see {self._log_path}")
        return reply

    def _hang_up(self) -> None:
        if self._link:
            self._link[1].close()
            self._link = None

    async def _poll(self) -> None:
        """Collect the journals, which also notices a death."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._machines:
                with suppress(AenvError):
                    await self._call(Request())


def _spawn(address: str, log_path: Path) -> None:
    """The process inherits its listening socket, so callers can connect before it is up."""
    with socket.socket(socket.AF_UNIX) as listener, open(log_path, "ab") as output:
        listener.bind(address)
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "aenv_cli.runtime.network.proxy"],
            stdin=listener.fileno(),
            stdout=output,
            stderr=output,
            cwd="/",
            # Python would write the keys of every TLS session there.
            env={name: value for name, value in os.environ.items() if name != "SSLKEYLOGFILE"},
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="proxy-reaper", daemon=True).start()
