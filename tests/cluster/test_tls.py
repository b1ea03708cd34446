import ssl

import httpx
import pytest

from aenv_cli.bench.etcd import ScratchEtcd
from tests.support.etcd import needs_etcd
from tests.support.node import ScratchNode
from tests.support.servers import Certificate


@needs_etcd
@pytest.mark.long
def test_nodes_speak_tls_and_each_may_have_its_own_key(tmp_path):
    tls = Certificate.create(tmp_path / "tls")
    (tmp_path / "store").mkdir()
    # The second does not know the authority of the first's certificate.
    nodes = [
        ScratchNode(tmp_path / "first", {"AENV_CLUSTER_CA": str(tls.cert)}),
        ScratchNode(tmp_path / "second"),
    ]
    with ScratchEtcd(tmp_path / "etcd") as etcd:
        flags = ["--etcd", etcd.url, "--store", (tmp_path / "store").as_uri()]
        served = []
        try:
            served += (node.serve(*flags, "--tls-cert", tls.cert, "--tls-key", tls.key) for node in nodes)

            def get(one, path):
                trust = ssl.create_default_context(cafile=tls.cert)
                headers = {"X-API-Key": one.api_key}
                return httpx.get(one.url + path, headers=headers, verify=trust, trust_env=False, timeout=60)

            rows = {row["url"]: row for row in get(served[0], "/nodes").json()}
            first, second = (rows[one.url] for one in served)
            assert second["status"] == "ready"
            assert get(served[0], f"/nodes/{second['id']}").headers["x-aenv-node"] == second["id"]
            assert "CERTIFICATE_VERIFY_FAILED" in get(served[1], f"/nodes/{first['id']}").json()["message"]
        finally:
            for one in served:
                one.process.terminate()
                one.process.wait()
            for node in nodes:
                node.close()
