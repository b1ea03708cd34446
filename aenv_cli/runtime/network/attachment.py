"""One running sandbox's place in the network: its rules, what it has resolved, and the record of both."""

import asyncio
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ValidationError

from aenv_cli.errors import AenvError, Incompatible
from aenv_cli.files import write_small
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.network import rulesets
from aenv_cli.runtime.network.addresses import GATEWAY
from aenv_cli.runtime.network.flows import FlowWatch
from aenv_cli.runtime.network.journal import Journal, Outcome, Visit
from aenv_cli.runtime.network.kernel import off_loop
from aenv_cli.runtime.network.private import Peering
from aenv_cli.runtime.network.proxy.process import ProxyProcess
from aenv_cli.runtime.network.proxy.protocol import Assignment
from aenv_cli.runtime.network.rules import AllowedNames, EgressRules

if TYPE_CHECKING:
    from aenv_cli.runtime.network.resolver import Listener
    from aenv_cli.runtime.network.slot import Slot

FORMAT_VERSION = 1
MAX_LEARNT = 2048

Kind = Literal["tap", "user", "none"]
# For each allowed name, the addresses that the guest was told.
Learnt = Mapping[str, Sequence[str]]
_Answer = tuple[str, IPv4Address]


class _Versioned(BaseModel):
    version: int


class _Saved(Record):
    version: int
    sandbox_id: str
    kind: Kind
    slot: str | None
    rules: EgressRules
    learnt: dict[str, tuple[IPv4Address, ...]]


