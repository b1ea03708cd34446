"""A guest's web server, reached through the node."""

import json
import random
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox, SandboxState
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

PORT, LOOPBACK_PORT = 8080, 8081


@pytest.fixture(scope="module")
def web_template(base_server):
    with Sandbox.create() as sandbox:
        sandbox.files.write("server.py", Path(__file__).with_name("guest_server.py").read_text())
        command = f"python3 server.py 0.0.0.0:{PORT} 127.0.0.1:{LOOPBACK_PORT}"
        assert next(iter(sandbox.commands.run(command, background=True, timeout=0)))[0].startswith("ready")
        return sandbox.create_snapshot().snapshot_id


@pytest.fixture
def web(server, web_template):
    return Sandbox.create(web_template)


def by_host(sandbox, port=PORT):
    return {"Host": sandbox.get_host(port)}


def open_socket(server, headers, path="/socket"):
    url = server.url.replace("http", "ws") + path
    return connect(url, additional_headers=headers, subprotocols=["one", "two"], proxy=None, max_size=None)


def test_each_way_of_routing_keeps_the_path_and_the_query(server, web):
    agentenv = {"x-agentenv-sandbox-id": web.sandbox_id, "x-agentenv-target-port": str(PORT)}
    for headers, path, expected in (
        (by_host(web), "/a%2Fb//c?d=e%20f+g", "/a%2Fb//c?d=e%20f+g"),
        (by_host(web, LOOPBACK_PORT), "/proxy/sandboxes", "/proxy/sandboxes"),
        (server.routed(web.sandbox_id, PORT), "/health", "/health"),
        (agentenv, "/proxy/a?b", "/a?b"),
        (agentenv, "/proxy", "/"),
        (agentenv, "/proxying", "/proxying"),
    ):
        assert server.anyone.get(path, headers=headers).json()["path"] == expected
    absent = server.anyone.head("/absent", headers=by_host(web))
    assert (absent.status_code, absent.headers.get_list("set-cookie")) == (404, ["a=1", "b=2"])


def test_it_answers_before_and_after_a_pause_and_in_a_fork(server, web):
    assert server.anyone.get("/", headers=by_host(web)).status_code == 200
    web.pause()
    paused = server.anyone.get("/", headers=by_host(web))
    assert (paused.status_code, paused.json()["message"]) == (502, "The sandbox was not found")
    web.connect()
    for one in (web, *web.fork(timeout=60)):
        assert server.anyone.get("/", headers=by_host(one)).status_code == 200


def test_only_a_request_with_the_token_passes_and_resumes_a_private_sandbox(server, web_template):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    web = Sandbox.create(web_template, network={"allow_public_traffic": False}, lifecycle=lifecycle)
    (fork,) = web.fork(timeout=60)
    web.pause()
    for token in ("", "wrong", fork.traffic_access_token, web._envd_access_token):
        assert (
            server.anyone.get("/", headers=by_host(web) | {"e2b-traffic-access-token": token}).status_code
            == 403
        )
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(server, server.routed(web.sandbox_id, PORT))
    assert web.get_info().state == SandboxState.PAUSED
    answer = server.anyone.get(
        "/", headers=by_host(web) | {"e2b-traffic-access-token": web.traffic_access_token}
    )
    assert answer.status_code == 200
    assert web.traffic_access_token not in answer.text


def test_our_secrets_never_reach_the_guest_but_the_applications_own_do(server, web):
    key, other = server.served.api_key, server.create()["envdAccessToken"]
    for token in (web._envd_access_token, other):
        ours = server.routed(web.sandbox_id, PORT, token) | {
            "X-API-Key": key,
            "Authorization": f"Bearer {key}",
        }
        with open_socket(server, ours) as socket_:
            seen = socket_.recv() + server.anyone.get("/", headers=ours).text
        assert not [secret for secret in (key, token, "e2b-sandbox") if secret in seen]
    theirs = {"x-api-key": "app", "authorization": "Bearer app", "x-access-token": "app"}
    assert theirs.items() <= server.anyone.get("/", headers=by_host(web) | theirs).json()["headers"].items()


def test_host_masking_and_hidden_loopback_ports(server, web_template):
    network = {"maskRequestHost": "app.test:${PORT}", "exposeLocalhostPorts": False}
    sandbox_id = server.create(web_template, network=network)["sandboxID"]
    host = f"{PORT}-{sandbox_id}.sandboxes.test"
    answer = server.anyone.get("/", headers={"Host": host}).json()
    assert {"Host", "User-Agent"} <= set(answer["names"])
    seen = answer["headers"]
    assert (seen["host"], seen["x-forwarded-host"]) == (f"app.test:{PORT}", host)
    for port in (LOOPBACK_PORT, 9):
        closed = server.anyone.get("/", headers=server.routed(sandbox_id, port))
        assert closed.status_code == 502
        assert "port is not open" in closed.json()["message"]


def test_bodies_and_events_stream(server, web):
    with server.anyone.stream("GET", "/events", headers=by_host(web)) as events:
        lines = filter(None, events.iter_lines())
        assert next(lines) == "data: first"
        server.anyone.get("/go-on", headers=by_host(web))
        assert list(lines) == ["data: second"]
    body = random.Random(0).randbytes(3_000_000)
    assert server.anyone.post("/", content=body, headers=by_host(web)).content == body
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as raw:
        raw.sendall(
            f"POST / HTTP/1.1\r\nHost: {web.get_host(PORT)}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        with raw.makefile("rb") as answer:
            for word in (b"ping", b"pong"):  # Each comes back while the request is still open.
                raw.sendall(b"4\r\n%b\r\n" % word)
                assert word + b"\r\n" in answer


def test_a_broken_answer_never_looks_whole(server, web):
    with pytest.raises(httpx.RemoteProtocolError):
        server.anyone.get("/broken", headers=by_host(web))
    assert server.anyone.get("/nonsense", headers=by_host(web)).status_code == 502
    with server.anyone.stream("GET", "/events", headers=by_host(web)) as events:
        web.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()


def test_websocket(server, web):
    routed = server.routed(web.sandbox_id, PORT)
    with open_socket(server, routed | {"Cookie": "a=1"}, "/proxy/socket") as socket_:
        assert (socket_.subprotocol, json.loads(socket_.recv())["cookie"]) == ("two", "a=1")
        for message in ("grüße", random.Random(0).randbytes(1_500_000), b""):
            socket_.send(message)
            assert socket_.recv() == message
        socket_.send("leave")
        with pytest.raises(ConnectionClosed, match=r"received 4001 .*as asked"):
            socket_.recv()
    with pytest.raises(InvalidStatus, match="404"):
        open_socket(server, routed, "/absent")
    with open_socket(server, routed) as socket_:
        socket_.recv()
        web.pause()
        with pytest.raises(ConnectionClosed, match="received 1001"):
            socket_.recv()
