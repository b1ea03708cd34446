"""Nothing answers without its key or token, and a remote caller never reaches the host's files."""

import re
import ssl

import httpx
import pytest
from e2b.sandbox.signature import get_signature

from tests.server.envd import Envd
from tests.support.node import scratch_node
from tests.support.oci import tar_of, write_layout
from tests.support.servers import Certificate

RPCS = {
    "process.Process": "Start Connect List SendInput StreamInput CloseStdin SendSignal Update",
    "filesystem.Filesystem": "Stat MakeDir Move ListDir Remove WatchDir "
    "CreateWatcher GetWatcherEvents RemoveWatcher",
}
ENVD_ROUTES = [
    *(("GET", path) for path in ("/files?path=/etc/passwd", "/envs", "/metrics", "/unknown", "/proxy/envs")),
    ("POST", "/files?path=/planted"),
    *(("POST", f"/{service}/{method}") for service, methods in RPCS.items() for method in methods.split()),
]


def test_every_route_but_health_needs_the_key(server):
    envd, key = Envd(server), server.served.api_key
    paths = server.api.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{.*?}", envd.id, path)) for path in paths for method in paths[path]]
    routes += [
        ("get", path) for path in ("/openapi.json", "/volumes", "/unknown", "/files", "//health", "/health/")
    ]
    assert len(routes) > 40
    wrong = [{}, {"X-API-Key": key[:-1]}, {"X-API-Key": envd.token}, {"X-Access-Token": envd.token}]
    for method, path in routes:
        for headers in wrong:
            status = server.anyone.request(method, server.url + path, headers=headers).status_code
            allowed = (
                (204,) if path == "/health" else (400, 401, 403) if path.startswith("/signed/") else (401,)
            )
            assert status in allowed, (method, path)
    assert server.anyone.get("/nodes", headers={"Authorization": f"Bearer {key}"}).status_code == 200


def test_envd_opens_to_its_own_token_alone(server):
    own, other = Envd(server), Envd(server)
    fork = Envd(
        server, server.api.post(f"/sandboxes/{own.id}/fork", json={"timeout": 60}).json()[0]["sandbox"]
    )
    for sandbox, token in ((own, ""), (own, other.token), (own, fork.token), (fork, own.token)):
        for method, path in ENVD_ROUTES:
            response = server.anyone.request(method, path, headers=server.routed(sandbox.id, token=token))
            assert response.status_code == 401, path
    assert server.anyone.get("/envs", headers={"Host": f"49983-{own.id}.localhost"}).status_code == 401
    assert server.anyone.get("/health", headers=server.routed(own.id)).status_code == 204
    assert (own.download("/planted").status_code, fork.run("echo open")) == (404, "open\n")


def test_a_sandbox_that_asked_for_no_token_is_closed_too(server):
    from_cli = server.node.out("start", "tiny", "-d", "--name", "named")
    unsecured = server.create(route="/sandboxes", secure=False)
    for sandbox_id in (from_cli, unsecured["sandboxID"]):
        headers = server.routed(sandbox_id) | {"X-Access-Token": "", "X-API-Key": ""}
        assert server.anyone.get("/envs", headers=headers).status_code == 401
        assert (
            server.api.get("/envs", headers=server.routed(sandbox_id)).json()["E2B_SANDBOX_ID"] == sandbox_id
        )
    connected = [server.api.post(f"/v2/sandboxes/{from_cli}/connect", json={}).json() for _ in range(2)]
    assert [Envd(server, one).run("echo hi") for one in (*connected, unsecured)] == ["hi\n"] * 3
    for reference in ("named", from_cli[:12]):
        assert server.api.get("/health", headers=server.routed(reference)).status_code == 502


def test_a_signature_opens_one_path_of_one_sandbox_for_one_operation(server):
    own, other = Envd(server), Envd(server)
    own.upload("/note", b"own")
    other.upload("/note", b"other")
    signed = get_signature("/note", "read", None, own.token, 600)
    query = {"path": "/note", "signature": signed["signature"], "signature_expiration": signed["expiration"]}
    assert server.anyone.get("/files", params=query).text == "own"
    changes = [{"path": "/etc/passwd"}, {"username": "root"}, {"signature_expiration": ""}, {"signature": ""}]
    for change in [*changes, {"signature_expiration": signed["expiration"] + 1}]:
        assert server.anyone.get("/files", params=query | change).status_code == 401
    assert server.anyone.post("/files", params=query, files={"file": b"changed"}).status_code == 401
    assert server.anyone.get("/files", params=query, headers=server.routed(other.id)).status_code == 401
    assert server.anyone.get("/envs", params=query, headers=server.routed(own.id)).status_code == 401
    server.api.delete(f"/sandboxes/{own.id}")
    assert server.anyone.get("/files", params=query).status_code == 401


def test_a_remote_caller_cannot_name_a_path_of_the_host(server, tmp_path):
    image, store = write_layout(tmp_path / "image", [tar_of({"secret": b"host"})]), tmp_path / "store"
    envd, lent = Envd(server), {"access": {"local_paths": True}}
    for source in (
        image,
        f"oci-archive:{tmp_path}/a.tar",
        f"docker-archive:{tmp_path}/a.tar",
        f"file://{store}/a",
    ):
        drive = {"driveID": "data", "source": {"image": source}}
        for path, body in (
            ("/v2/sandboxes", {"templateID": source}),
            ("/sandboxes-cold", {"image": source}),
            ("/sandboxes-cold", {"image": "tiny", "attachedDrives": [drive]}),
            ("/aenv/v1/sandboxes", {"target": source, **lent}),
            ("/aenv/v1/snapshots/pull", {"source": source, "name": "taken", **lent}),
            ("/aenv/v1/snapshot/push?snapshot=tiny", {"destination": source, **lent}),
        ):
            # A route that streams its progress has sent its status before it fails.
            assert re.search('"forbidden"', server.api.post(path, json=body).text), (path, source)
    assert not store.exists()
    assert envd.upload(f"/../..{tmp_path}/planted", b"guest").status_code == 200
    assert envd.download(f"/../..{tmp_path}/image/index.json").status_code == 404
    assert [path.name for path in tmp_path.iterdir()] == ["image"]


def test_tls(tmp_path):
    certificate = Certificate.create(tmp_path / "tls")
    with scratch_node(tmp_path / "home") as node:
        served = node.serve("--tls-cert", certificate.cert, "--tls-key", certificate.key)
        trust = ssl.create_default_context(cafile=certificate.cert)
        with httpx.Client(verify=trust, trust_env=False) as client:
            assert (
                client.get(f"{served.url}/v2/sandboxes", headers={"X-API-Key": served.api_key}).json() == []
            )
            with pytest.raises(httpx.TransportError):
                client.get(served.url.replace("https", "http") + "/health")
