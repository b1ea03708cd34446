"""A real etcd: of three members, or with TLS and a user who may use one prefix."""

import base64
import shutil
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from aenv_cli.bench.etcd import ScratchEtcd
from tests.support.servers import PASSWORD, USERNAME, Certificate

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")


@contextmanager
def three_members(folder: Path) -> Iterator[list[ScratchEtcd]]:
    """The leader comes first."""
    members = [ScratchEtcd(folder / name) for name in ("first", "second", "third")]
    with ExitStack() as stack:
        for member in members:
            member.belong_to(members)
            stack.callback(member.kill)
        with ThreadPoolExecutor(len(members)) as pool:
            list(pool.map(ScratchEtcd.start, members))
        yield sorted(members, key=_is_follower)


def _is_follower(member: ScratchEtcd) -> bool:
    status = httpx.post(f"{member.url}/v3/maintenance/status", json={}, trust_env=False, timeout=60).json()
    return status["leader"] != status["header"]["member_id"]


@contextmanager
def secured_etcd(folder: Path, tls: Certificate, *, client_certificates: bool) -> Iterator[ScratchEtcd]:
    """Callers need `tls` as their own certificate too, or else USERNAME and PASSWORD, which open /aenv/."""
    options = [f"--cert-file={tls.cert}", f"--key-file={tls.key}", "--bcrypt-cost=4"]
    options += ["--client-cert-auth", f"--trusted-ca-file={tls.cert}"] if client_certificates else []
    with ScratchEtcd(folder, scheme="https", options=options) as etcd:
        if not client_certificates:
            _demand_login(etcd.url, tls)
        yield etcd


def _demand_login(url: str, tls: Certificate) -> None:
    start, end = (base64.b64encode(key).decode() for key in (b"/aenv/", b"/aenv0"))
    steps = [
        ("user/add", {"name": "root", "password": "unused"}),
        ("role/add", {"name": "root"}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("user/add", {"name": USERNAME, "password": PASSWORD}),
        ("role/add", {"name": "aenv"}),
        ("role/grant", {"name": "aenv", "perm": {"permType": "READWRITE", "key": start, "range_end": end}}),
        ("user/grant", {"user": USERNAME, "role": "aenv"}),
        ("enable", {}),
    ]
    with httpx.Client(
        verify=ssl.create_default_context(cafile=tls.cert), trust_env=False, timeout=60
    ) as http:
        for path, body in steps:
            http.post(f"{url}/v3/auth/{path}", json=body).raise_for_status()
