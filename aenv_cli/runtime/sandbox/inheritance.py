"""What a snapshot keeps of its sandbox's options, so that a start from it is like a fork.

The variables join the image's, as in `docker commit`. A label names them and holds the egress rules. So both
pass through stores, registries and builds with the image's configuration, also on a node that knows neither.
"""

from typing import Literal

from pydantic import JsonValue

from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import Manifest, Record
from aenv_cli.runtime.egress import parse_name_servers
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.network.proxy_rules import ProxyRules
from aenv_cli.runtime.records import SandboxOptions

LABEL = "aenv.sandbox"


class _Kept(Record):
    # 2 with `proxy`, without which a reader of 1 would send the traffic past a SOCKS server.
    version: Literal[1, 2] = 1
    variables: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    name_servers: tuple[str, ...] | None = None
    # Sealed, or anybody's image could have a secret sent to a server of its choice.
    proxy: str = ""
    extension_params: dict[str, JsonValue] = {}


def with_options(manifest: Manifest, options: SandboxOptions) -> Manifest:
    proxy = options.egress.proxy
    kept = _Kept(
        version=2 if proxy else 1,
        variables=tuple(options.env),
        allow=options.egress.allow,
        deny=options.egress.deny,
        name_servers=options.egress.name_servers,
        proxy=proxy.sealed if proxy else "",
        extension_params=options.extension_params,
    )
    labels = {name: value for name, value in manifest.config.labels.items() if name != LABEL}
    if kept != _Kept():
        labels[LABEL] = kept.model_dump_json()
    config = manifest.config.model_copy(update={"env": manifest.config.env | options.env, "labels": labels})
    return manifest.model_copy(update={"config": config})


def inherit(options: SandboxOptions, manifest: Manifest) -> SandboxOptions:
    """Variables that `options` sets win one by one. What else it was given wins as a whole."""
    config = manifest.config
    if LABEL not in config.labels:
        return options
    kept = parse(_Kept, config.labels[LABEL].encode(), f"the label {LABEL}", hint="remove it from the image")
    env = {name: config.env[name] for name in kept.variables if name in config.env} | options.env
    params = (options if "extension_params" in options.model_fields_set else kept).extension_params
    egress = _egress_of(options, kept)
    return options.model_copy(update={"env": env, "extension_params": params, "egress": egress})


def _egress_of(options: SandboxOptions, kept: _Kept) -> EgressRules:
    """Settings that come without lists leave the snapshot's, since a header must open nothing."""
    given = options.egress
    lacks_lists = given != EgressRules() and not given.has_lists
    if "egress" in options.model_fields_set and not lacks_lists:
        return given
    proxy = given.proxy or (ProxyRules(sealed=kept.proxy) if kept.proxy else None)
    servers = parse_name_servers(kept.name_servers) if given.name_servers is None else given.name_servers
    rest = {"name_servers": servers, "proxy": proxy}
    return EgressRules.parse(kept.allow, kept.deny).model_copy(update=rest)
