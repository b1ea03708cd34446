"""Makes S3 clients from a caller's environment, leaving the node's own out of it."""

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from aenv_cli.errors import InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.environment import environment, is_on_this_host, proxy_for
from aenv_cli.registry.retry import CONNECT_SECONDS, READ_SECONDS, Refused, one_line

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# botocore hands out no temporary credentials that have less than ten minutes left, if it can help it.
LOOKUP_LIFE_SECONDS = 240
LOOKUP_SECONDS = 30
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
    proxy: str | None = field(default=None, repr=False)


class Connection:
    """Hands out a client whose credentials are fresh."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = threading.Lock()
        self._renew_at = 0.0
        self._client: S3Client
        self.settings = Settings()

    def client(self) -> "S3Client":
        with self._lock:
            if time.time() >= self._renew_at:
                period = int(time.time() // LOOKUP_LIFE_SECONDS)
                self.settings = _settings(self._access, period)
                with _session_lock:
                    self._client = _client(self.settings)
                self._renew_at = (period + 1) * LOOKUP_LIFE_SECONDS
            return self._client


def _settings(access: Access, period: int) -> Settings:
    env = environment(access)
    found = Settings(
        endpoint=env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"),
        region=env.get("AWS_DEFAULT_REGION"),
        ca_bundle=env.get("AWS_CA_BUNDLE"),
        access_key=env.get("AWS_ACCESS_KEY_ID"),
        secret_key=env.get("AWS_SECRET_ACCESS_KEY"),
        token=env.get("AWS_SESSION_TOKEN"),
    )
    if is_on_this_host(access):
        edits = _settle_files(env)
        has_profile = any(edits) or any(name in env for name in _PROFILE_VARIABLES)
        if has_profile or not (found.access_key and found.secret_key):
            # An operator who has barred the node from instance metadata has barred its callers too.
            env |= {_NO_METADATA: "true"} if os.environ.get(_NO_METADATA, "").lower() == "true" else {}
            found = _look_up(frozenset(env.items()), edits, period)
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


@lru_cache(maxsize=16)
def _look_up(env: frozenset[tuple[str, str]], *freshness: object) -> Settings:
    argv = [sys.executable, "-P", str(Path(__file__).with_name("aws_lookup.py"))]
    child_env = {**dict(env), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        done = subprocess.run(
            argv, env=child_env, stdin=subprocess.DEVNULL, capture_output=True, timeout=LOOKUP_SECONDS
        )
        if done.returncode == 0:
            return Settings(**json.loads(done.stdout))
        cause = one_line(done.stderr.decode(errors="replace"))
    except subprocess.TimeoutExpired:
        cause = f"no answer in {LOOKUP_SECONDS} s"
    raise Refused(f"cannot get AWS credentials: {cause}", hint="check AWS_PROFILE and the files in ~/.aws")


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


@lru_cache(maxsize=16)
def _client(settings: Settings) -> "S3Client":
    signed = settings.access_key and settings.secret_key
    config = Config(
        signature_version="s3v4" if signed else UNSIGNED,
        s3={"addressing_style": settings.addressing_style or ("path" if settings.endpoint else "auto")},
        proxies=dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy else {},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=_MAX_CONNECTIONS,
        # Many S3 servers refuse the newer checksums. Uploads carry an MD5, which all of them check.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return _session().client(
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


def _unusable(error: ValueError) -> InvalidInput:
    hint = "check AWS_ENDPOINT_URL, which starts with http:// or https://, and AWS_REGION"
    return InvalidInput(f"cannot use the AWS settings: {one_line(error)}", hint=hint)
