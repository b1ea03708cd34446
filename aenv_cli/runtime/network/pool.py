"""The owner of a node's slots. It keeps some ready, so that a start only has to take one."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address
from pathlib import Path

from aenv_cli.errors import AenvError
from aenv_cli.runtime.network import kernel, rulesets
from aenv_cli.runtime.network.firewall import Firewall
from aenv_cli.runtime.network.host import Host
from aenv_cli.runtime.network.kernel import off_loop
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.rules import EgressRules
from aenv_cli.runtime.network.slot import Slot, destroy
from aenv_cli.runtime.tasks import step

log = logging.getLogger(__name__)

UPKEEP_SECONDS = 10.0
# Making a slot competes for the CPU with the start that took the last one, so it waits for that to end.
_REFILL_DELAY = 0.1
# Bursts recur, as when every rollout forks, so their slots are kept until the node has been idle a while.
_SPARE_FACTOR = 64
SPARE_SECONDS = 300.0
# More would not be faster, and would take every thread of the event loop.
_MAKERS = 3
_SLOT_NUMBERS = 0x10000
_DEFAULT_SETS = rulesets.slot_sets(EgressRules(), ())


class Pool:
    def __init__(self, folder: Path, policy: Policy, size: int, *, connected: bool) -> None:
        self.host = Host(folder, policy)
        self._folder, self._policy, self._size, self._connected = folder, policy, size, connected
        self._firewall = Firewall(rulesets.slot_tables(policy))
        self._slots: dict[str, Slot] = {}
        self._ready: deque[Slot] = deque()
        self._used: deque[Slot] = deque()
        self._wake = asyncio.Event()
        self._makers = asyncio.Semaphore(_MAKERS)
        self._tasks: list[asyncio.Task[None]] = []
        self._numbers = itertools.count()
        # Nodes that share a subnet begin at different places in it.
        self._offsets = itertools.count(int(self.host.name[-7:], 16))

    async def start(self, keep: Mapping[str, str]) -> dict[str, Slot]:
        """Adopt the slots named in `keep`, with the script for each one's sets, and remove all others."""
        with step("set up the sandboxes' network"):
            await off_loop(self._recover, keep)
        adopted = dict(self._slots)
        self._tasks.append(asyncio.create_task(self._refill()))
        if self._connected:
            self._tasks.append(asyncio.create_task(self._keep_up()))
        self._wake.set()
        return adopted

    async def take(self) -> Slot:
        if len(self._ready) <= self._size:
            self._wake.set()
        if not self._ready:
            async with self._makers:
                if not self._ready:
                    return await self._recycled() or await self._make()
        return self._ready.popleft()

    def give_back(self, slot: Slot) -> None:
        self._used.append(slot)
        self._wake.set()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._ready.clear()
        self._used.clear()
        with step("remove the sandboxes' network"):
            await self._destroy(list(self._slots.values()))
            if self._connected:
                await off_loop(self.host.remove)

    def _recover(self, keep: Mapping[str, str]) -> None:
        links = self.host.own_links()
        leftovers = []
        for name in {*links, *(path.name for path in self._folder.glob(f"{self.host.name}*"))}:
            slot = Slot(self._folder / name)
            slot.address = links.get(name)
            if name in keep and kernel.is_namespace(slot.namespace):
                self._slots[name] = slot
            else:
                leftovers.append(slot)
        destroy(leftovers)
        if not self._connected:
            for slot in self._slots.values():
                slot.disconnect()
            self.host.remove()
            return
        self.host.check_subnet()
        self.host.look_up_names()
        self.host.install()
        for name, slot in list(self._slots.items()):
            try:
                self._adopt(slot, keep[name])
            except (AenvError, OSError) as error:
                log.warning("a running sandbox loses its network until it is paused and resumed: %s", error)
                destroy([self._slots.pop(name)])

    def _adopt(self, slot: Slot, sets: str) -> None:
        # The operator may have changed the policy or the subnet since the slot was made.
        slot.replace_firewall(self._policy, sets)
        if slot.leads_to(self._policy.host_address):
            slot.route_host_ports(self._policy)
        else:
            slot.disconnect()
            slot.connect(self._policy, self._addresses())
        slot.bind_sockets()

    def _addresses(self) -> Iterator[IPv4Address]:
        taken = {slot.address for slot in list(self._slots.values())}
        usable = self._policy.subnet.num_addresses - 3
        first = next(self._offsets)
        candidates = (self._policy.subnet[2 + (first + skip) % usable] for skip in range(usable))
        return (address for address in candidates if address not in taken)

    def _build(self, slot: Slot) -> None:
        slot.create()
        if self._connected:
            slot.load_firewall(self._firewall)
            slot.connect(self._policy, self._addresses())
            slot.bind_sockets()

    async def _make(self) -> Slot:
        names = (f"{self.host.name}{number % _SLOT_NUMBERS:04x}" for number in self._numbers)
        slot = Slot(self._folder / next(name for name in names if name not in self._slots))
        self._slots[slot.link_name] = slot
        with step("make a sandbox's network"):
            try:
                await off_loop(self._build, slot)
            except BaseException:
                await self._destroy([slot])
                raise
        return slot

    async def _recycled(self) -> Slot | None:
        """Clean a used slot, which costs far less than making one."""
        while self._used:
            slot = self._used.popleft()
            try:
                await off_loop(slot.reset, _DEFAULT_SETS)
            except (AenvError, OSError) as error:
                log.info("network slot %s is not used again: %s", slot.link_name, error)
                await self._destroy([slot])
            except asyncio.CancelledError:
                self.give_back(slot)
                raise
            else:
                return slot
        return None

    async def _destroy(self, slots: list[Slot]) -> None:
        with step("remove a sandbox's network"):
            await off_loop(destroy, slots)
        for slot in slots:
            del self._slots[slot.link_name]

    async def _refill(self) -> None:
        while True:
            limit = _SPARE_FACTOR * self._size
            try:
                async with asyncio.timeout(SPARE_SECONDS if len(self._ready) > self._size else None):
                    await self._wake.wait()
            except TimeoutError:
                limit = self._size
            await asyncio.sleep(_REFILL_DELAY)
            self._wake.clear()
            try:
                await self._level(limit)
            except AenvError as error:  # The next start or removal tries again.
                log.warning("cannot keep network slots ready: %s", error)

    async def _level(self, limit: int) -> None:
        """Leave between the pool's size and `limit` slots ready, and no used one."""
        while len(self._ready) < limit and (slot := await self._recycled()):
            self._ready.append(slot)
        spare = [*self._used, *(self._ready.pop() for _ in range(len(self._ready) - limit))]
        self._used.clear()
        if spare:
            await self._destroy(spare)
        while len(self._ready) < self._size:
            self._ready.append(await self._recycled() or await self._make())

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            try:
                with step("keep the sandboxes' firewall in place"):
                    await off_loop(self.host.look_up_names)
                    await off_loop(self.host.install)
            except AenvError as error:
                log.warning("%s", error)
