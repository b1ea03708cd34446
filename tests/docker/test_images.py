"""Pulling, loading, naming and removing images."""

import gzip
import lzma

import pytest
from docker.errors import APIError, ImageLoadError, ImageNotFound

from tests.docker.images import CONFIG, docker_save, layers, tar_of_folder
from tests.support.oci import push_to, tar_of, write_layout
from tests.support.servers import PASSWORD, USERNAME, registry_server

LOGIN = {"username": USERNAME, "password": PASSWORD}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_server(tmp_path_factory.mktemp("registry"), auth="basic") as registry:
        source = write_layout(tmp_path_factory.mktemp("layout"), layers(), CONFIG)
        for tag in ("v1", "same"):
            push_to(registry, source, f"team/app:{tag}")
        yield registry


@pytest.fixture(scope="module")
def repository(registry):
    return f"{registry.host}/team/app"


@pytest.fixture(scope="module")
def pulled(engine, repository):
    """The messages of the first pull."""
    return list(engine.api.pull(repository, "v1", auth_config=LOGIN, stream=True, decode=True))


@pytest.fixture
def imported(engine):
    """Makes images that cost no boot."""
    made = []

    def make(name="", *changes):
        answer = engine.api.import_image_from_data(tar_of({"a": b"a"}), name, changes=list(changes))
        made.append(engine.images.get(answer.split('"')[3]))
        return made[-1]

    yield make
    for image in made:
        if image.id in engine.api.images(quiet=True):
            image.remove(force=True)


def test_a_pull_shows_its_progress_and_keeps_the_settings(engine, repository, pulled):
    statuses = [message["status"] for message in pulled]
    assert {"Downloading", "Extracting", "Pull complete"} <= set(statuses)
    assert statuses[-1] == f"Status: Downloaded newer image for {repository}:v1"
    image = engine.images.get(f"{repository}:v1")
    assert {key: image.attrs["Config"][key] for key in CONFIG} == CONFIG
    assert image.attrs["RepoDigests"] == [f"{repository}@{statuses[-2].removeprefix('Digest: ')}"]
    assert image.attrs["Size"] > 100_000


def test_every_name_of_an_image_gives_one_id(engine, client, repository, pulled):
    image = engine.images.get(f"{repository}:v1")
    digest = image.attrs["RepoDigests"][0]
    for name in (f"{repository}:v1", f"{repository}:same", digest):
        assert engine.images.pull(name, auth_config=LOGIN).id == image.id
    image.tag("spelt")
    names = ("spelt", "spelt:latest", "docker.io/library/spelt", "index.docker.io/library/spelt:latest")
    for name in (*names, image.id, image.id[7:], image.short_id, image.id[7:37], digest):
        assert engine.images.get(name).id == image.id
    with client.start("spelt") as sandbox:
        assert sandbox.files.read("/note") == b"pulled\n"


def test_a_registry_is_asked_for_a_digest_and_platforms(engine, repository, pulled):
    found = engine.images.get_registry_data(f"{repository}:v1", auth_config=LOGIN)
    assert engine.images.get(f"{repository}:v1").attrs["RepoDigests"] == [f"{repository}@{found.id}"]
    assert found.attrs["Platforms"] == [{"os": "linux", "architecture": "amd64"}]


def test_a_missing_image_is_dockers_404(engine, repository):
    with pytest.raises(ImageNotFound, match="No such image: nothing:latest"):
        engine.images.get("nothing")
    with pytest.raises(ImageNotFound, match=f"manifest for {repository}:absent not found"):
        engine.images.pull(repository, "absent", auth_config=LOGIN)
    with pytest.raises(ImageNotFound, match=f"pull access denied for {repository}, "):
        engine.images.pull(repository, "v1")


