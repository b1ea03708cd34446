"""Docker's rules for merging a request with its image, and the main process that results."""

import posixpath
from typing import Any, Literal

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.containers import signal_number
from aenv_cli.runtime.machine.guest import DEFAULT_PATH
from aenv_cli.runtime.records import HealthCheck, MainSpec
from aenv_cli.server.docker.containers.options import refusal
from aenv_cli.server.docker.containers.request import Config, Healthcheck, HostConfig

_DEFAULT_SHELL = ("/bin/sh", "-c")
_DEFAULT_CPU_PERIOD = 100_000
_MIN_MEMORY = 6 << 20
_MIN_CPUS = 0.01


def variables(env: list[str]) -> dict[str, str]:
    """An entry without `=` sets nothing."""
    for entry in env:
        if not entry or entry.startswith("="):
            raise InvalidInput(f"invalid environment variable: {entry}")
    return dict(entry.split("=", 1) for entry in env if "=" in entry)


def merged(asked: Config, image: Config) -> Config:
    if asked.working_dir and not posixpath.isabs(asked.working_dir):
        raise InvalidInput(
            f"the working directory '{asked.working_dir}' is invalid, it needs to be an absolute path"
        )
    entrypoint = image.entrypoint if asked.entrypoint is None else asked.entrypoint
    fields: dict[str, Any] = {name: getattr(asked, name) for name in Config.model_fields} | {
        "entrypoint": None if entrypoint == [""] else entrypoint or None,
        # Another entrypoint drops the arguments of the image's.
        "cmd": asked.cmd or ([] if asked.entrypoint else image.cmd),
        "env": _merged_env(asked.env, image.env),
        "user": asked.user or image.user,
        "working_dir": asked.working_dir or image.working_dir,
        "labels": image.labels | asked.labels,
        "exposed_ports": {port: {} for port in image.exposed_ports | asked.exposed_ports},
        "volumes": {path: {} for path in image.volumes | asked.volumes},
        "stop_signal": asked.stop_signal or image.stop_signal,
        "shell": asked.shell or image.shell,
        "healthcheck": _merged_health(asked.healthcheck, image.healthcheck),
    }
    if not fields["entrypoint"] and not fields["cmd"]:
        raise InvalidInput("no command specified")
    return Config.model_construct(**fields)


def _merged_env(asked: list[str], image: list[str]) -> list[str]:
    inherited = {"PATH": DEFAULT_PATH} | variables(image)
    for name in inherited.keys() & set(asked):
        raise refusal(f"--env {name} without a value", f"the image's variable can be emptied, with {name}=")
    own = variables(asked)
    return [*asked, *(f"{name}={value}" for name, value in inherited.items() if name not in own)]


def _merged_health(asked: Healthcheck | None, image: Healthcheck | None) -> Healthcheck | None:
    if asked and image:
        return image.model_copy(update=asked.model_dump(exclude_defaults=True))
    return asked or image


def main_spec(config: Config, host: HostConfig) -> MainSpec:
    if 0 < host.memory < _MIN_MEMORY:
        raise InvalidInput("Minimum memory limit allowed is 6MB")
    if host.memory_swap > 0 and not 0 < host.memory <= host.memory_swap:
        raise InvalidInput("Minimum memoryswap limit should be larger than memory limit, see usage")
    optional: dict[str, object] = {}
    if config.stop_signal:
        optional["stop_signal"] = signal_number(config.stop_signal)
    if config.stop_timeout is not None:
        optional["stop_timeout"] = config.stop_timeout if config.stop_timeout >= 0 else None
    if all(host.console_size):
        optional["terminal_size"] = host.console_size[::-1]
    return MainSpec(
        argv=(*(config.entrypoint or ()), *config.cmd),
        cwd=config.working_dir,
        user=config.user,
        hostname=config.hostname,
        tty=config.tty,
        stdin=config.open_stdin,
        stdin_once=config.stdin_once,
        auto_remove=host.auto_remove,
        restart=_restart(host),
        restart_limit=host.restart_policy.maximum_retry_count,
        memory_limit=host.memory,
        cpu_limit=_cpu_limit(host),
        pids_limit=max(host.pids_limit or 0, 0),
        health=_health_check(config),
    ).model_copy(update=optional)


def _cpu_limit(host: HostConfig) -> float:
    if host.nano_cpus and (host.cpu_quota > 0 or host.cpu_period):
        raise InvalidInput("Conflicting options: Nano CPUs and CPU Quota or Period cannot both be set")
    cpus = host.nano_cpus / 1e9 or max(host.cpu_quota, 0) / (host.cpu_period or _DEFAULT_CPU_PERIOD)
    if 0 < cpus < _MIN_CPUS:
        raise InvalidInput(f"a container needs at least {_MIN_CPUS} CPUs")
    return cpus


def _health_check(config: Config) -> HealthCheck | None:
    check = config.healthcheck
    if not check or check.test[:1] in ([], ["NONE"]):
        return None
    kind, *words = check.test
    if kind not in ("CMD", "CMD-SHELL") or not words:
        raise InvalidInput(f"a health check is NONE, or CMD or CMD-SHELL and a command, not {check.test}")
    shell = () if kind == "CMD" else config.shell or _DEFAULT_SHELL
    # What is 0 gets the default.
    times = check.model_dump(include={"interval", "timeout", "start_period", "start_interval"})
    schedule = {name: value / 1e9 for name, value in times.items() if value}
    schedule |= {"retries": check.retries} if check.retries else {}
    return HealthCheck(argv=(*shell, *words), **schedule)


def _restart(host: HostConfig) -> Literal["no", "on-failure", "always"]:
    """A node's restart ends no container, and only there does `unless-stopped` differ from `always`."""
    name = host.restart_policy.name or "no"
    if host.restart_policy.maximum_retry_count and name != "on-failure":
        raise InvalidInput("invalid restart policy: maximum retry count can only be used with 'on-failure'")
    if host.auto_remove and name != "no":
        raise InvalidInput("can't create 'AutoRemove' container with restart policy")
    return "always" if name == "unless-stopped" else name