class Attachment:
    def __init__(self, folder: Path, sandbox_id: str, kind: Kind, rules: EgressRules, learnt: Learnt) -> None:
        self.sandbox_id, self.kind = sandbox_id, kind
        self.slot: Slot | None = None
        self.listener: Listener | None = None
        self.flows: FlowWatch | None = None
        self.journal = Journal()
        self.peering = Peering()
        self.lock = asyncio.Lock()
        self._stem = f"{folder}/{hashlib.sha256(sandbox_id.encode()).hexdigest()[:32]}"
        # Oldest first. Answers for every name are kept, since a later rule may allow it.
        self._answers = dict.fromkeys((name, IPv4Address(item)) for name in learnt for item in learnt[name])
        self._last_names = {address: name for name, address in self._answers}
        self._closed = False
        self._adopt(rules)

    @classmethod
    def load(cls, path: Path) -> tuple[Self, str | None] | None:
        """Return a saved attachment and its slot's name, or None for a record that a power cut tore."""
        data = path.read_bytes()
        try:
            if _Versioned.model_validate_json(data).version > FORMAT_VERSION:
                raise Incompatible(
                    f"cannot read {path}: a newer aenv wrote it",
                    hint="run `aenv daemon stop` with that version first, or upgrade",
                )
            saved = _Saved.model_validate_json(data)
        except ValidationError:
            return None
        learnt = {name: [str(item) for item in items] for name, items in saved.learnt.items()}
        return cls(path.parent, saved.sandbox_id, saved.kind, saved.rules, learnt), saved.slot

    def save(self) -> None:
        """Record it for the next node process. No flush is needed: no sandbox outlives the host's boot."""
        saved = _Saved(
            version=FORMAT_VERSION,
            sandbox_id=self.sandbox_id,
            kind=self.kind,
            slot=self.slot.link_name if self.slot else None,
            rules=self.rules,
            learnt={name: tuple(map(IPv4Address, items)) for name, items in self.learnt().items()},
        )
        write_small(f"{self._stem}.partial", saved.model_dump_json().encode(), os.O_CREAT | os.O_TRUNC)
        os.replace(f"{self._stem}.partial", f"{self._stem}.json")

    def close(self) -> None:
        self._closed = True
        if self.listener:
            self.listener.close()
        if self.flows:
            self.flows.close()
        self.journal.flush()
        with suppress(FileNotFoundError):
            os.unlink(f"{self._stem}.json")

    def learnt(self) -> dict[str, tuple[str, ...]]:
        grouped: dict[str, list[str]] = {}
        for name, address in self._answers:
            if name in self._names:
                grouped.setdefault(name, []).append(str(address))
        return {name: tuple(addresses) for name, addresses in grouped.items()}

    def sets_script(self) -> str:
        """The nftables script for its rules; empty for the default ones, which a clean slot has."""
        return self._script() if self.rules.deny or self.uses_proxy else ""

    def _script(self) -> str:
        return rulesets.slot_sets(self.rules, _opened(self._answers, self._names))

    def assignment(self) -> Assignment | None:
        """What the proxy must know of it, if anything."""
        if not (self.uses_proxy and self.slot and self.slot.address):
            return None
        opened = frozenset(_opened(self._answers, self._names))
        return Assignment(namespace=self.slot.namespace, rules=self.rules, opened=opened)

    async def enforce(self, proxy: ProxyProcess) -> None:
        """Load the rules into the slot, unless it has them already."""
        if assignment := self.assignment():
            await proxy.serve(self.sandbox_id, assignment, self.journal)
        if self.slot and self.slot.address and (self.rules.deny or assignment or self.slot.has_rules):
            await off_loop(self.slot.change_sets, self._script())
        if not assignment:
            await proxy.drop(self.sandbox_id)

    async def change(self, rules: EgressRules, proxy: ProxyProcess) -> None:
        """Replace the rules in the record and in the kernel, or in neither."""
        async with self.lock:
            if self._closed:
                return
            before = self.rules
            self._adopt(rules)
            try:
                self.save()
                await self.enforce(proxy)
            except (AenvError, OSError):
                self._adopt(before)
                if not self._closed:
                    with suppress(AenvError, OSError):
                        await self.enforce(proxy)
                    self.save()
                raise

    def looked_up(self, name: str, outcome: Outcome, detail: str) -> None:
        self.journal.add(Visit("lookup", outcome, name, detail=detail))

    def connected(self, visit: Visit, host_address: IPv4Address) -> None:
        """Record a connection under the name that last led to its address."""
        address = IPv4Address(visit.address)
        address = IPv4Address(GATEWAY) if address == host_address and visit.outcome == "allowed" else address
        self.journal.add(visit._replace(name=self._last_names.get(address, ""), address=str(address)))

    def peers(self, name: str) -> Sequence[IPv4Address]:
        return self.peering.resolve(name)

    def resolves(self, name: str) -> bool:
        return not self._only_allowed or name in self._names

    async def learn(self, name: str, addresses: Sequence[IPv4Address]) -> None:
        """Open the addresses of an allowed name. The guest gets its answer only after this."""
        async with self.lock:
            fresh = dict.fromkeys((name, address) for address in addresses[: MAX_LEARNT // 2])
            if self._closed or self.slot is None:
                return
            is_news = not fresh.keys() <= self._answers.keys()
            answers, script = self._answers, ""
            if is_news and len(answers) + len(fresh) > MAX_LEARNT:
                answers = dict.fromkeys([*list(answers)[-MAX_LEARNT // 2 :], *fresh])
                self._last_names = {address: name for name, address in answers}
                script = rulesets.slot_sets(self.rules, _opened(answers, self._names))
            elif is_news and name in self._names:
                script = rulesets.learnt_additions([address for _, address in fresh])
            if script:
                await off_loop(self.slot.change_sets, script)
            for answer in fresh:
                answers.pop(answer, None)
            answers.update(fresh)
            self._answers = answers
            self._last_names.update((address, name) for _, address in fresh)
            if script and not self._closed:
                with suppress(OSError):  # A full disk costs only the record, which the next answer mends.
                    self.save()

    def _adopt(self, rules: EgressRules) -> None:
        self.rules, self.uses_proxy = rules, rules.uses_proxy
        self._names = AllowedNames(rules)
        self._only_allowed = rules.denies_everything


def _opened(answers: Iterable[_Answer], names: AllowedNames) -> set[IPv4Address]:
    return {address for name, address in answers if name in names}
