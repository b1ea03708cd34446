"""Giving the proxy the secrets that running sandboxes' rules name, and no others."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from aenv_cli.errors import AenvError, CorruptData, InvalidInput, LimitExceeded
from aenv_cli.runtime.agent import GuestFileError
from aenv_cli.runtime.egress import trust
from aenv_cli.runtime.egress.parsing import SocksRequest, fits_in_a_header
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.machine.services import GetServices
from aenv_cli.runtime.network import EgressRules, Network
from aenv_cli.runtime.network.proxy.protocol import Supplies
from aenv_cli.runtime.network.proxy_rules import DomainRule, ProxyRules, Socks
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.secrets import Secrets
from aenv_cli.runtime.tasks import in_background

log = logging.getLogger(__name__)

# How late a change that another node of a cluster has made arrives.
REFRESH_SECONDS = 2.0
RULES_LIMIT = 64 << 10


class Egress:
    def __init__(self, secrets: Secrets, running: RunningMachines, services: GetServices) -> None:
        self._secrets, self._running, self._services = secrets, running, services
        self._network: Network | None = None
        # The rules of machines that the proxy is about to serve.
        self._coming = Counter[ProxyRules]()
        self._lock = asyncio.Lock()
        self._authority: tuple[str, bytes] | None = None

    def start(self) -> None:
        self._refreshing = in_background(self._keep_fresh(), "keep the proxy's secrets current")

    async def close(self) -> None:
        self._refreshing.cancel()

    async def rules(
        self, project: str, domains: tuple[DomainRule, ...], request: SocksRequest | None
    ) -> ProxyRules | None:
        """Return what a caller asks for, once it is known to work."""
        if not (domains or request):
            return None
        socks = await self._socks(request, project) if request else None
        rules = ProxyRules(project=project, domains=domains, socks=socks)
        known = await self._secrets.by_reference()
        for reference in sorted(rules.references):
            if (secret := known.get((project, reference))) is None:
                raise InvalidInput(
                    f"a header names the secret {reference[:200]!r}, and none has that placeholder",
                    hint="`aenv secret ls` lists the secrets",
                )
            if not fits_in_a_header((await self._secrets.sealer()).unseal(secret.sealed_value, secret.id)):
                raise InvalidInput(f"the secret {secret.name} holds a line break or control character")
        text = rules.model_dump_json(exclude_defaults=True)
        if len(text) > RULES_LIMIT:
            raise LimitExceeded(f"a sandbox's headers can have {RULES_LIMIT} characters together")
        sealed = (await self._secrets.sealer()).seal(text, _rules_of(project))
        return rules.model_copy(update={"sealed": sealed})

    async def with_inherited_rules(self, sandbox: Sandbox) -> Sandbox:
        """Open the rules that a sandbox has from its snapshot, if it has any."""
        egress = sandbox.options.egress
        if not (egress.proxy and egress.proxy.is_unopened):
            return sandbox
        sealer, sealed = await self._secrets.sealer(), egress.proxy.sealed
        try:
            rules = ProxyRules.model_validate_json(sealer.unseal(sealed, _rules_of(sandbox.project)))
        except CorruptData:
            raise InvalidInput(
                "the snapshot's headers or SOCKS server were set on another node, or in another project",
                hint="give the sandbox rules of its own, with --header, --allow or --network default",
            ) from None
        egress = egress.model_copy(update={"proxy": rules.model_copy(update={"sealed": sealed})})
        return sandbox.but(options=sandbox.options.model_copy(update={"egress": egress}))

    async def enforce(self, sandbox_id: str, rules: EgressRules) -> None:
        """Check a sandbox's new rules, and put them in force if it runs. The caller holds its lock."""
        network = (await self._services()).network
        network.check(rules)
        if instance := self._running.get(sandbox_id):
            async with self.supplying(network, rules):
                await self.make_trusted(instance, rules)
                await network.update(instance.name, rules)

    async def _socks(self, request: SocksRequest, project: str) -> Socks:
        socks, sealer = request.parse(), await self._secrets.sealer()
        sealed = request.password and sealer.seal(request.password, _password_of(project))
        return socks.model_copy(update={"sealed_password": sealed})

    def supplying(self, network: Network, rules: EgressRules) -> AbstractAsyncContextManager[None]:
        """Surround the moment at which rules come into force, so that no request meets them unsupplied."""
        return self._supplying(network, rules.proxy) if rules.proxy else nullcontext()

    @asynccontextmanager
    async def _supplying(self, network: Network, rules: ProxyRules) -> AsyncIterator[None]:
        self._network = network
        self._coming[rules] += 1
        try:
            await self.refresh()
            yield
        finally:
            self._coming -= Counter([rules])

    async def refresh(self) -> None:
        """Return once this node's proxy has the secrets as they are now."""
        async with self._lock:
            network = self._network or next((one.host.network for one in self._running.values()), None)
            if network:
                self._network, wanted = network, {*self._coming, *network.proxy.rules()}
                await network.proxy.supply(await self._supplies(wanted) if wanted else Supplies())

    async def _supplies(self, wanted: set[ProxyRules]) -> Supplies:
        sealer, known = await self._secrets.sealer(), await self._secrets.by_reference()
        values = {}
        for rules in wanted:
            try:
                if rules.socks and (password := rules.socks.sealed_password):
                    values[password] = sealer.unseal(password, _password_of(rules.project))
                for secret in filter(None, (known.get((rules.project, one)) for one in rules.references)):
                    if fits_in_a_header(value := sealer.unseal(secret.sealed_value, secret.id)):
                        values[rules.key_of(secret.reference)] = value
            except CorruptData as error:  # Its requests fail, and the other sandboxes' must not.
                log.debug("%s", error)
        return Supplies(authority_seed=sealer.authority_seed, values=values)

    async def _keep_fresh(self) -> None:
        was_failing = False
        while True:
            try:
                await self.refresh()
                was_failing = False
            except AenvError as error:
                if not was_failing:
                    log.warning("the proxy keeps the secrets that it has: %s", error)
                was_failing = True
            await asyncio.sleep(REFRESH_SECONDS)

    async def make_trusted(self, instance: Instance, rules: EgressRules) -> None:
        if not trust.needs_trust(rules):
            return
        if self._authority is None:
            from aenv_cli.runtime.network.proxy.authority import Authority

            authority = Authority((await self._secrets.sealer()).authority_seed)
            self._authority = authority.name, authority.certificate()
        try:
            await trust.install(await instance.agent(), instance.manifest.config.env, *self._authority)
        except GuestFileError as error:  # What its user has done to /dev must not keep it from resuming.
            log.warning("guest %s will not trust the proxy: %s", instance.hostname, error)


def _rules_of(project: str) -> str:
    return f"the proxy rules of {project!r}"


def _password_of(project: str) -> str:
    return f"a SOCKS password of {project!r}"
