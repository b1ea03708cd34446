"""What a caller lends the node to reach registries and stores: the node outlives the caller's shell."""

from aenv_cli.registry.manifest import Record


class RegistryLogin(Record):
    username: str = ""
    password: str = ""
    identity_token: str = ""


class Access(Record):
    # By registry host, with Docker Hub as "docker.io".
    logins: dict[str, RegistryLogin] = {}
    # Asked in place of Docker Hub.
    mirror: str = ""
    # The caller's AWS_*, proxy and CA variables, DOCKER_CONFIG, HOME and PATH.
    env: dict[str, str] = {}
    # Whether paths of the host's own file system may be named; true on the unix socket only.
    local_paths: bool = False
