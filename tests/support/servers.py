"""Real servers on loopback: a registry, its token server, and S3."""

import base64
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import httpx
import pytest

USERNAME, PASSWORD, IDENTITY_TOKEN = "tester", "open sesame: ü", "a-refresh-token"
# PASSWORD under bcrypt, the only hash that the registry reads.
_HTPASSWD = "tester:$2b$04$LQCDPAOmoyq3j06B/yfGfOx9/tuTt0U2u884iBme4JO1.jARZN/fC\n"
# With token auth, anyone may pull these repositories.
PUBLIC_PREFIX = "library/"
_START_SECONDS = 60
_SESSION_LOCK = threading.Lock()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Certificate:
    """A self-signed certificate for 127.0.0.1 and some names, which is also its own authority."""

    cert: Path
    key: Path

    @classmethod
    def create(cls, folder: Path, domains: tuple[str, ...] = ("server.test",)) -> "Certificate":
        folder.mkdir(parents=True, exist_ok=True)
        made = cls(folder / "public.crt", folder / "private.key")
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        listed = "".join(f",DNS:{domain}" for domain in domains)
        names = ["-subj", "/CN=aenv-tests", "-addext", f"subjectAltName=IP:127.0.0.1{listed}"]
        files = ["-keyout", made.key, "-out", made.cert]
        subprocess.run([*request, *names, *files], check=True, capture_output=True)
        return made


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format, *args):
        pass

    def reply(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))


@contextmanager
def http_server(handler: type[BaseHTTPRequestHandler], address=("127.0.0.1", 0)) -> Iterator[str]:
    """Serve `handler` in threads, and yield HOST:PORT."""
    with ThreadingHTTPServer(address, handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{address[0]}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def _process(argv: list, log: Path, ready_url: str, env: dict[str, str]) -> Iterator[subprocess.Popen]:
    # Go's collector and its spinning threads would take a good part of these servers' time.
    env = {"PATH": os.environ["PATH"], "HOME": str(log.parent), "GOGC": "400", "GOMAXPROCS": "1", **env}
    with (
        log.open("ab") as output,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env) as process,
        httpx.Client(verify=False, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(client, ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{argv[0]} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def _answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url).status_code < 500
    except httpx.TransportError:
        return False


@dataclass
class TokenServer:
    """Signs the JSON web tokens that docker-registry accepts."""

    certificate: Certificate
    # Seconds for which a token is said to last.
    lifetime: int = 300
    issued: int = 0

    def grant(self, scopes: list[str], *, signed_in: bool) -> bytes:
        access = []
        for kind, name, actions in (scope.split(":") for scope in scopes):
            public = ["pull"] if name.startswith(PUBLIC_PREFIX) else []
            access.append(
                {"type": kind, "name": name, "actions": actions.split(",") if signed_in else public}
            )
        self.issued += 1
        expiry = int(time.time()) + self.lifetime
        claims = {"iss": "tests", "aud": "registry", "exp": expiry, "access": access}
        return json.dumps({"access_token": self._sign(claims), "expires_in": self.lifetime}).encode()

    def _sign(self, claims: dict) -> str:
        def encode(data: bytes) -> bytes:
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self.certificate.cert.read_text())).decode()]
        header = {"typ": "JWT", "alg": "RS256", "x5c": chain}
        signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        argv = ["openssl", "dgst", "-sha256", "-sign", self.certificate.key]
        return (signed + b"." + encode(subprocess.check_output(argv, input=signed))).decode()

    def handler(self) -> type[QuietHandler]:
        tokens = self
        expected = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()

        class Handler(QuietHandler):
            def do_GET(self):
                given = self.headers.get("Authorization")
                if given not in (None, expected):
                    return self.reply(401, b'{"details": "incorrect username or password"}')
                scopes = parse_qs(urlsplit(self.path).query).get("scope", [])
                return self.reply(200, tokens.grant(scopes, signed_in=given is not None))

            def do_POST(self):
                form = parse_qs(self.body().decode())
                if (form["grant_type"], form.get("refresh_token")) != (["refresh_token"], [IDENTITY_TOKEN]):
                    return self.reply(400, b'{"error": "invalid_grant"}')
                return self.reply(200, tokens.grant(" ".join(form.get("scope", [])).split(), signed_in=True))

        return Handler


