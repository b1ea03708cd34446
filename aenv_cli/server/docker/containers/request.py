"""The fields of a request for a container that aenv acts on. `options` says what becomes of the others."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from aenv_cli.server.docker.routing import Body
from aenv_cli.server.views import Text

_MILLISECOND = 10**6
_MAX_INT64 = (1 << 63) - 1


def _long_enough(nanoseconds: int) -> int:
    if nanoseconds and nanoseconds < _MILLISECOND:
        raise ValueError("it cannot be less than 1ms")
    return nanoseconds


Int64 = Annotated[int, Field(ge=-_MAX_INT64, le=_MAX_INT64)]
Size = Annotated[int, Field(ge=0, le=_MAX_INT64)]
Nanoseconds = Annotated[Int64, AfterValidator(_long_enough)]
# Go takes one word in place of a list.
Words = Annotated[list[Text], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


class Healthcheck(Body):
    test: list[Text] = []
    interval: Nanoseconds = 0
    timeout: Nanoseconds = 0
    start_period: Nanoseconds = 0
    start_interval: Nanoseconds = 0
    retries: Size = 0


class Config(Body):
    image: Text = ""
    # None is the image's, and an empty list is none.
    entrypoint: Words | None = None
    cmd: Words = []
    env: list[Text] = []
    user: Text = ""
    working_dir: Text = ""
    labels: dict[Text, Text] = {}
    hostname: Text = ""
    domainname: Text = ""
    tty: bool = False
    open_stdin: bool = False
    stdin_once: bool = False
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    exposed_ports: dict[Text, object] = {}
    stop_signal: Text = ""
    stop_timeout: Int64 | None = None
    healthcheck: Healthcheck | None = None
    shell: Words = []
    network_disabled: bool = False
    volumes: dict[Text, object] = {}


class Binding(Body):
    host_ip: Text = ""
    host_port: Text = ""


class Ulimit(Body):
    name: Text
    soft: Int64 = 0
    hard: Int64 = 0


class Driver(Body):
    name: Text = ""
    options: dict[Text, Text] = {}


class BindOptions(Body):
    create_mountpoint: bool = False


class VolumeOptions(Body):
    no_copy: bool = False
    labels: dict[Text, Text] = {}
    subpath: Text = ""
    driver_config: Driver = Driver()


class TmpfsOptions(Body):
    size_bytes: Size = 0
    mode: Size = 0
    options: list[list[Text]] = []


class MountSpec(Body):
    type: Literal["bind", "volume", "tmpfs"]
    source: Text = ""
    target: Text
    read_only: bool = False
    bind_options: BindOptions = BindOptions()
    volume_options: VolumeOptions = VolumeOptions()
    tmpfs_options: TmpfsOptions = TmpfsOptions()


class RestartPolicy(Body):
    name: Literal["", "no", "always", "unless-stopped", "on-failure"] = ""
    maximum_retry_count: Size = 0


class HostConfig(Body):
    auto_remove: bool = False
    restart_policy: RestartPolicy = RestartPolicy()
    # Rows and columns.
    console_size: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    network_mode: Text = ""
    port_bindings: dict[Text, list[Binding] | None] = {}
    publish_all_ports: bool = False
    links: list[Text] = []
    extra_hosts: list[Text] = []
    dns: list[Text] = []
    dns_options: list[Text] = []
    dns_search: list[Text] = []
    memory: Size = 0
    memory_swap: Int64 = 0
    nano_cpus: Size = 0
    cpu_quota: Int64 = 0
    cpu_period: Size = 0
    pids_limit: Int64 | None = None
    ulimits: list[Ulimit] = []
    shm_size: Size = 0
    binds: list[Text] = []
    mounts: list[MountSpec] = []
    volumes_from: list[Text] = []
    tmpfs: dict[Text, Text] = {}
    sysctls: dict[Text, Text] = {}
    group_add: list[Text] = []
    cap_add: Words = []
    cap_drop: Words = []
    privileged: bool = False
    security_opt: list[Text] = []


class Addresses(Body):
    ipv4_address: Text = Field(default="", alias="IPv4Address")


class Endpoint(Body):
    aliases: list[Text] = []
    links: list[Text] = []
    ipam_config: Addresses = Field(default=Addresses(), alias="IPAMConfig")
    ip_address: Text = Field(default="", alias="IPAddress")


class Networking(Body):
    endpoints_config: dict[Text, Endpoint | None] = {}


class Create(Config):
    host_config: HostConfig = HostConfig()
    networking_config: Networking = Networking()
