"""A container as `docker ps` and `docker inspect` show it."""

from datetime import datetime
from typing import Any

from aenv_cli.runtime.images import image_id
from aenv_cli.runtime.records import Health, Sandbox, long_id, now
from aenv_cli.server.docker.containers.lookup import container_name, is_up
from aenv_cli.server.docker.containers.mounts import mounts_of
from aenv_cli.server.docker.containers.networking import endpoints_of, networks_of
from aenv_cli.server.docker.containers.ports import port_list, port_map
from aenv_cli.server.docker.containers.stored import Stored, config_of_container, labels_of, main_of
from aenv_cli.server.docker.parameters import timestamp

Json = dict[str, Any]

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# Each unit, with the number of them from which it is used.
_SPANS = (
    ("years", 365 * _DAY, 2),
    ("months", 30 * _DAY, 2),
    ("weeks", 7 * _DAY, 2),
    ("days", _DAY, 2),
    ("hours", _HOUR, 2),
    ("About an hour", _HOUR, 1),
    ("minutes", _MINUTE, 2),
    ("About a minute", _MINUTE, 1),
    ("seconds", 1, 2),
    ("1 second", 1, 1),
)


def state_of(container: Sandbox) -> str:
    if main_of(container).awaits_restart:
        return "restarting"
    return main_of(container).status if container.status == "crashed" else container.status


def health_of(container: Sandbox) -> str:
    health = main_of(container).health
    return health.status if health else "none"


def _since(moment: datetime | None) -> str:
    seconds = (now() - (moment or now())).total_seconds()
    for words, unit, least in _SPANS:
        if seconds >= unit * least:
            return words if least == 1 else f"{int(seconds // unit)} {words}"
    return "Less than a second"


def _status_line(container: Sandbox) -> str:
    main, state = main_of(container), state_of(container)
    if state == "created":
        return "Created"
    if state in ("exited", "restarting"):
        return f"{state.title()} ({main.exit_code}) {_since(main.finished_at)} ago"
    notes = {
        "none": "",
        "starting": " (health: starting)",
        "healthy": " (healthy)",
        "unhealthy": " (unhealthy)",
    }
    return f"Up {_since(main.started_at)}" + (
        " (Paused)" if state == "paused" else notes[health_of(container)]
    )


def summary(container: Sandbox) -> Json:
    stored = Stored.of(container)
    program, *arguments = main_of(container).spec.argv
    return {
        "Id": long_id(container.id),
        "Names": [f"/{container_name(container)}"],
        "Image": stored.config["Image"],
        "ImageID": image_id(container.template_id),
        "Command": " ".join([program, *(f"'{word}'" if " " in word else word for word in arguments)]),
        "Created": int(container.created_at.timestamp()),
        "Ports": port_list(container, stored.config.get("ExposedPorts", ())),
        "Labels": labels_of(container),
        "State": state_of(container),
        "Status": _status_line(container),
        "HostConfig": {"NetworkMode": next(iter(networks_of(container)))},
        "NetworkSettings": {"Networks": endpoints_of(container)},
        "Mounts": mounts_of(container),
    }


def details(container: Sandbox) -> Json:
    config = config_of_container(container)
    program, *arguments = main_of(container).spec.argv
    host_config: Json = {
        "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
        "Binds": None,
        "Runtime": "aenv",
    }
    # A start from a snapshot has the stored options, but does not remove itself.
    host_config |= Stored.of(container).host_config | {"AutoRemove": main_of(container).spec.auto_remove}
    # Clients ask for the logs only of a driver that they know to keep them.
    host_config |= {
        "NetworkMode": next(iter(networks_of(container))),
        "LogConfig": {"Type": "json-file", "Config": {}},
    }
    return {
        "Id": long_id(container.id),
        "Name": f"/{container_name(container)}",
        "Created": timestamp(container.created_at),
        "Path": program,
        "Args": arguments,
        "State": _state(container),
        "Image": image_id(container.template_id),
        "RestartCount": main_of(container).restarts,
        "Driver": "overlaybd",
        "GraphDriver": {"Name": "overlaybd", "Data": {}},
        "Platform": "linux",
        "ExecIDs": None,
        "Config": config,
        "HostConfig": host_config,
        "Mounts": mounts_of(container),
        "NetworkSettings": {
            "Ports": port_map(container, config.get("ExposedPorts", ())),
            "Networks": endpoints_of(container),
            # The host has no route to a guest's address.
            **dict.fromkeys(("IPAddress", "Gateway", "MacAddress"), ""),
        },
        **dict.fromkeys(("ResolvConfPath", "HostnamePath", "HostsPath", "LogPath"), ""),
    }


def _state(container: Sandbox) -> Json:
    main = main_of(container)
    return {
        "Status": state_of(container),
        "Running": is_up(container) or main.awaits_restart,
        "Paused": container.status == "paused",
        "Restarting": main.awaits_restart,
        "OOMKilled": main.oom_killed,
        "Dead": False,
        # Programs take it for a process of the host, so it must never be a number from the guest.
        "Pid": container.machine.pid if container.machine and is_up(container) else 0,
        "ExitCode": main.exit_code,
        # Docker's clients have no other way to learn that a node's failure has taken the disk back.
        "Error": main.error or container.recovery,
        "StartedAt": timestamp(main.started_at),
        "FinishedAt": timestamp(main.finished_at),
    } | ({"Health": _health(main.health)} if main.health else {})


def _health(health: Health) -> Json:
    log = [
        {
            "Start": timestamp(result.started_at),
            "End": timestamp(result.finished_at),
            "ExitCode": result.exit_code,
            "Output": result.output,
        }
        for result in health.results
    ]
    return {"Status": health.status, "FailingStreak": health.failures, "Log": log}
