"""Volumes, bind mounts and tmpfs, through Docker's real clients."""

import pytest
from docker.errors import APIError, NotFound

from aenv_cli.errors import InvalidInput
from aenv_cli.server.docker.containers.mount_options import anonymous_mounts, asked_mounts, tmpfs_of
from aenv_cli.server.docker.containers.request import HostConfig


@pytest.fixture
def no_volume_is_left(engine):
    yield
    assert engine.volumes.list() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("data:/srv/", ("volume", "data", "/srv", False)),
        ("/a b:/srv:ro,Z", ("bind", "/a b", "/srv", True)),
        ("//srv", ("volume", "", "/srv", False)),
    ],
)
def test_a_volume_flag_is_read_as_in_docker(text, expected):
    (spec,) = asked_mounts(HostConfig(binds=[text]))
    assert (spec.type, spec.source, spec.target, spec.read_only) == expected


@pytest.mark.parametrize(
    ("host", "said"),
    [
        ({"Binds": ["data:relative"]}, "must be absolute"),
        ({"Binds": ["a:/b:c:d"]}, "invalid volume specification"),
        ({"Binds": ["/a:/b:fast"]}, "invalid mode: fast"),
        ({"Binds": ["/a:/b:rshared"]}, "cannot honour rshared"),
        ({"Binds": ["a:/b"], "Tmpfs": {"/b/": ""}}, "Duplicate mount point: /b"),
        ({"Mounts": [{"Type": "bind", "Source": "a", "Target": "/b"}]}, "must be absolute"),
        (
            {"Mounts": [{"Type": "bind", "Target": "/b", "BindOptions": {"NonRecursive": True}}]},
            "NonRecursive",
        ),
    ],
)
def test_a_mount_that_cannot_be_is_refused(host, said):
    with pytest.raises(InvalidInput, match=said):
        asked_mounts(HostConfig.model_validate(host))


def test_tmpfs_mounts_join_the_flags_and_only_unmounted_paths_get_anonymous_volumes():
    mount = {"Type": "tmpfs", "Target": "/b", "TmpfsOptions": {"SizeBytes": 4096, "Mode": 0o1770}}
    host = HostConfig.model_validate({"Tmpfs": {"/a": "exec"}, "Mounts": [mount]})
    assert tmpfs_of(host, asked_mounts(host)) == {"/a": "exec", "/b": "size=4096,mode=1770"}
    assert [spec.target for spec in anonymous_mounts(["/a/", "/c"], ["/a"])] == ["/c"]


def test_a_named_volume_begins_as_the_images_folder_and_outlives_its_containers(docker, no_volume_is_left):
    docker("run", "--rm", "-v", "kept:/etc", "tiny", "sh", "-c", "echo first > /etc/note")
    seen = docker.out(
        "run", "--rm", "--mount", "src=kept,dst=/v,ro", "tiny", "sh", "-c", "ls /v; cat /v/note"
    )
    assert {"passwd", "note", "first"} <= set(seen.split())
    assert docker.out("volume", "ls", "-q", "--filter", "dangling=true") == "kept"
    assert "Total" in docker.out("volume", "prune", "-f")
    assert docker.out("volume", "rm", "kept") == "kept"


def test_an_anonymous_volume_goes_with_rm_v_or_with_rm_at_the_exit(docker, engine, no_volume_is_left):
    docker("run", "--rm", "-v", "/scratch", "tiny", "touch", "/scratch/a")
    assert engine.volumes.list() == []
    for flags, left in ((["-v"], 0), ([], 1)):
        container = docker.out("create", "-v", "/scratch", "tiny", "true")
        (mount,) = docker.json("container", "inspect", container)["Mounts"]
        assert (mount["Type"], mount["Destination"], len(mount["Name"])) == ("volume", "/scratch", 64)
        assert docker.out("ps", "-aq", "--no-trunc", "--filter", f"volume={mount['Name']}") == container
        assert "is in use" in docker("volume", "rm", "-f", mount["Name"], check=False).stderr
        docker("rm", *flags, container)
        assert len(engine.volumes.list()) == left
    docker("rm", "-v", docker.out("create", "-v", f"{mount['Name']}:/by-name", "tiny", "true"))
    assert engine.volumes.prune()["VolumesDeleted"] == [mount["Name"]]


def test_a_container_that_is_refused_leaves_no_volume(engine, image, no_volume_is_left):
    with pytest.raises(APIError, match="nothing can be mounted"):
        engine.containers.create(image, "true", volumes=["/good", "/proc/bad"])
    with pytest.raises(APIError, match="for a folder of the host, use a bind mount"):
        engine.volumes.create("nfs", driver_opts={"type": "nfs"})
    with pytest.raises(NotFound, match="no such volume"):
        engine.volumes.get("nfs")


def test_two_containers_write_to_one_volume_that_was_empty(docker, no_volume_is_left):
    first = docker.out("create", "-v", "both:/v", "tiny", "sleep", "86400")
    second = docker("create", "--volumes-from", first, "tiny", "sleep", "86400")
    assert "both, so it is now a shared folder" in second.stderr
    both = (first, second.stdout.strip())
    try:
        docker("start", *both)
        for container, word in zip(both, ("one", "two"), strict=True):
            docker("exec", container, "sh", "-c", f"echo {word} > /v/{word}")
        assert docker.out("exec", first, "cat", "/v/one", "/v/two").split() == ["one", "two"]
    finally:
        docker("rm", "-f", *both)
        docker("volume", "rm", "both")


def test_binds_show_the_hosts_files_both_ways(docker, tmp_path):
    (tmp_path / "settings").write_text("read me")
    mounts = ("-v", f"{tmp_path}/new/logs:/logs", "-v", f"{tmp_path}/settings:/etc/settings:ro")
    script = "cp /etc/settings /logs/copy && ! echo x 2>/dev/null > /etc/settings && grep /fast /proc/mounts"
    said = docker.out("run", "--rm", *mounts, "--mount", "type=tmpfs,dst=/fast", "tiny", "sh", "-c", script)
    assert ((tmp_path / "new/logs/copy").read_text(), said.split()[2]) == ("read me", "tmpfs")
    missing = docker("run", "--rm", "--mount", f"type=bind,src={tmp_path}/absent,dst=/x", "tiny", check=False)
    assert (missing.returncode, "bind source path does not exist" in missing.stderr) == (125, True)
