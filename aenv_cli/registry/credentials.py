"""Finds the login for a registry: aenv's own, else Docker's config.json and credential helpers."""

import base64
import re
import shutil
import subprocess
from pathlib import Path

from pydantic import BaseModel, ValidationError

from aenv_cli.errors import InvalidInput, MissingDependency
from aenv_cli.registry.access import Access, RegistryLogin
from aenv_cli.registry.environment import environment
from aenv_cli.registry.reference import DOCKER_HUB, registry_host
from aenv_cli.registry.retry import Refused, one_line

HELPER_SECONDS = 30
# The name under which Docker files its login for Docker Hub.
_HUB_SERVER = "https://index.docker.io/v1/"


class _SavedLogin(BaseModel):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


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
            return login
    folder = docker_folder(access)
    return _docker_login(host, folder / "config.json", environment(access)) if folder else None


def docker_folder(access: Access) -> Path | None:
    env = environment(access) if access.local_paths else {}
    if "DOCKER_CONFIG" in env:
        return Path(env["DOCKER_CONFIG"])
    return Path(env["HOME"], ".docker") if "HOME" in env else None


def _docker_login(host: str, path: Path, env: dict[str, str]) -> RegistryLogin | None:
    try:
        config = _DockerConfig.model_validate_json(path.read_text("utf-8-sig").strip() or "{}")
        saved = {registry_host(name): _decode(entry) for name, entry in (config.auths or {}).items()}
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # A validation error would quote the file, secrets included.
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid Docker configuration"
        raise InvalidInput(
            f"cannot read {path}: {cause}", hint="mend the file, or use `aenv login`"
        ) from None
    helpers = {registry_host(name): helper for name, helper in (config.credHelpers or {}).items()}
    helper = helpers.get(host, config.credsStore)
    return (_ask_helper(helper, host, env) if helper else None) or saved.get(host)


def _decode(entry: _SavedLogin) -> RegistryLogin | None:
    username, password = entry.username, entry.password
    if entry.auth:
        username, _, password = base64.b64decode(entry.auth).decode().partition(":")
    login = RegistryLogin(username=username, password=password, identity_token=entry.identitytoken)
    return None if login == RegistryLogin() else login


def _ask_helper(name: str, host: str, env: dict[str, str]) -> RegistryLogin | None:
    helper, step = f"docker-credential-{name}", f"cannot get the login for {host}"
    hint = f"`aenv login {host}` saves a login that needs no helper"
    program = shutil.which(helper, path=env.get("PATH", "")) if re.fullmatch(r"[\w.-]+", name) else None
    if not program:
        raise MissingDependency(f"{step}: {helper!r} is not on the PATH", hint=hint)
    server = (_HUB_SERVER if host == DOCKER_HUB else host).encode()
    try:
        done = subprocess.run(
            [program, "get"], input=server, capture_output=True, env=env, timeout=HELPER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(f"{step}: {one_line(error)}", hint=hint) from error
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace")
        if "credentials not found" in said:
            return None
        raise Refused(f"{step}: {helper} failed: {one_line(said)}", hint=hint)
    try:
        reply = _HelperReply.model_validate_json(done.stdout)
    except ValidationError:
        raise Refused(f"{step}: {helper} printed no login", hint=hint) from None
    if reply.Username == "<token>":
        return RegistryLogin(identity_token=reply.Secret)
    return RegistryLogin(username=reply.Username, password=reply.Secret) if reply.Secret else None
