"""Finds the login for a registry: aenv's own, else Docker's config.json and credential helpers."""

import base64
import logging
import re
import shutil
import subprocess
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from aenv_cli.errors import InvalidInput, MissingDependency
from aenv_cli.registry.access import Access, AwsKeys, RegistryLogin
from aenv_cli.registry.environment import environment
from aenv_cli.registry.reference import DOCKER_HUB, registry_host
from aenv_cli.registry.retry import NoCredentials, Refused, one_line

log = logging.getLogger(__name__)

T = TypeVar("T")

HELPER_SECONDS = 30
# The name under which Docker files its login for Docker Hub.
_HUB_SERVER = "https://index.docker.io/v1/"


class _SavedLogin(BaseModel):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""

    @field_validator("auth")
    @classmethod
    def _decoded(cls, auth: str) -> str:
        return base64.b64decode(auth).decode()

    def login(self) -> RegistryLogin | None:
        username, _, password = self.auth.partition(":") if self.auth else (self.username, "", self.password)
        login = RegistryLogin(username=username, password=password, identity_token=self.identitytoken)
        return None if login == RegistryLogin() else login


class _DockerConfig(BaseModel):
    auths: dict[str, _SavedLogin] | None = None
    credHelpers: dict[str, str] | None = None
    credsStore: str | None = None


class _HelperReply(BaseModel):
    Username: str
    Secret: str


def find_login(host: str, access: Access) -> RegistryLogin | None:
    for name, login in access.logins.items():
        if registry_host(name) == host:
            return _ecr_login(login.aws) if login.aws else login
    if not access.node_logins:
        return None
    if not access.local_paths:
        return _login_of_the_node(host)
    env = environment(access)
    config = _docker_config(_docker_folder(env))
    helper = _entry(config.credHelpers or {}, host)
    helper = config.credsStore if helper is None else helper
    saved = _entry(config.auths or {}, host)
    return (_ask_helper(helper, host, env) if helper else None) or (saved.login() if saved else None)


def _login_of_the_node(host: str) -> RegistryLogin | None:
    """Ask the helper that the node's operator has named for this very registry. Other logins are personal."""
    env = environment(Access())
    try:
        helper = _entry(_docker_config(_docker_folder(env)).credHelpers or {}, host)
    except InvalidInput as error:  # The caller cannot mend the file, and may need no login.
        log.warning("%s", error)
        return None
    return _ask_helper(helper, host, env) if helper else None


def docker_folder(access: Access) -> Path | None:
    return _docker_folder(environment(access)) if access.local_paths else None


def _docker_folder(env: dict[str, str]) -> Path | None:
    if "DOCKER_CONFIG" in env:
        return Path(env["DOCKER_CONFIG"])
    return Path(env["HOME"], ".docker") if "HOME" in env else None


def _docker_config(folder: Path | None) -> _DockerConfig:
    if not folder:
        return _DockerConfig()
    path = folder / "config.json"
    try:
        return _DockerConfig.model_validate_json(path.read_text("utf-8-sig").strip() or "{}")
    except FileNotFoundError:
        return _DockerConfig()
    except (OSError, ValueError) as error:
        # A validation error would quote the file, secrets included.
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid Docker configuration"
        raise InvalidInput(
            f"cannot read {path}: {cause}", hint="mend the file, or use `aenv login`"
        ) from None


def _entry(entries: dict[str, T], host: str) -> T | None:
    """Take Docker's own key, else the shortest spelling: a web login files tokens under longer ones."""
    names = [name for name in entries if registry_host(name) == host]
    return entries[min(names, key=lambda name: (name != _server(host), len(name)))] if names else None


def _server(host: str) -> str:
    return _HUB_SERVER if host == DOCKER_HUB else host


def _ecr_login(keys: AwsKeys) -> RegistryLogin:
    # Imported here because boto3 alone takes a quarter of a second.
    from aenv_cli.registry.ecr import ecr_login

    return ecr_login(keys)


def _ask_helper(name: str, host: str, env: dict[str, str]) -> RegistryLogin | None:
    helper, step = f"docker-credential-{name}", f"cannot get the login for {host}"
    hint = f"`aenv login {host}` saves a login that needs no helper"
    program = shutil.which(helper, path=env.get("PATH", "")) if re.fullmatch(r"[\w.-]+", name) else None
    if not program:
        raise MissingDependency(f"{step}: {helper!r} is not on the PATH", hint=hint)
    try:
        done = subprocess.run(
            [program, "get"],
            input=_server(host).encode(),
            capture_output=True,
            env=env,
            timeout=HELPER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoCredentials(f"{step}: {one_line(error)}", hint=hint) from error
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace")
        if "credentials not found" in said:
            return None
        raise NoCredentials(f"{step}: {helper} failed: {one_line(said)}", hint=hint)
    try:
        reply = _HelperReply.model_validate_json(done.stdout)
    except ValidationError:
        raise Refused(f"{step}: {helper} printed no login", hint=hint) from None
    if reply.Username == "<token>":
        return RegistryLogin(identity_token=reply.Secret)
    return RegistryLogin(username=reply.Username, password=reply.Secret) if reply.Secret else None
