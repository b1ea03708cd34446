"""What a sandbox's record keeps for Docker's clients alone: the options as they gave them."""

from typing import Any, Literal, Self

from pydantic import JsonValue

from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import MainProcess, Sandbox, without_compose_labels

_KEY = "docker"


class Stored(Record):
    version: Literal[1] = 1
    # Merged with the image's, and without the labels, which are the sandbox's own.
    config: dict[str, Any]
    host_config: dict[str, Any] = {}

    def as_extra(self) -> dict[str, JsonValue]:
        return {_KEY: self.model_dump_json()}

    @classmethod
    def of(cls, sandbox: Sandbox) -> Self:
        spec = main_of(sandbox).spec
        if text := spec.extra.get(_KEY):
            return parse(
                cls, str(text).encode(), f"the options of container {sandbox.id}", hint="upgrade aenv"
            )
        # It was started by `aenv run -d`.
        config = {"Image": sandbox.template_name or sandbox.template_id, "Cmd": list(spec.argv)}
        config |= {"Env": [f"{name}={value}" for name, value in sandbox.options.env.items()]}
        return cls(config=config | {"User": spec.user, "WorkingDir": spec.cwd})


def main_of(container: Sandbox) -> MainProcess:
    assert container.main
    return container.main


def labels_of(container: Sandbox) -> dict[str, str]:
    labels = container.options.metadata
    # Compose would take a fork for the service's own container, and run the service's commands in it.
    # A copy of a whole network is a project of its own.
    if container.forked_from and not container.options.networks:
        return without_compose_labels(labels)
    return labels


def config_of_container(container: Sandbox) -> dict[str, Any]:
    """Docker's Config, with the image's and the request's merged."""
    spec = main_of(container).spec
    streams = {"Tty": spec.tty, "OpenStdin": spec.stdin, "StdinOnce": spec.stdin_once}
    absent = {"Entrypoint": None, "Cmd": None, "Volumes": None, "OnBuild": None}
    own = {"Hostname": spec.hostname or container.id[:12], "Labels": labels_of(container)}
    return absent | Stored.of(container).config | streams | own
