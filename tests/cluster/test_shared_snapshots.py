"""Templates and snapshots belong to the cluster."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_cli.errors import NotFound
from aenv_cli.registry.access import Access
from aenv_cli.registry.stores import collect_store
from aenv_cli.runtime.templates.builtin import BUILTINS
from tests.cluster.harness import API_KEY, STORE, assert_counts_on, count_of, start_counting
from tests.cluster.rotation import rotating
from tests.support.oci import tar_of, write_layout
from tests.support.sdks import eventually


def test_three_nodes_asked_for_one_image_convert_it_once(cluster, tmp_path):
    layers = [BUILTINS["tiny"]().layers[0].read_bytes(), tar_of({"marker": b"new"})]
    source = write_layout(tmp_path / "image", layers)
    actions = {host: set() for host in cluster.hosts}

    def pull(host):
        # Only the unix socket takes a path of the host.
        return host.client.pull(source, name="fresh", progress=lambda step: actions[host].add(step.action))

    with ThreadPoolExecutor(3) as pool:
        templates = list(pool.map(pull, cluster.hosts))

    assert sum("converting" in seen for seen in actions.values()) == 1, actions
    assert len({template.id for template in templates}) == 1
    assert cluster.hosts[1].remote.start("fresh").exec(["cat", "/marker"]).text == "new"
    cluster.hosts[2].remote.remove_snapshot("fresh")
    with pytest.raises(NotFound):
        cluster.hosts[0].remote.snapshot("fresh")


def test_a_pulled_snapshot_brings_what_its_start_reads_to_every_node(cluster, monkeypatch):
    def prefetch_in(prefix):
        (key,) = cluster.s3.sizes(prefix)
        body = cluster.s3.client().get_object(Bucket=cluster.s3.bucket, Key=key)["Body"]
        return re.search(r'"prefetch": ?({[^}]*})', body.read().decode())[1]

    for name, value in cluster.s3.env.items():
        monkeypatch.setenv(name, value)
    client = cluster.hosts[0].client
    with client.start("tiny") as sandbox:
        saved = sandbox.snapshot()
    client.push(saved.id, "s3://bucket/elsewhere/saved")
    client.remove_snapshot(saved.id)
    eventually(lambda: not any(saved.id in key for key in cluster.s3.sizes("cluster/snapshots/")))
    pulled = client.pull("s3://bucket/elsewhere/saved")
    (root,) = (key for key in cluster.s3.sizes("cluster/snapshots/") if pulled.id in key)
    assert prefetch_in(root) == prefetch_in("elsewhere/snapshots/")
    client.remove_snapshot(pulled.id)


def test_the_store_keeps_what_is_read_lazily_and_no_more(cluster):
    def roots(snapshot_id):
        return [key for key in cluster.s3.sizes("cluster/snapshots/") if snapshot_id in key]

    origin = cluster.hosts[0].remote.start("tiny")
    start_counting(origin)
    origin.exec(["sh", "-c", "head -c 3000000 /dev/urandom >/data; md5sum /data >/sum; sync"])
    origin.exec(["sh", "-c", "echo 3 >/proc/sys/vm/drop_caches"])
    count, maker = count_of(origin), cluster.owner(origin.id)
    snapshot, reader = origin.snapshot("shared"), cluster.others(maker)[0]
    origin.remove()
    maker.remote.nodes.drain()

    copy = reader.remote.start("shared")
    reader.remote.remove_snapshot("shared")
    for host in cluster.hosts:
        assert not host.remote.snapshots("snapshot")
    eventually(lambda: len(roots(snapshot.id)) == 1)
    assert cluster.owner(copy.id).id in roots(snapshot.id)[0]
    collect_store(STORE, Access(env=cluster.s3.env))
    assert copy.exec(["md5sum", "-c", "/sum"]).ok
    assert_counts_on(copy, count)

    copy.remove()
    eventually(lambda: not roots(snapshot.id))
    assert collect_store(STORE, Access(env=cluster.s3.env)).bytes > 3_000_000


@pytest.mark.long
def test_a_build_whose_requests_go_to_three_nodes_replaces_its_template(cluster, tmp_path):
    with rotating([host.url for host in cluster.hosts]) as url:
        env = {"AENV_URL": url, "AENV_API_KEY": API_KEY}
        (tmp_path / "Dockerfile").write_text("FROM tiny\nCOPY note /note\n")
        for text in ("first", "second"):
            (tmp_path / "note").write_text(text)
            built = cluster.hosts[0].out("build", "--name", "built", tmp_path, env=env)
            assert {host.remote.snapshot("built").id for host in cluster.hosts} == {built}
    described = [host.api.get("/v2/templates/built").json() for host in cluster.hosts]
    assert len({(one["templateID"], one["buildID"]) for one in described}) == 1
    for host in cluster.hosts:
        created = host.api.post("/v2/sandboxes", json={"templateID": described[0]["templateID"]}).json()
        assert host.remote.sandbox(created["sandboxID"]).exec(["cat", "/note"]).text == "second"
    assert cluster.hosts[1].api.delete("/templates/built").status_code == 204
    assert {host.api.get("/v2/templates/built").status_code for host in cluster.hosts} == {404}
