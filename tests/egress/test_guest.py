"""A real guest, on a node in a closed network, through the command line and the Python clients."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from aenv_cli.client import AsyncClient
from aenv_cli.errors import InvalidInput
from tests.egress.servers import HEADER, PASSWORD, TOKEN, files_with
from tests.network.harness import WEB
from tests.support.guests import eventually, sh
from tests.support.node import AENV, kill_and_wait, scratch_node

pytestmark = pytest.mark.timeout(900)

CALL = "curl -sS https://api.test"
FLAG = "api.test=Authorization: Bearer ${e2b.secrets.token}"


@pytest.fixture(scope="module")
def node(running_world, tmp_path_factory):
    host = running_world.add_host("198.51.100.2")
    with scratch_node(tmp_path_factory.mktemp("home"), template="base") as node:
        trust = str(running_world.web.certificate.cert)
        node.env |= {"AENV_NETWORK": "tap", "SSL_CERT_FILE": trust, "PYTHONPATH": os.environ["PYTHONPATH"]}
        node.host = host
        node.use(host.command(*AENV))
        assert node.out("secret", "create", "Token", input=f"\ufeff{TOKEN}\r\n") == "${e2b.secrets.token}"
        yield node
        assert "Traceback" not in node.log()


@pytest.fixture
def sandbox(world, node):
    with node.client.sandbox(node.out("start", "-d", "base", "--header", FLAG, "--allow", "api.test")) as one:
        yield one


def test_a_guest_uses_a_token_that_is_stored_nowhere(node, sandbox):
    assert sh(sandbox, f"echo kept-$((6*7))-in-the-guest >/dev/shm/note; {CALL}") == "welcome"
    sandbox.pause()
    sandbox.resume()
    assert sh(sandbox, CALL) == "welcome"
    with sandbox.fork()[0] as child:
        assert sh(child, CALL) == "welcome"
        snapshot = child.snapshot(sync=True)
    with node.client.start(snapshot) as later:
        assert sh(later, CALL) == "welcome"
    shown = node.out("inspect", sandbox.id) + node.out("secret", "ls") + node.out("history", sandbox.id)
    assert TOKEN not in shown
    assert files_with("kept-42-in-the-guest", node.home.root), "the search must see into a guest's memory"
    assert not files_with(TOKEN, node.home.root)


def test_the_other_name_on_an_address_is_refused_and_recorded(world, node, sandbox):
    forged = "curl -s -H 'Host: other.test' http://api.test"
    assert (
        sh(sandbox, f"curl -s http://api.test/open http://other.test; {forged}")
        == "open api.testaenv's egress proxy: the name is not allowed"
    )
    assert [one["host"] for one in world.web.take()] == ["api.test"]
    sandbox.remove()
    lines = node.out("logs", "--network", sandbox.reference, "-o", "json").splitlines()
    rows = {(row["kind"], row["outcome"], row["name"], row["address"]) for row in map(json.loads, lines)}
    assert rows == {
        ("lookup", "allowed", "api.test", ""),
        ("connection", "allowed", "api.test", WEB),
        ("lookup", "refused", "other.test", ""),
        ("connection", "refused", "other.test", WEB),
    }
    table = node.out("logs", "--network", sandbox.reference).splitlines()
    assert table[-1].split()[2:7] == ["http", "refused", "other.test", f"{WEB}:80", "1"]


@pytest.mark.long
def test_python_node_and_git_trust_the_proxy(node, sandbox):
    fetches = (
        "import urllib.request as r; print(r.urlopen('https://api.test').read().decode())",
        "from pip._vendor import requests; print(requests.get('https://api.test').text)",
    )
    for fetch in fetches:
        assert sh(sandbox, ["python3", "-c", fetch]) == "welcome"
    assert "refs/heads/welcome" in sh(sandbox, "git ls-remote https://api.test/repo")
    program = os.path.realpath(shutil.which("node"))
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    if "libnode" in libraries:
        pytest.skip("this host's Node is not one file that a guest can be given")
    node.aenv("cp", program, f"{sandbox.id}:/tmp/node")
    script = "fetch('https://api.test').then(r => r.text()).then(console.log)"
    assert sh(sandbox, ["/tmp/node", "-e", script]) == "welcome"
    assert not [line for line in node.out("diff", "base", sandbox.id).splitlines() if "/etc/ssl" in line]


@pytest.mark.long
def test_the_proxy_outlives_the_node_and_the_node_replaces_the_proxy(world, node, sandbox):
    # The second call opens its connection while there is no node, and so no name server.
    script = f"{CALL}/hold; {CALL}/alone --resolve api.test:443:{WEB}"
    sandbox.spawn(f"({script}) >/tmp/out", detach=True)
    eventually(world.web.take)
    node.kill()
    world.web_host.run("curl", "--noproxy", "*", "-H", f"Authorization: Bearer {TOKEN}", f"{WEB}/release")
    eventually(lambda: "/alone" in world.web.log.read_text())
    assert node.client.sandbox(sandbox.id).refresh().state == "running"
    eventually(lambda: sh(sandbox, "cat /tmp/out") == "first\nlast\nwelcome")
    entries = sandbox.egress()
    assert sum(one.times for one in entries if one.protocol == "tls") >= 1
    assert any("restarted" in one.detail for one in entries if one.kind == "gap")

    log = str(node.home.logs / "proxy.log")
    (proxy,) = (one for one in psutil.process_iter(["cmdline"]) if _is_proxy(one, log))
    kill_and_wait(proxy.pid)
    eventually(lambda: sandbox.exec(CALL).text == "welcome")
    assert any("proxy died" in one.detail for one in sandbox.egress())


def _is_proxy(process, log):
    is_one = "aenv_cli.runtime.network.proxy" in (process.info["cmdline"] or ())
    return is_one and os.readlink(f"/proc/{process.pid}/fd/2") == log


@pytest.mark.long
def test_a_running_sandbox_follows_its_secret(world, node):
    async def story():
        async with AsyncClient("", home=node.home.root) as client:
            secret = await client.secrets.create("changing", "wrong")
            headers = {"api.test": {"Authorization": f"Bearer {secret.placeholder}"}}
            async with await client.start("base", headers=headers) as sandbox:
                assert (await sandbox.exec(CALL)).text == "who are you"
                await client.secrets.update("changing", TOKEN)
                assert (await sandbox.exec(CALL)).text == "welcome"
                await client.secrets.remove(secret.id)
                assert "is gone" in (await sandbox.exec(CALL)).text
                return [one.outcome for one in await sandbox.egress() if one.protocol == "tls"]

    assert asyncio.run(story()) == ["allowed", "failed"]


@pytest.mark.long
def test_a_pushed_snapshot_has_no_token_and_its_headers_stay_home(node, tmp_path):
    store = tmp_path / "store"
    with node.client.start("base", headers={"api.test": {**HEADER, "X-Literal": PASSWORD}}) as sandbox:
        assert sh(sandbox, CALL) == "welcome"
        node.client.push(sandbox.snapshot("pushed"), f"file://{store}/pushed")
    assert not files_with(TOKEN, store) + files_with(PASSWORD, store)
    with scratch_node(tmp_path / "other", node.env | {"AENV_HOME": str(tmp_path / "other")}) as other:
        other.use(node.command)
        pulled = other.client.pull(f"file://{store}/pushed")
        with pytest.raises(InvalidInput, match="another node"):
            other.client.start(pulled)
        other.client.secrets.create("token", TOKEN)
        with other.client.start(pulled, headers={"api.test": HEADER}) as sandbox:
            assert sh(sandbox, CALL) == "welcome"


@pytest.mark.long
def test_the_bench_gives_figures(node):
    rows = json.loads(node.out("bench", "egress", "--quick", "--output", "json", timeout=800))["rows"]
    assert [row["figure"] > 0 for row in rows] == [True] * 3


@pytest.mark.long
def test_e2b_sdk(world, node):
    node.aenv("daemon", "stop")
    served = node.serve(forked=False)
    key = node.out("key", "create", "ci", "--project", "team")
    node.aenv("template", "share", "base")
    tour = (sys.executable, "-m", "tests.egress.sdk_tour", key, *vars(world.web.certificate).values())
    node.host.run(*tour, env=os.environ | served.e2b_env, timeout=800)
    assert world.socks.asked == [("api.test", 443)]
    assert not files_with(TOKEN, node.home.root) + files_with(PASSWORD, node.home.root)
