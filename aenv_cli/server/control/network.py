"""A sandbox's network settings, as E2B spells them."""

from pydantic import Field, JsonValue

from aenv_cli.errors import Unsupported
from aenv_cli.runtime.network import EgressRules
from aenv_cli.server.views import Text, Wire


class Egress(Wire):
    allow_out: list[Text] | None = None
    deny_out: list[Text] | None = None
    rules: dict[str, JsonValue] | None = None
    egress_proxy: dict[str, JsonValue] | None = None
    dns_servers: list[str] | None = None

    def parse(self, internet: bool | None) -> EgressRules:
        for field, what in (
            (self.rules, "header injection (network.rules)"),
            (self.egress_proxy, "an egress proxy (network.egressProxy)"),
            (self.dns_servers, "choosing name servers (network.dnsServers)"),
        ):
            if field:
                raise Unsupported(f"aenv does not offer {what} yet", hint="allowOut and denyOut are enforced")
        return EgressRules.parse(self.allow_out, self.deny_out, internet is not False)


class NetworkConfig(Egress):
    allow_public_traffic: bool = True
    mask_request_host: str | None = Field(default=None, pattern=r"^[!-~]*$", max_length=255)
    expose_localhost_ports: bool = True
    https_ports: list[int] | None = None


class NetworkUpdate(Egress):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
