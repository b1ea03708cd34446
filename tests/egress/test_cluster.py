"""A cluster shares its secrets and its authority, and a sandbox's record moves with it."""

import shutil
from http.server import ThreadingHTTPServer

import pytest

from tests.cluster.harness import patiently, three_nodes
from tests.egress.servers import HEADER, TOKEN, files_with
from tests.support.guests import eventually, sh
from tests.support.netns import needs_namespaces
from tests.support.node import SMALL
from tests.support.seeds import seed_home
from tests.support.servers import QuietHandler

pytestmark = [
    needs_namespaces,
    pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd"),
    pytest.mark.long,
    pytest.mark.timeout(1200),
]


class Doorman(QuietHandler):
    def do_GET(self):
        body = b"welcome" if self.headers["Authorization"] == f"Bearer {TOKEN}" else b"who are you"
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
        self.close_connection = True


def test_a_sandbox_keeps_its_secret_and_its_record_across_nodes(tmp_path):
    seed_home(tmp_path / "node1", "tiny", SMALL)
    with three_nodes(tmp_path, network="tap") as cluster:
        cluster.world.serve(cluster.services, ThreadingHTTPServer, ("", 80), Doorman)
        cluster.world.dns.records["api.test"] = [f"A {cluster.services.address}"]
        first, second, third = (host.remote for host in cluster.hosts)
        call = "wget -qO- http://api.test"
        patiently(lambda: first.pull("tiny"))
        first.secrets.create("token", "wrong")
        sandbox = patiently(lambda: second.start("tiny", headers={"api.test": HEADER}))
        owner = cluster.owner(sandbox.id)
        assert sh(sandbox, call) == "who are you"
        cluster.others(owner)[0].remote.secrets.update("token", TOKEN)
        eventually(lambda: sh(sandbox, call) == "welcome")
        before, snapshot = sandbox.egress(), sandbox.snapshot("kept")

        assert not owner.remote.nodes.drain().failures
        assert cluster.owner(sandbox.id) is not owner
        assert third.sandbox(sandbox.id).egress() == before
        later = patiently(lambda: third.start(snapshot))
        for one in (sandbox, later, *sandbox.fork(2)):
            assert patiently(lambda one=one: sh(one, call)) == "welcome"
        sandbox.remove()
        assert owner.remote.sandbox(sandbox.id).egress()[0].first_at == before[0].first_at
        assert files_with("secrets/token", tmp_path / "etcd"), "the search must see into etcd"
        assert not files_with(TOKEN, tmp_path)
        cluster.clear()
