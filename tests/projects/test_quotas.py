"""No way to start or store something goes around a project's quotas."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_cli.client import ForkFailed
from aenv_cli.errors import AenvError, QuotaExceeded
from tests.support.oci import tar_of

MEGABYTES = random.Random(0).randbytes(3 << 20)


def fill_disk(sandbox) -> None:
    sandbox.exec("cat >/data; sync", input=MEGABYTES, check=True)


def used(team) -> dict[str, int]:
    return team.client.projects.list()[0].used


def test_running_sandboxes(operator, make_team):
    team, other = make_team(), make_team()
    operator.projects.set(team.name, quota={"sandboxes": 3})
    other.client.start("tiny")
    paused, parent = team.client.start("tiny"), team.client.start("tiny")
    paused.pause()
    with pytest.raises(ForkFailed, match="quota") as failure:
        parent.fork(5, partial=True)
    assert len(failure.value.started) == 2
    assert (used(team)["sandboxes"], used(team)["memory_mb"]) == (3, 3 * 256)

    for start in (lambda: team.client.start("tiny"), paused.resume, operator.sandbox(paused.id).resume):
        with pytest.raises(QuotaExceeded, match="quota of running sandboxes, 3") as refusal:
            start()
    assert f"aenv project set {team.name} --sandboxes" in refusal.value.hint
    assert team.api.post("/v2/sandboxes", json={"templateID": "tiny"}).status_code == 429
    assert team.api.post(f"/v2/sandboxes/{paused.id}/connect", json={}).status_code == 429
    assert len(team.client.sandboxes()) == 4 and paused.refresh().state == "paused"

    # A lower quota stops nothing, and a rollback takes no more than its sandbox had.
    operator.projects.set(team.name, quota={"sandboxes": 1})
    parent.rollback(parent.snapshot())
    operator.projects.set(team.name, quota={"sandboxes": 3})
    parent.remove()
    assert paused.resume().state == "running"


def test_a_networks_copy_fits_as_a_whole_or_not_at_all(operator, team):
    operator.projects.set(team.name, quota={"sandboxes": 5})
    networks = team.client.networks
    network = networks.create("pair")
    for name in ("app", "db"):
        team.client.start("tiny", name=name, network="pair")
    networks.fork(network)
    for copy in (lambda: networks.fork(network), lambda: networks.start(networks.snapshot(network))):
        with pytest.raises(AenvError, match="quota of running sandboxes"):
            copy()
    assert (len(team.client.sandboxes()), len(networks.list())) == (4, 2)


def test_starts_at_the_same_moment_take_no_more_than_the_quota(operator, team):
    operator.projects.set(team.name, quota={"sandboxes": 3})

    def start(_) -> int:
        return team.api.post("/v2/sandboxes", json={"templateID": "tiny"}).status_code

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(start, range(8))) == [201] * 3 + [429] * 5


def test_memory_counts_templates_boots_builds_and_graders(operator, team, tmp_path):
    operator.projects.set(team.name, quota={"memory_mb": 400})
    sandbox = team.client.start("tiny")
    (tmp_path / "Dockerfile").write_text("FROM tiny\nRUN true")
    for start in (
        lambda: team.client.start("tiny"),
        lambda: team.client.start("tiny", cold=True),
        lambda: team.client.start("tiny", memory_mb=1024),
        lambda: team.client.pull("tiny", name="large", memory_mb=1024),
        lambda: team.client.builds.wait(team.client.builds.start(tmp_path, "built").id),
        lambda: sandbox.grade(["true"]),
    ):
        with pytest.raises(QuotaExceeded, match="uses 256 of its 400 MiB"):
            start()
    # The template's boot in that size has given its place back by the time of the start.
    team.client.start("tiny", memory_mb=128)
    assert used(team)["memory_mb"] == 384


def fill_a_snapshot(team, folder):
    with team.client.start("tiny") as sandbox:
        fill_disk(sandbox)
        saved = sandbox.snapshot()
    return lambda: team.client.remove_snapshot(saved)


def fill_a_running_sandbox(team, folder):
    sandbox = team.client.start("tiny")
    fill_disk(sandbox)
    return sandbox.remove


def fill_a_paused_sandbox(team, folder):
    sandbox = team.client.start("tiny")
    fill_disk(sandbox)
    sandbox.pause()
    return sandbox.remove


def fill_a_block_volume(team, folder):
    folder.mkdir()
    (folder / "data").write_bytes(MEGABYTES)
    team.client.volumes.create("data", from_folder=folder, size_mb=16)
    return lambda: team.client.volumes.remove("data")


def fill_a_folder_volume(team, folder):
    made = team.api.post("/volumes", json={"name": "shared"}).json()
    token = {"Authorization": f"Bearer {made['token']}"}
    url = f"/volumecontent/{made['volumeID']}/file?path=/data"
    team.api.put(url, content=MEGABYTES, headers=token).raise_for_status()
    return lambda: team.client.volumes.remove("shared")


@pytest.mark.parametrize(
    "fill",
    [
        fill_a_snapshot,
        fill_a_running_sandbox,
        fill_a_paused_sandbox,
        fill_a_block_volume,
        fill_a_folder_volume,
    ],
)
def test_what_takes_disk_space(operator, make_team, tmp_path, fill):
    team, other = make_team(), make_team()
    free = fill(team, tmp_path / "files")
    assert operator.projects.set(team.name, quota={"disk_mb": 3}).used["disk_mb"] >= 3
    assert used(other)["disk_mb"] == 0
    with pytest.raises(QuotaExceeded, match="its quota is 3"):
        team.client.start("tiny")
    free()
    team.client.start("tiny")


def test_a_full_project_stores_nothing_more_but_keeps_what_it_has(operator, team):
    client = team.client
    sandbox, network = client.start("tiny"), client.networks.create("net")
    team.api.put("/aenv/v1/builds/context?key=" + "c" * 64, content=tar_of({"data": MEGABYTES}))
    operator.projects.set(team.name, quota={"disk_mb": 2})
    for store in (
        *(sandbox.fork, sandbox.snapshot),
        lambda: client.pull("tiny", name="again"),
        lambda: client.volumes.create("data"),
        lambda: client.networks.fork(network),
        lambda: client.networks.snapshot(network),
    ):
        with pytest.raises(QuotaExceeded):
            store()
    for path in (
        "/volumes",
        "/v3/templates",
        "/aenv/v1/builds",
        "/docker/build",
        "/docker/v1.44/volumes/create",
    ):
        assert team.api.post(path, json={"name": "new"}).status_code == 429, path
    sandbox.pause(), sandbox.resume()
    assert sandbox.exec(["echo", "on"]).text == "on\n"
