"""The kernel modules that travel in the initramfs, with their dependencies and aliases.

A package that is only unpacked has no modules.dep, so these are read from the modules themselves.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.runtime.boot.kernel import decompress

AT_BOOT = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "virtio_rng",
    "crc32c_generic",
    "ext4",
)
FOR_TRANSPORT = {"serial": ("virtio_console",), "vsock": ("vmw_vsock_virtio_transport",)}
# What container engines, VPNs and init systems ask for. It stays in the guest's RAM, compressed.
_ON_DEMAND = re.compile(
    r"kernel/(fs/(overlayfs/|fuse/|squashfs/|autofs/|configfs/|binfmt_misc)"
    r"|drivers/block/loop\.|drivers/net/(veth|tun|dummy|macvlan|ipvlan/|vxlan)"
    r"|net/(netfilter/(?!ipvs|nf_(conntrack|nat)_(h323|sip|amanda|irc|sane))|bridge/(bridge|br_netfilter)\."
    r"|ipv[46]/netfilter/|(ipv4/(inet|tcp|udp)|unix/unix|netlink/netlink)_diag\.|packet/|8021q/))"
)
_INFO = re.compile(rb"(?<=\0)(depends|alias|softdep)=([^\0]*)")


@dataclass(frozen=True)
class Module:
    name: str
    path: Path
    needs: tuple[str, ...]
    aliases: tuple[str, ...]


def _module_name(text: str) -> str:
    return text.partition(".")[0].replace("-", "_")


class ModuleTree:
    def __init__(self, folder: Path | None) -> None:
        self._paths = {_module_name(path.name): path for path in folder.rglob("*.ko*")} if folder else {}
        self._read: dict[str, Module] = {}
        self.on_demand = sorted(
            name
            for name, path in self._paths.items()
            if folder and _ON_DEMAND.match(path.relative_to(folder).as_posix())
        )

    def load_order(self, names: Iterable[str]) -> list[Module]:
        """Return the modules with their dependencies first. One that has no file is built in."""
        order: dict[str, Module] = {}
        seen: set[str] = set()

        def visit(name: str) -> None:
            if name in self._paths and name not in seen:
                seen.add(name)
                module = self._module(name)
                for need in module.needs:
                    visit(need)
                order[name] = module

        for name in names:
            visit(name)
        return list(order.values())

    def _module(self, name: str) -> Module:
        if name not in self._read:
            path = self._paths[name]
            needs: list[str] = []
            aliases = []
            for key, value in _INFO.findall(decompress(path.read_bytes(), str(path))):
                text = value.decode(errors="replace")
                if key == b"alias":
                    aliases.append(text)
                else:
                    needs += map(_module_name, re.split("[, ]", text.partition("post:")[0]))
            self._read[name] = Module(name, path, tuple(needs), tuple(aliases))
        return self._read[name]
