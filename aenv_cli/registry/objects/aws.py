"""Makes S3 clients from a caller's environment, leaving the node's own out of it."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from aenv_cli.errors import InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.environment import environment, is_on_this_host, proxy_for
from aenv_cli.registry.objects.guarded import guard
from aenv_cli.registry.reach import Reach
from aenv_cli.registry.renewal import Grant, Renewing
from aenv_cli.registry.retry import CONNECT_SECONDS, READ_SECONDS, NoCredentials, Refused, one_line

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# botocore hands out no temporary credentials that have less than ten minutes left, if it can help it.
LOOKUP_LIFE_SECONDS = 240
LOOKUP_SECONDS = 30
# A lookup starts a process, so readers that all lack keys must not start one after the other.
_LOOKUP_PAUSE_SECONDS = 1
_CHECK_PROFILE = "check AWS_PROFILE and the files in ~/.aws"
_MAX_CONNECTIONS = 64
_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
# A boto3 session is not thread-safe; its clients are.
_session_lock = threading.Lock()


@dataclass(frozen=True)
class Settings:
    endpoint: str | None = None
    region: str | None = None
    ca_bundle: str | None = None
    addressing_style: Literal["auto", "virtual", "path"] | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    expires_at: float | None = None
    proxy: str | None = field(default=None, repr=False)


class Connection:
    """Hands out a client whose credentials are fresh."""

    def __init__(self, access: Access) -> None:
        self._access = access
        # The endpoint in the node's own settings is the operator's choice.
        self._reach = None if access.node_aws and not access.env else access.reach
        self.settings = Settings()

    @cached_property
    def _source(self) -> Renewing[Settings]:
        env, edits = environment(self._access), None
        if is_on_this_host(self._access) and self._access.node_aws:
            files = _settle_files(env)
            has_profile = any(files) or any(name in env for name in _PROFILE_VARIABLES)
            if has_profile or not {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} <= env.keys():
                edits = files
                # An operator who has barred the node from instance metadata has barred its callers too.
                env |= {_NO_METADATA: "true"} if os.environ.get(_NO_METADATA, "").lower() == "true" else {}
        return _source(frozenset(env.items()), edits)

    def client(self) -> "S3Client":
        self.settings = self._source.get()
        return _client(self.settings, self._reach)

    def renew(self, rejected: Settings) -> bool:
        """Look for other keys than those that the server has rejected, and tell whether there are any."""
        return self._source.replace(rejected).access_key != rejected.access_key


@lru_cache(maxsize=16)
def _source(variables: frozenset[tuple[str, str]], edits: tuple[int, ...] | None) -> Renewing[Settings]:
    """Share one lookup until the AWS files are edited. Without `edits` the variables say everything."""
    env = dict(variables)

    def fetch(old: Settings | None) -> Grant[Settings]:
        if edits is None:
            return Grant(_completed(_from_variables(env), env))
        found = _completed(_look_up(env), env)
        if old and old.access_key and not found.access_key:
            raise NoCredentials(
                "cannot get AWS credentials: their source gives none now", hint=_CHECK_PROFILE
            )
        _client(found, None)  # Made here, where no read waits for it.
        expiry, now = found.expires_at or math.inf, time.time()
        return Grant(found, now + min(LOOKUP_LIFE_SECONDS, (expiry - now) / 2), expiry)

    return Renewing(fetch, _LOOKUP_PAUSE_SECONDS)


def _from_variables(env: dict[str, str]) -> Settings:
    return Settings(
        endpoint=env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"),
        region=env.get("AWS_DEFAULT_REGION"),
        ca_bundle=env.get("AWS_CA_BUNDLE"),
        access_key=env.get("AWS_ACCESS_KEY_ID"),
        secret_key=env.get("AWS_SECRET_ACCESS_KEY"),
        token=env.get("AWS_SESSION_TOKEN"),
    )


def _completed(found: Settings, env: dict[str, str]) -> Settings:
    region = env.get("AWS_REGION") or found.region or "us-east-1"
    try:
        proxy = proxy_for(found.endpoint or f"https://s3.{region}.amazonaws.com", env)
    except ValueError as error:
        raise _unusable(error) from error
    return replace(found, region=region, proxy=proxy, ca_bundle=found.ca_bundle or env.get("SSL_CERT_FILE"))


def _settle_files(env: dict[str, str]) -> tuple[int, ...]:
    """Pin the AWS files in `env` to the caller's own, and return when each was last changed, or 0."""
    edits = []
    for variable, name in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        path = env.get(variable, f"~/.aws/{name}")
        if path.startswith("~/"):
            path = os.path.join(env["HOME"], path[2:]) if "HOME" in env else os.devnull
        env[variable] = path
        edits.append(os.stat(path).st_mtime_ns if os.path.isfile(path) else 0)
    return tuple(edits)


def _look_up(env: dict[str, str]) -> Settings:
    argv = [sys.executable, "-P", str(Path(__file__).with_name("aws_lookup.py"))]
    child_env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    step = "cannot get AWS credentials"
    try:
        done = subprocess.run(
            argv, env=child_env, stdin=subprocess.DEVNULL, capture_output=True, timeout=LOOKUP_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoCredentials(f"{step}: no answer in {LOOKUP_SECONDS} s", hint=_CHECK_PROFILE) from None
    except OSError as error:
        raise NoCredentials(f"{step}: {error.strerror}", hint="try again later") from error
    if done.returncode:
        kind = Refused if done.returncode == os.EX_CONFIG else NoCredentials
        raise kind(f"{step}: {one_line(done.stderr.decode(errors='replace'))}", hint=_CHECK_PROFILE)
    return Settings(**json.loads(done.stdout))


@cache
def _session() -> boto3.Session:
    """Return a session that reads no variable and no file."""
    blind = {
        name: (None, None, os.devnull if name.endswith("_file") else default, convert)
        for name, (_, _, default, convert) in botocore.session.Session.SESSION_VARIABLES.items()
    }
    session = botocore.session.Session(blind)
    session.set_config_variable("ignore_configured_endpoint_urls", True)
    return boto3.Session(botocore_session=session)


def new_client(service: Any, **options: Any) -> Any:
    with _session_lock:
        return _session().client(service, **options)


@lru_cache(maxsize=16)
def _client(settings: Settings, reach: Reach | None) -> "S3Client":
    signed = settings.access_key and settings.secret_key
    config = Config(
        signature_version="s3v4" if signed else UNSIGNED,
        s3={"addressing_style": settings.addressing_style or ("path" if settings.endpoint else "auto")},
        proxies=dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy and not reach else {},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=_MAX_CONNECTIONS,
        # Many S3 servers refuse the newer checksums. Uploads carry an MD5, which all of them check.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        client: S3Client = new_client(
            "s3",
            region_name=settings.region,
            endpoint_url=settings.endpoint,
            verify=settings.ca_bundle or True,
            aws_access_key_id=settings.access_key if signed else None,
            aws_secret_access_key=settings.secret_key if signed else None,
            aws_session_token=settings.token,
            config=config,
        )
    except ValueError as error:
        raise _unusable(error) from error
    if reach:
        guard(client, reach)
    return client


def _unusable(error: ValueError) -> InvalidInput:
    hint = "check AWS_ENDPOINT_URL, which starts with http:// or https://, and AWS_REGION"
    return InvalidInput(f"cannot use the AWS settings: {one_line(error)}", hint=hint)
