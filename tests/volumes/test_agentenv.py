"""The commands and requests of AgentENV's page on volumes, in a real shell, with a registry of our own."""

import json
import shlex
import subprocess

import pytest

from tests.support.guests import sh
from tests.support.oci import push_to, tar_of, write_layout
from tests.support.servers import registry_server
from tests.volumes.helpers import names

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def image(tmp_path_factory, shared_node):
    folder = tmp_path_factory.mktemp("models")
    shared_node.aenv("pull", "tiny", "--name", "ubuntu")
    with registry_server(folder / "registry") as registry:
        source = write_layout(folder / "image", [tar_of({"weights": b"model\n"})])
        yield push_to(registry, source, "team/models:latest")


@pytest.fixture
def shell(node):
    def run(script: str, typed: str = "") -> str:
        script = f'aenv() {{ {shlex.join(node.command)} "$@"; }}\n{script}'
        env = node.environ(node.served.aenv_env)
        done = subprocess.run(["bash", "-ec", script], env=env, input=typed, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def remove_sandboxes(client) -> None:
    for info in client.sandboxes():
        client.sandbox(info.id).remove()


def test_the_commands(shell, client, image):
    shell("aenv volume create workspace --mode exclusive --size-mb 65536")
    shell("aenv start ubuntu --volume /workspace=workspace", "echo typed >/workspace/a; exit\n")
    remove_sandboxes(client)
    shell(f"aenv volume create models-base --mode ro --image {image}")
    both = "aenv start ubuntu --volume /workspace=workspace --volume /models=models-base"
    assert shell(both, "cat /workspace/a /models/weights; exit\n").split()[-2:] == ["typed", "model"]

    shell(r"""
        aenv volume create dataset-seed --mode exclusive
        SANDBOX_ID=$(aenv start ubuntu -d --volume /data=dataset-seed)
        aenv exec "$SANDBOX_ID" sh -lc 'printf "%s\n" training-data > /data/input.txt'
        aenv delete "$SANDBOX_ID"
        aenv volume create dataset-base --mode ro --from-volume dataset-seed
        aenv volume create job-42-data --mode exclusive --from-volume dataset-base
    """)
    assert "training-data" in shell(
        "aenv start ubuntu --volume /data=job-42-data", "cat /data/input.txt; exit\n"
    )

    readers = shell("""
        SANDBOX_A=$(aenv start ubuntu -d --volume /models=models-base)
        SANDBOX_B=$(aenv start ubuntu -d --volume /models=models-base)
        echo $SANDBOX_A $SANDBOX_B
    """).split()
    script = "cat /models/weights; touch /models/new 2>/dev/null || echo refused"
    assert [sh(client.sandbox(one), script) for one in readers] == ["model\nrefused"] * 2

    assert "job-42-data" in shell("aenv volume list")
    shown = json.loads(shell("aenv volume inspect job-42-data"))
    assert (shown["status"], shown["mode"], shown["sizeMB"]) == ("ready", "exclusive", 65536)
    assert "is in use" in shell("! aenv volume delete job-42-data 2>&1")
    remove_sandboxes(client)
    shell("aenv volume delete job-42-data")
    assert "job-42-data" not in names(client)


def test_the_requests(shell, client, image):
    def curl(path: str, body: dict | None = None):
        post = (
            f"-X POST -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}" if body else ""
        )
        return json.loads(
            shell(f'curl -fsS --noproxy "*" {post} "$AENV_URL{path}" -H "X-API-Key: $AENV_API_KEY"')
        )

    curl("/volumes", {"name": "dataset-base", "sizeMB": 65536, "mode": "ro", "image": image})
    fork = {"name": "job-42-data", "sizeMB": 65536, "mode": "exclusive", "fromVolume": "dataset-base"}
    made = curl("/volumes", fork)
    started = curl("/sandboxes", {"templateID": "ubuntu", "volumeMounts": {"/workspace/data": "job-42-data"}})
    script = "cd /workspace/data; echo more >>weights; cat weights"
    assert sh(client.sandbox(started["sandboxID"]), script) == "model\nmore"
    assert [one["name"] for one in curl("/volumes")] == ["dataset-base", "job-42-data"]
    assert curl("/volumes/job-42-data")["volumeID"] == made["volumeID"]
