"""The node's network: which kind it has, and each running sandbox's attachment to it."""

import asyncio
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from aenv_cli.errors import AenvError, Conflict, MissingDependency, NotFound, Unsupported
from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.network.addresses import TAP_NAME
from aenv_cli.runtime.network.attachment import Attachment, Kind, Learnt
from aenv_cli.runtime.network.flows import FlowWatch
from aenv_cli.runtime.network.journal import Entry, gap
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.private import Peering, Routers
from aenv_cli.runtime.network.proxy.process import ProxyProcess
from aenv_cli.runtime.network.proxy.protocol import Surroundings
from aenv_cli.runtime.network.rules import EgressRules
from aenv_cli.runtime.tasks import in_background, step

if TYPE_CHECKING:
    from aenv_cli.runtime.network.pool import Pool
    from aenv_cli.runtime.network.resolver import Resolver

Mode = Literal["auto", "tap", "user", "none"]

_USER_MODE = "QEMU's user-mode network, in which guests reach this host's services and private networks"
_NEEDS_TAP = "run the node as root, with nftables installed and AENV_NETWORK=auto"
_NO_NODE = gap("the node restarted: its last rows may be lost, and meanwhile only the proxy recorded")
_USER_MODE_GAP = gap("the user-mode network records nothing")


@dataclass(frozen=True)
class Link:
    """How a VMM connects its guest.

    tap: through `open_tap`, or `grant_tap` and a start in `namespace`. user: QEMU's `-netdev user`,
    with `restrict=on` if `restricted`. A restricted TAP device leads nowhere.
    """

    kind: Kind
    namespace: Path | None = None
    restricted: bool = False

    def open_tap(self) -> int:
        """Return a descriptor of the TAP device, for QEMU to inherit.

        It carries no virtio headers. With them the guest would take up offloads that no other kind of
        network has, and its snapshots would load on a TAP device only.
        """
        with step("open a sandbox's TAP device"), self._inside():
            return kernel.open_tap(TAP_NAME)

    def grant_tap(self, uid: int) -> None:
        """Let a VMM that runs as `uid` inside the namespace open the TAP device by its name."""
        with step("hand over a sandbox's TAP device"), self._inside():
            kernel.set_tap_owner(TAP_NAME, uid)

    def _inside(self) -> AbstractContextManager[None]:
        if self.namespace is None:
            raise Unsupported(f"the sandbox has no TAP device: its network is {self.kind!r}", hint=_NEEDS_TAP)
        return kernel.inside(self.namespace)


def probe(mode: Mode, user_mode_available: bool) -> tuple[Kind, str]:
    """Return the kind of network that `mode` gives on this host, and why. Changes nothing."""
    if mode == "none":
        return "none", "the network is switched off in the settings"
    if mode == "user":
        if not user_mode_available:
            raise Unsupported(
                "cannot use the user-mode network: only QEMU has one",
                hint="set AENV_VMM=qemu, or AENV_NETWORK=auto",
            )
        return "user", f"the settings ask for {_USER_MODE}"
    obstacle = _namespace_obstacle() or (None if kernel.find_tool("nft") else "nftables is not installed")
    if obstacle is None:
        return "tap", "each sandbox has a namespace, a TAP device and a firewall"
    if mode == "tap":
        raise MissingDependency(f"cannot use the TAP network: {obstacle}", hint=_NEEDS_TAP)
    if user_mode_available:
        return "user", f"{obstacle}, so this is {_USER_MODE}"
    return "none", f"{obstacle}, and this VMM has no user-mode network"