def test_the_command_line_logs_in_and_pulls(docker, registry, repository, pulled):
    login = ("login", registry.host, "-u", USERNAME, "--password-stdin")
    assert "refuses the login" in docker(*login, input="wrong", check=False).stderr
    assert "Login Succeeded" in docker.out(*login, input=PASSWORD)
    assert f"Image is up to date for {repository}:v1" in docker.out("pull", f"{repository}:v1")
    assert "v1" in docker.out("images", repository, "--format", "{{.Tag}}").split()
    docker("logout", registry.host)


def test_a_name_that_aenv_gave_is_latest_unless_that_would_mislead(
    engine, node, imported, repository, pulled
):
    assert "tiny:latest" in engine.images.get("tiny:latest").tags
    node.aenv("login", repository.partition("/")[0], "-u", USERNAME, "--password-stdin", input=PASSWORD)
    try:
        node.client.pull(f"{repository}:v1")
    finally:
        node.aenv("logout", repository.partition("/")[0])
    assert "app:default" in engine.images.get("app").tags
    with pytest.raises(ImageNotFound):
        engine.images.get("app:latest")
    assert imported("app").id == engine.images.get("app").id


def test_lists_are_filtered(engine, imported):
    first, second, nameless = (
        imported("list/one:a", "LABEL n=1"),
        imported("list/two", "LABEL n=2"),
        imported(),
    )
    first.tag("elsewhere")

    def listed(**filters):
        return [image["Id"] for image in engine.api.images(filters=filters)]

    assert listed(reference="list/*") == [second.id, first.id]
    assert engine.api.images("list/one")[0]["RepoTags"] == ["list/one:a"]
    assert listed(label="n=2") == [second.id]
    assert listed(since=first.id, before=nameless.id) == [second.id]
    assert listed(dangling=True, since=first.id) == [nameless.id]
    with pytest.raises(APIError, match="invalid filter 'colour'"):
        listed(colour="red")


def test_removing_untags_until_the_last_name(engine, imported):
    image = imported("gone:1")
    image.tag("other", "2")
    with pytest.raises(APIError, match=r"must be forced.*multiple repositories") as refusal:
        engine.api.remove_image(image.id)
    assert refusal.value.status_code == 409
    assert engine.api.remove_image("docker.io/library/gone:1") == [{"Untagged": "gone:1"}]
    assert engine.api.remove_image("other:2") == [{"Untagged": "other:2"}, {"Deleted": image.id}]
    with pytest.raises(ImageNotFound):
        engine.api.remove_image(image.id)


def test_an_image_that_loses_its_tag_stays_until_a_prune(engine, imported):
    old, new = imported("moved", "LABEL prune=me"), imported("moved", "LABEL prune=me")
    assert engine.images.get(old.id).tags == []
    assert engine.images.prune({"label": "prune=me"})["ImagesDeleted"] == [{"Deleted": old.id}]
    everything = engine.images.prune({"label": "prune=me", "dangling": False})
    assert everything["ImagesDeleted"] == [{"Untagged": "moved:latest"}, {"Deleted": new.id}]


def test_a_snapshot_is_an_image_that_no_prune_takes(engine, client):
    with client.start("tiny") as sandbox:
        snapshot = sandbox.snapshot()
    image = engine.images.get(snapshot.id)
    assert [entry["Id"] for entry in image.history()] == [image.id, engine.images.get("tiny").id]
    engine.images.prune()
    assert engine.api.remove_image(image.id) == [{"Deleted": image.id}]


def test_an_archive_loads_under_its_tags_and_keeps_its_id(engine, docker):
    archive = docker_save((["loaded:1", "docker.io/me/loaded:latest"], layers(b"loaded\n"), CONFIG))
    said = docker.out("load", input=gzip.compress(archive, 1)).decode()
    assert said.splitlines() == ["Loaded image: loaded:1", "Loaded image: me/loaded:latest"]
    image = engine.images.get("loaded:1")
    assert {one.id for one in engine.images.load(archive)} == {image.id}
    assert image.labels == CONFIG["Labels"]


