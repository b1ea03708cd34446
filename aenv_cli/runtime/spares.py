"""Machines restored ahead of need, so that a start from a template in demand only has to name one."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_cli.errors import AenvError
from aenv_cli.runtime.guest import Guest
from aenv_cli.runtime.host import Host
from aenv_cli.runtime.instance import Instance
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.tasks import in_background

TEMPLATE_LIMIT = 8
KEEP_SECONDS = 120
# Lets the sandbox that was just started run its first command before the refill takes a core.
_REFILL_DELAY = 0.05


@dataclass
class _Stock:
    ready: deque[Instance] = field(default_factory=deque)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)


class Spares:
    """Only templates have spares: a snapshot's processes are a user's, and must not run unasked."""

    def __init__(self) -> None:
        self._stocks: dict[str, _Stock] = {}
        self._keepers: set[asyncio.Task[object]] = set()

    async def take(
        self, host: Host, snapshot: Snapshot, hostname: str, egress: EgressRules
    ) -> Instance | None:
        """Return a spare if there is one, and have more made."""
        is_template = snapshot.kind in ("template", "cached") and snapshot.manifest.frozen
        if not host.settings.ready_machines or not is_template or egress != EgressRules():
            return None
        if snapshot.id not in self._stocks and len(self._stocks) < TEMPLATE_LIMIT:
            self._stocks[snapshot.id] = _Stock()
            keeper = in_background(self._keep(host, snapshot), f"keep machines of {snapshot.label} ready")
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)
        stock = self._stocks.get(snapshot.id) or _Stock()
        stock.wanted.set()
        while stock.ready:
            instance = stock.ready.popleft()
            with suppress(AenvError):
                if instance.storage.alive:
                    await instance.rename(hostname)
                    return instance
            await instance.destroy()
        return None

    async def _keep(self, host: Host, snapshot: Snapshot) -> None:
        stock = self._stocks[snapshot.id]
        try:
            with suppress(TimeoutError), host.layers.lease() as lease:
                lease.hold_all(snapshot.manifest.layers)
                while await asyncio.wait_for(stock.wanted.wait(), KEEP_SECONDS):
                    stock.wanted.clear()
                    await asyncio.sleep(_REFILL_DELAY)
                    while len(stock.ready) < host.settings.ready_machines:
                        stock.ready.append(await _make(host, snapshot))
        finally:
            del self._stocks[snapshot.id]
            for instance in stock.ready:
                await instance.destroy()

    async def clear(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)


async def _make(host: Host, snapshot: Snapshot) -> Instance:
    instance = await Instance.launch(host, snapshot.manifest, hostname="spare", egress=EgressRules())
    try:
        await Guest(await instance.agent(), snapshot.manifest.config, {}, "").try_shell()
    except BaseException:
        await instance.destroy()
        raise
    return instance