class Network:
    def __init__(
        self, kind: Kind, reason: str, folder: Path, policy: Policy, pool_size: int, proxy: ProxyProcess
    ) -> None:
        self.kind, self.reason, self.proxy = kind, reason, proxy
        self._folder, self._policy, self._pool_size = folder, policy, pool_size
        self._pool: Pool | None = None
        self._pool_lock = asyncio.Lock()
        self._resolver: Resolver | None = None
        self._routers = Routers(folder.with_name("routers"))
        self._attached: dict[str, Attachment] = {}
        self._releases: set[asyncio.Task[object]] = set()
        self._stopped = False

    @classmethod
    async def start(
        cls,
        *,
        mode: Mode,
        run_dir: Path,
        open_to_guests: Sequence[str],
        subnet: str,
        pool_size: int,
        user_mode_available: bool,
        keep: Collection[str],
        resolv_conf: Path = Path("/etc/resolv.conf"),
        proxy_log: Path = Path(os.devnull),
    ) -> Self:
        """Adopt what the sandboxes in `keep` had from the last node process, and remove all else."""
        policy = Policy.parse(subnet, open_to_guests)
        kind, reason = await kernel.off_loop(probe, mode, user_mode_available)
        names = frozenset(name for name, _ in policy.names)
        surroundings = Surroundings(
            resolv_conf=resolv_conf, host_address=policy.host_address, opened_names=names
        )
        proxy = ProxyProcess(run_dir.resolve(), proxy_log, surroundings)
        network = cls(kind, reason, run_dir.resolve() / "network", policy, pool_size, proxy)
        with step("start the network"):
            await network._recover(keep, resolv_conf)
        return network

    def check(self, rules: EgressRules) -> None:
        """Refuse rules that this kind of network cannot enforce."""
        self._check(self.kind, rules)

    async def attach(
        self, sandbox_id: str, rules: EgressRules, *, learnt: Learnt | None = None, needs_tap: bool = False
    ) -> Link:
        """Give a sandbox its link, with `rules` in force.

        A restored guest may remember DNS answers: pass what `learnt` returned at its snapshot.
        `needs_tap` asks for a TAP device even where it leads nowhere; without root there is none.
        """
        self.check(rules)
        if self._stopped or sandbox_id in self._attached:
            cause = "the node is stopping" if self._stopped else "it is connected already"
            raise Conflict(f"cannot connect sandbox {sandbox_id}: {cause}")
        kind = "none" if needs_tap and self.kind == "user" else self.kind
        attachment = self._attached[sandbox_id] = Attachment(
            self._folder, sandbox_id, kind, rules, learnt or {}
        )
        try:
            with step(f"connect sandbox {sandbox_id}"):
                async with attachment.lock:
                    if pool := self._pool if kind == "tap" else await self._spare_pool(needs_tap):
                        attachment.slot = await pool.take()
                    await attachment.enforce(self.proxy)
                    if self._attached.get(sandbox_id) is not attachment:
                        raise Conflict(f"cannot connect sandbox {sandbox_id}: it was removed meanwhile")
                    attachment.save()
                    self._serve(attachment)
        except BaseException:
            if self._attached.get(sandbox_id) is attachment:
                await self.detach(sandbox_id)
            raise
        if attachment.slot:
            return Link("tap", attachment.slot.namespace, restricted=kind != "tap")
        return Link(kind, restricted=kind == "none" or rules.denies_everything)

    async def update(self, sandbox_id: str, rules: EgressRules) -> None:
        """Replace a running sandbox's rules. Flows that they deny are cut."""
        attachment = self._attached.get(sandbox_id)
        if attachment is None:
            raise NotFound(
                f"cannot change the rules of sandbox {sandbox_id}: it is not connected",
                hint="pause and resume it",
            )
        self._check(attachment.kind, rules)
        if attachment.kind == "user" and rules.denies_everything != attachment.rules.denies_everything:
            raise Unsupported(
                f"cannot switch egress of sandbox {sandbox_id} while it runs on the user-mode network",
                hint=f"pause it first, or {_NEEDS_TAP}",
            )
        with step(f"change the rules of sandbox {sandbox_id}"):
            await attachment.change(rules, self.proxy)

    async def join(self, sandbox_id: str, peering: Peering) -> None:
        """Put a sandbox on exactly these private networks. Only a TAP device leads to other members."""
        if attachment := self._attached.get(sandbox_id):
            async with attachment.lock:
                attachment.peering = peering
                if attachment.slot and attachment.kind == "tap" and sandbox_id in self._attached:
                    with step(f"link sandbox {sandbox_id} to its private networks"):
                        await self._routers.link(attachment.slot.namespace, peering)

    def lend(self, sandbox_id: str) -> tuple[str, str]:
        """Return the path and the address of a sandbox's slot, if it has one. The slot is not reused."""
        attachment = self._attached.get(sandbox_id)
        if not (attachment and (slot := attachment.slot) and slot.address):
            return "", ""
        slot.is_lent = True
        return str(slot.namespace), str(slot.address)

    def learnt(self, sandbox_id: str) -> dict[str, tuple[str, ...]]:
        """The addresses that a sandbox's domain rules have opened, to be kept with its snapshot."""
        attachment = self._attached.get(sandbox_id)
        return attachment.learnt() if attachment else {}

    def record(self, sandbox_id: str, sink: Callable[[list[Entry]], None]) -> None:
        """Hand what a sandbox looks up and connects to, from its start on, to `sink`."""
        if attachment := self._attached.get(sandbox_id):
            if attachment.kind == "user" and not attachment.rules.denies_everything:
                attachment.journal.add(_USER_MODE_GAP)
            attachment.journal.deliver_to(sink)

    async def flush_records(self, sandbox_id: str) -> None:
        """Return once the sinks have all that this sandbox, and those that have ended, did so far."""
        if self._releases:
            await asyncio.wait(self._releases)
        if attachment := self._attached.get(sandbox_id):
            await self.proxy.collect(sandbox_id)
            if attachment.flows and sandbox_id in self._attached:
                attachment.flows.read()
            attachment.journal.flush()

    async def detach(self, sandbox_id: str) -> None:
        """Give up a sandbox's link, once its VMM has ended. The cleaning goes on in the background."""
        if attachment := self._attached.pop(sandbox_id, None):
            attachment.close()
            task = in_background(self._release(attachment), f"release the network of sandbox {sandbox_id}")
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

    async def stop(self) -> None:
        self._stopped = True
        for sandbox_id in list(self._attached):
            await self.detach(sandbox_id)
        await asyncio.gather(*self._releases)
        await self.proxy.stop()
        if self._pool:
            await self._pool.stop()

    async def _recover(self, keep: Collection[str], resolv_conf: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        slot_names: dict[str, Attachment] = {}
        for path in [*self._folder.glob("*.json"), *self._folder.glob("*.partial")]:
            loaded = Attachment.load(path) if path.suffix == ".json" else None
            if loaded is None or loaded[0].sandbox_id not in keep:
                path.unlink()
                continue
            attachment, slot_name = loaded
            self._attached[attachment.sandbox_id] = attachment
            if slot_name:
                slot_names[slot_name] = attachment
        had_slots = any(path.suffix != ".json" for path in self._folder.iterdir())
        if self.kind == "tap" or (had_slots and not _namespace_obstacle()):
            await self._start_pool(slot_names, resolv_conf)
        wanted = ((one, one.assignment()) for one in slot_names.values())
        await self.proxy.adopt({one.sandbox_id: (task, one.journal) for one, task in wanted if task})
        await self._routers.recover(one.slot.namespace for one in slot_names.values() if one.slot)
        for attachment in slot_names.values():
            if attachment.slot is None:
                await self.detach(attachment.sandbox_id)

    async def _start_pool(self, slot_names: dict[str, Attachment], resolv_conf: Path | None) -> None:
        # pyroute2 and dnspython take longer to import than a sandbox to start, and may not be needed.
        from aenv_cli.runtime.network.pool import Pool

        connected = self.kind == "tap"
        pool = Pool(self._folder, self._policy, self._pool_size, connected=connected)
        adopted = await pool.start({name: item.sets_script() for name, item in slot_names.items()})
        self._pool = pool
        if connected and resolv_conf:
            from aenv_cli.runtime.network.resolver import Resolver

            self._resolver = Resolver(resolv_conf, pool.host.opened_names)
        for name, slot in adopted.items():
            attachment = slot_names[name]
            attachment.slot, attachment.kind = slot, "tap" if connected else "none"
            attachment.journal.add(_NO_NODE)
            self._serve(attachment)

    async def _spare_pool(self, needs_tap: bool) -> "Pool | None":
        """The pool of TAP devices that lead nowhere, started at the first need."""
        if not needs_tap:
            return None
        async with self._pool_lock:
            if self._pool is None and not await kernel.off_loop(_namespace_obstacle):
                await self._start_pool({}, None)
        return self._pool

    def _serve(self, attachment: Attachment) -> None:
        if self._resolver and attachment.slot and attachment.slot.dns_sockets:
            attachment.listener = self._resolver.listen(attachment, *attachment.slot.dns_sockets)
        if attachment.slot and attachment.slot.flow_log:
            on_visit = partial(attachment.connected, host_address=self._policy.host_address)
            attachment.flows = FlowWatch(attachment.slot.flow_log, on_visit)

    async def _release(self, attachment: Attachment) -> None:
        # A query or a change of rules that is under way must not land in the next sandbox's slot.
        if attachment.listener:
            await asyncio.gather(*attachment.listener.tasks, return_exceptions=True)
        async with attachment.lock:
            with suppress(AenvError):  # A proxy that does not answer is told what is left when it does.
                await self.proxy.drop(attachment.sandbox_id)
            attachment.journal.flush()
            if attachment.slot and self._pool:
                await self._routers.link(attachment.slot.namespace, Peering())
                self._pool.give_back(attachment.slot)

    def _check(self, kind: Kind, rules: EgressRules) -> None:
        all_or_nothing = not rules.denied_ranges or (rules.denies_everything and not rules.allow)
        if kind == "user" and not all_or_nothing:
            raise Unsupported(
                "cannot enforce egress rules by address or domain: the user-mode network is only on or off",
                hint=_NEEDS_TAP,
            )
        if kind != "tap" and rules.proxy:
            raise Unsupported(
                f"cannot add headers or use a SOCKS server on a network of the kind {kind!r}", hint=_NEEDS_TAP
            )
        if kind == "none" and rules.allow:
            raise Unsupported(f"cannot allow egress to {rules.allow[0]}: {self.reason}", hint=_NEEDS_TAP)


def _namespace_obstacle() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the node does not run as root"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "/dev/net/tun is missing"
    return None if kernel.can_create_namespace() else "this process may not make network namespaces"