@dataclass
class Registry:
    # 127.0.0.1:PORT
    host: str
    folder: Path
    process: subprocess.Popen
    auth: str
    tokens: TokenServer | None

    def blob_path(self, digest: str) -> Path:
        digits = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / digits[:2] / digits / "data"


@contextmanager
def registry_server(folder: Path, *, auth: str = "", tls: Certificate | None = None) -> Iterator[Registry]:
    """Run docker-registry. `auth` is "", "basic" or "token"; USERNAME and PASSWORD sign in."""
    program = shutil.which("docker-registry") or pytest.skip("docker-registry is not installed")
    folder.mkdir(parents=True, exist_ok=True)
    host = f"127.0.0.1:{free_port()}"
    config: dict = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
        "http": {"addr": host, "secret": "tests"},
    }
    if tls:
        config["http"]["tls"] = {"certificate": str(tls.cert), "key": str(tls.key)}
    with ExitStack() as stack:
        tokens = None
        if auth == "basic":
            (folder / "htpasswd").write_text(_HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        elif auth == "token":
            tokens = TokenServer(Certificate.create(folder / "tokens"))
            realm = f"http://{stack.enter_context(http_server(tokens.handler()))}/token"
            trust = {"issuer": "tests", "rootcertbundle": str(tokens.certificate.cert)}
            config["auth"] = {"token": {"realm": realm, "service": "registry", **trust}}
        (folder / "config.yml").write_text(json.dumps(config))
        ready_url = f"{'https' if tls else 'http'}://{host}/v2/"
        argv = [program, "serve", folder / "config.yml"]
        process = stack.enter_context(_process(argv, folder / "log", ready_url, {}))
        yield Registry(host, folder, process, auth, tokens)


@cache
def _session() -> boto3.Session:
    """Each new one would read botocore's description of S3 again."""
    return boto3.Session(region_name="us-east-1")


@dataclass
class S3Server:
    endpoint: str
    process: subprocess.Popen = field(repr=False)
    access_key: str
    secret_key: str
    # False for moto, which takes any key.
    checks_keys: bool
    ca_bundle: Path | None = None
    # It exists from the start.
    bucket: str = "bucket"

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **({"AWS_CA_BUNDLE": str(self.ca_bundle)} if self.ca_bundle else {}),
        }

    def client(self):
        keys = {"aws_access_key_id": self.access_key, "aws_secret_access_key": self.secret_key}
        with _SESSION_LOCK:
            return _session().client(
                "s3", endpoint_url=self.endpoint, verify=self.env.get("AWS_CA_BUNDLE"), **keys
            )

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Return the size of each object in the bucket, by key."""
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return {item["Key"]: item["Size"] for page in pages for item in page.get("Contents", [])}


@contextmanager
def s3_server(folder: Path, *, tls: Certificate | None = None, host: str = "127.0.0.1") -> Iterator[S3Server]:
    """Run MinIO, or moto's server where MinIO is absent, with one empty bucket."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    port = free_port()
    endpoint = f"{'https' if tls else 'http'}://{host}:{port}"
    access_key, secret_key = "tests-access-key", "tests-secret-key"
    if minio := shutil.which("minio"):
        argv = [minio, "server", "--quiet", "--address", f"{host}:{port}", folder / "data"]
        argv += ["--certs-dir", tls.cert.parent] if tls else []
        ready_url = f"{endpoint}/minio/health/cluster"
        env = {"MINIO_ROOT_USER": access_key, "MINIO_ROOT_PASSWORD": secret_key, "MINIO_CI_CD": "on"}
        env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    else:
        pytest.importorskip("moto.server", reason="neither minio nor moto[server] is installed")
        notice = "minio is not installed: testing against moto, which only imitates S3"
        print(notice, file=sys.stderr)
        warnings.warn(notice, stacklevel=1)
        argv = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]
        argv += ["-c", tls.cert, "-k", tls.key] if tls else []
        ready_url = endpoint
        env = {"S3_IGNORE_SUBDOMAIN_BUCKETNAME": "true"}
    with _process(argv, folder / "log", ready_url, env) as process:
        server = S3Server(endpoint, process, access_key, secret_key, bool(minio), tls.cert if tls else None)
        server.client().create_bucket(Bucket=server.bucket)
        yield server
