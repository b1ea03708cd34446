"""What a caller lends the node to reach registries and stores: the node outlives the caller's shell."""

from aenv_cli.registry.manifest import Record
from aenv_cli.registry.reach import Reach


class AwsKeys(Record):
    access_key: str
    secret_key: str
    region: str


class RegistryLogin(Record):
    username: str = ""
    password: str = ""
    identity_token: str = ""
    # For ECR, whose passwords last 12 hours: these fetch a new one at each sign-in.
    aws: AwsKeys | None = None


class LentAccess(Record):
    """The part that a request may carry."""

    # By registry host, with Docker Hub as "docker.io".
    logins: dict[str, RegistryLogin] = {}
    # Asked in place of Docker Hub.
    mirror: str = ""
    # The caller's variables for AWS, proxies, authorities and credential helpers.
    env: dict[str, str] = {}
    # Whether paths of the host's own file system may be named; true on the unix socket only.
    local_paths: bool = False


class Access(LentAccess):
    # The node fills these in for a project: whether it may use the node's own AWS keys and logins, and
    # which addresses it may contact, with None for any.
    project: str = ""
    node_aws: bool = True
    node_logins: bool = True
    reach: Reach | None = None
