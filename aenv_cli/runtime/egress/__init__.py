"""What the node adds to a sandbox's network: the proxy's secrets, the guest's trust, and the record."""

from aenv_cli.runtime.egress.log import EgressLog
from aenv_cli.runtime.egress.parsing import SocksRequest, parse_domains, parse_name_servers
from aenv_cli.runtime.egress.service import Egress
from aenv_cli.runtime.egress.trust import trust_variables

__all__ = ["Egress", "EgressLog", "SocksRequest", "parse_domains", "parse_name_servers", "trust_variables"]
