"""A sandbox's network settings, as E2B spells them."""

from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue

from aenv_cli.runtime.egress import SocksRequest, parse_domains, parse_name_servers
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.server.envd import ENVD_PORT
from aenv_cli.server.views import Text, Wire


class Transform(Wire):
    headers: dict[Text, Text] | None = None


class Rule(Wire):
    transform: Transform | None = None

    @property
    def headers(self) -> dict[str, str]:
        return (self.transform and self.transform.headers) or {}


class ProxyTls(Wire):
    enabled: bool
    server_name: Text | None = None
    ca_cert: Text | None = None


class EgressProxy(Wire):
    address: Text
    username: Text | None = None
    password: Text | None = Field(default=None, repr=False)
    tls: ProxyTls | None = None

    @property
    def request(self) -> SocksRequest:
        tls = self.tls or ProxyTls(enabled=False)
        login = (self.username or "", self.password or "")
        return SocksRequest(self.address, *login, tls.enabled, tls.server_name or "", tls.ca_cert or "")


class Egress(Wire):
    allow_out: list[Text] | None = None
    deny_out: list[Text] | None = None
    rules: dict[Text, list[Rule]] | None = None
    egress_proxy: EgressProxy | None = None
    dns_servers: list[Text] | None = None

    async def parse(self, node: Node, project: str, internet: bool | None) -> EgressRules:
        """The result has lists only if the caller gave one, so that a snapshot's may stay."""
        rules = EgressRules()
        if (internet, self.allow_out, self.deny_out) != (None, None, None):
            rules = EgressRules.parse(self.allow_out, self.deny_out, internet is not False)
        headers = {domain: [one.headers for one in found] for domain, found in (self.rules or {}).items()}
        socks = self.egress_proxy.request if self.egress_proxy else None
        proxy = await node.egress.rules(project, parse_domains(headers), socks)
        return rules.model_copy(update={"name_servers": parse_name_servers(self.dns_servers), "proxy": proxy})

    def shown(self) -> dict[str, JsonValue]:
        """What is kept as the caller spelt it. The proxy's rules may hold a password."""
        return self.model_dump(
            by_alias=True, exclude_none=True, exclude={"rules", "egress_proxy", "allow_internet_access"}
        )


def _not_envd(port: int) -> int:
    if port == ENVD_PORT:
        raise ValueError(f"port {ENVD_PORT} is envd's")
    return port


class NetworkConfig(Egress):
    allow_public_traffic: bool = True
    mask_request_host: str | None = Field(default=None, pattern=r"^[!-~]*$", max_length=255)
    expose_localhost_ports: bool = True
    https_ports: list[Annotated[int, Field(ge=1, le=0xFFFF), AfterValidator(_not_envd)]] | None = None


class NetworkUpdate(Egress):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
