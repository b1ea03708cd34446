"""Creating a container."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request, Response

from aenv_cli.architectures import parse_platform
from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.runtime.records import SandboxOptions, long_id
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.guest_options import guest_settings
from aenv_cli.server.docker.containers.merging import main_spec, merged, variables
from aenv_cli.server.docker.containers.mount_options import asked_mounts
from aenv_cli.server.docker.containers.mounts import mounting
from aenv_cli.server.docker.containers.networking import CLOSED, NONE, known_hosts, placement_for
from aenv_cli.server.docker.containers.ports import to_publish
from aenv_cli.server.docker.containers.request import Config, Create, HostConfig
from aenv_cli.server.docker.containers.stored import Stored
from aenv_cli.server.docker.images.views import config_of
from aenv_cli.server.docker.routing import NEW_CONTAINER, docker_router
from aenv_cli.server.errors import json_response
from aenv_cli.server.native.sandboxes import check_host_ports

router = docker_router()

_NAME_CHARACTERS = "[a-zA-Z0-9][a-zA-Z0-9_.-]"


def checked_name(name: str) -> str:
    if not re.fullmatch(f"/?{_NAME_CHARACTERS}+", name):
        raise InvalidInput(f"Invalid container name ({name}), only {_NAME_CHARACTERS} are allowed")
    return name.removeprefix("/")


@contextmanager
def taking_name(name: str) -> Iterator[None]:
    """Programs find a name's holder in Docker's words for the conflict."""
    try:
        yield
    except Conflict as error:
        # In a cluster the holder may be on another node, so only the message tells of it.
        if taken := re.fullmatch(rf"sandbox (\w+) has the name {re.escape(repr(name))}", error.message):
            raise Conflict(
                f'Conflict. The container name "/{name}" is already in use by container '
                f'"{long_id(taken[1])}". You have to remove (or rename) that container to be able to reuse '
                "that name."
            ) from None
        raise


@router.post("/containers/create")
@NEW_CONTAINER
async def create(
    body: Create, node: NodeDep, request: Request, name: str = "", platform: str = ""
) -> Response:
    host, name = body.host_config, name and checked_name(name)
    # Before the image, whose absence makes a client pull it.
    options.check(body.model_extra, options.CONFIG, "Config")
    options.check(host.model_extra, options.HOST_CONFIG, "HostConfig")
    architecture = parse_platform(platform)
    if not body.image:
        raise InvalidInput("config cannot be empty in order to create a container")
    placement, asked = await placement_for(node, body), asked_mounts(host)
    image = await node.images.to_run(body.image, access_for(request), architecture)
    config = merged(body, Config.model_validate(config_of(image.config)))

    warnings, ports = [], to_publish(host, config.exposed_ports)
    if ports and placement.closed_by:
        warnings, ports = [f"Published ports are discarded on the network {placement.closed_by}"], ()
    check_host_ports(request, [port.host_port for port in ports])
    chosen = SandboxOptions(
        name=name,
        timeout=0,
        idle_pause=node.settings.idle_pause,
        metadata=config.labels,
        env=variables(body.env),
        ports=ports,
    )
    if placement.closed_by == NONE.name:  # Otherwise a snapshot's own rules hold.
        chosen = chosen.model_copy(update={"egress": CLOSED})
    stored = Stored(
        config=_as_shown(config),
        host_config=host.model_dump(mode="json", by_alias=True) | _mounts_as_given(host),
    )
    spec = main_spec(config, host)
    with taking_name(name):
        node.sandboxes.check_name(name)  # Before a boot in another size.
        snapshot = await node.containers.sized(image.snapshot, spec)
        async with (
            node.networks.joining(placement.joins) as memberships,
            mounting(node, request, body, asked, image.config.volumes) as mounted,
        ):
            hosts = known_hosts(node, name, memberships, placement.links)
            guest = guest_settings(config, host.model_copy(update={"tmpfs": mounted.tmpfs}), hosts)
            spec = spec.model_copy(update={"guest": guest, "extra": stored.as_extra()})
            chosen = chosen.model_copy(update={"networks": memberships, "mounts": mounted.mounts})
            container = await node.containers.create(snapshot, chosen, spec, template=image.snapshot)
    warnings += mounted.warnings
    return json_response({"Id": long_id(container.id), "Warnings": [*warnings, *container.warnings]}, 201)


def _as_shown(config: Config) -> dict[str, object]:
    shown = config.model_dump(mode="json", by_alias=True, exclude={"labels", "healthcheck"})
    if config.healthcheck:
        shown["Healthcheck"] = config.healthcheck.model_dump(by_alias=True, exclude_defaults=True)
    # Docker leaves these out where they are not set.
    for key in ("ExposedPorts", "StopSignal", "StopTimeout", "Shell", "NetworkDisabled"):
        if not shown[key] and (key, shown[key]) != ("StopTimeout", 0):
            del shown[key]
    return shown | {"Cmd": config.cmd or None, "Volumes": config.volumes or None}


def _mounts_as_given(host: HostConfig) -> dict[str, object]:
    given = host.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return {key: given.get(key) for key in ("Binds", "Mounts", "VolumesFrom")}
