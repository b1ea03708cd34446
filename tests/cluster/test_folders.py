"""A shared folder is on one node, and holds its sandboxes there."""

import pytest
from e2b import Sandbox, Volume

from aenv_cli.client import Client
from aenv_cli.errors import Conflict
from tests.cluster.harness import API_KEY, patiently
from tests.support.sdks import eventually

pytestmark = pytest.mark.long


def test_every_node_leads_to_a_volumes_own(cluster, monkeypatch):
    home, *others = cluster.hosts
    name = home.remote.volumes.create("shared", kind="folder").name
    second = others[1].remote.volumes.create("second", kind="folder")
    for variable in ("E2B_API_URL", "E2B_VOLUME_API_URL", "E2B_SANDBOX_URL"):
        monkeypatch.setenv(variable, others[0].url)
    monkeypatch.setenv("E2B_API_KEY", API_KEY)
    volume = Volume.connect(home.remote.volumes.get(name).id)
    volume.write_file("/note", "from afar")

    by_sdk = Sandbox.create("tiny", volume_mounts={"/v": volume})
    assert by_sdk.files.read("/v/note", user="root") == "from afar"
    ours = others[1].remote.start("tiny", volumes={"/v": name})
    children = ours.fork(9)  # More than a small fork, which never leaves its parent's node.
    assert {cluster.owner(one) for one in (by_sdk.sandbox_id, *(one.id for one in children))} == {home}
    children[-1].exec("echo child >/v/note", check=True)
    assert volume.read_file("/note") == "child\n"
    with pytest.raises(Conflict, match="are on node"):
        home.remote.start("tiny", volumes={"/v": name, "/w": second})

    cluster.clear()
    others[0].remote.volumes.remove(second)
    assert Volume.destroy(volume.volume_id)
    for host in (home, others[1]):
        host.remote.collect()
        assert not any(host.home.folders.iterdir())


def test_a_sandbox_stays_with_its_folder_through_a_drain_and_a_failure(cluster, tmp_path):
    home, other, _ = cluster.hosts
    with Client("", home=home.home.root) as local:
        sandbox = other.remote.sandbox(local.start("tiny", timeout=0, volumes=[f"{tmp_path}:/work"]).id)
    assert cluster.owner(sandbox.id) is home
    (failure,) = home.remote.nodes.drain(home.id).failures
    assert "its shared folders are on this node" in str(failure)
    sandbox.exec("echo before >/work/log", check=True)
    patiently(home.remote.nodes.uncordon)

    sandbox.pause(sync=True)
    home.kill_host()
    eventually(lambda: patiently(sandbox.refresh).state == "crashed", 120)
    with pytest.raises(Conflict, match="which has its shared folders"):
        sandbox.resume()
    cluster.heal()
    eventually(lambda: patiently(sandbox.refresh).state == "paused")
    patiently(sandbox.resume)
    sandbox.exec("echo after >>/work/log", check=True)
    assert (tmp_path / "log").read_text() == "before\nafter\n"
