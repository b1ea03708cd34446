"""What a snapshot keeps of its sandbox's options, so that a start from it is like a fork.

The variables join the image's, as in `docker commit`. A label names them and holds the egress rules. So both
pass through stores, registries and builds with the image's configuration, also on a node that knows neither.
"""

from typing import Literal

from pydantic import JsonValue

from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import Manifest, Record
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.records import SandboxOptions

LABEL = "aenv.sandbox"


class _Kept(Record):
    version: Literal[1] = 1
    variables: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    extension_params: dict[str, JsonValue] = {}


def with_options(manifest: Manifest, options: SandboxOptions) -> Manifest:
    kept = _Kept(
        variables=tuple(options.env),
        allow=options.egress.allow,
        deny=options.egress.deny,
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
    is_given = "egress" in options.model_fields_set
    egress = options.egress if is_given else EgressRules.parse(kept.allow, kept.deny)
    params = (options if "extension_params" in options.model_fields_set else kept).extension_params
    return options.model_copy(update={"env": env, "extension_params": params, "egress": egress})