@pytest.mark.long
def test_layouts_and_archives_of_several_images_load(engine, client, tmp_path):
    write_layout(tmp_path, layers(b"layout\n"), tag="me/layout:3")
    assert engine.images.load(lzma.compress(tar_of_folder(tmp_path), preset=0))[0].tags == ["me/layout:3"]
    images = engine.images.load(docker_save(([], layers(b"one"), {}), ([], layers(b"two"), {})))
    for name, note in (("me/layout:3", b"layout\n"), (images[0].id, b"one"), (images[1].id, b"two")):
        with client.start(name) as sandbox:
            assert sandbox.files.read("/note") == note


@pytest.mark.parametrize(
    ("archive", "said"),
    [(b"no tar" * 200, "is no whole tar"), (tar_of({"../../escape": b"x"}), "has no manifest.json")],
    ids=["no tar", "no image"],
)
def test_a_bad_archive_is_the_loads_error(engine, node, archive, said):
    with pytest.raises(ImageLoadError, match=f"the archive {said}"):
        engine.images.load(archive)
    assert not list((node.home.root / "uploads").iterdir())


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/images/create?fromImage=busybox", 501, "all of a repository's tags"),
        ("/images/create?fromImage=Upper&tag=1", 400, "invalid image reference"),
        ("/images/create?fromImage=busybox&tag=1&platform=linux/s390x", 400, "not linux/s390x"),
        ("/images/create?fromSrc=http://127.0.0.1:9/a.tar", 501, "from a URL"),
        ("/images/create?fromSrc=-&changes=RUN+true", 400, "run is not a valid change"),
        ("/images/tiny/tag?repo=sha256&tag=abc", 400, "invalid tag"),
        ("/images/tiny/push", 501, "docker push"),
    ],
)
def test_bad_requests_are_refused_by_name(http, node, path, status, said):
    response = http.post(path)
    assert (response.status_code, said in response.json()["message"]) == (status, True), response.text
    assert not list((node.home.root / "uploads").iterdir())


def test_a_commit_has_the_containers_files_and_settings(engine, image):
    made = engine.containers.create(image, ["touch", "/made"], environment={"A": "1"}, labels={"of": "mine"})
    made.start()
    made.wait()
    changes = ["ENV B=$A$A", "WORKDIR /tmp", "EXPOSE 53/udp"]
    committed = made.commit(
        "committed", message="why", author="me", changes=changes, conf={"Cmd": ["ls", "/made"]}
    )
    made.remove()
    facts, config = committed.attrs, committed.attrs["Config"]
    assert (facts["Comment"], facts["Author"], facts["Parent"]) == ("why", "me", engine.images.get(image).id)
    assert {"A=1", "B=11"} <= set(config["Env"])
    assert (config["Labels"], config["WorkingDir"]) == ({"of": "mine"}, "/tmp")
    assert config["ExposedPorts"] == {"53/udp": {}}
    assert engine.containers.run("committed", remove=True) == b"/made\n"


def test_a_container_holds_its_image_back(engine, repository, pulled):
    image = engine.images.get(f"{repository}:v1")
    made = engine.containers.create(image.id, ["sleep", "600"], stop_signal="SIGKILL")
    pruned = engine.images.prune({"label": "suite=images", "dangling": False})["ImagesDeleted"]
    assert {"Deleted": image.id} not in (pruned or ())
    with pytest.raises(APIError, match="must be forced"):
        image.remove()
    made.start()
    with pytest.raises(APIError, match=f"cannot be forced.*running container {made.short_id}"):
        image.remove(force=True)
    *others, last = engine.images.get(image.id).tags
    for name in (*others, *image.attrs["RepoDigests"]):
        engine.api.remove_image(name)
    with pytest.raises(APIError, match=f"must force.*container {made.short_id} is using"):
        engine.api.remove_image(last)
    assert engine.api.remove_image(last, force=True) == [{"Untagged": last}]
    made.stop()
    assert engine.api.remove_image(image.id, force=True) == [{"Deleted": image.id}]
    made.start()
    assert made.exec_run("cat /note").output == b"pulled\n"
    made.remove(force=True)
