"""Which platform a name gives, through each client. The stand-in runs either at no cost."""

import asyncio
import json

import docker.errors
import pytest

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.client import AsyncClient
from aenv_cli.errors import Incompatible, InvalidInput, Unsupported
from tests.platforms.conftest import FOREIGN
from tests.support.docker import SMALL_CONTAINERS, engine_of
from tests.support.node import STAND_IN, scratch_node
from tests.support.oci import push_to, skopeo
from tests.support.servers import registry_server
from tests.upgrade.release import Installation

OWN, OTHER = HOST.platform, FOREIGN.platform


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_server(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("names") / "home", STAND_IN | SMALL_CONTAINERS) as node:
        yield node
        assert "Traceback" not in node.log()


@pytest.fixture
def image(registry, both, request):
    return push_to(registry, both, f"{request.node.originalname[5:25].strip('_')}:1")


def started_as(node, target: str, **options) -> tuple[str, bool]:
    """Return the sandbox's architecture, and whether its start warned."""
    with node.client.start(target, **options) as sandbox:
        warned, facts = bool(sandbox.info.warnings), node.client.inspect(sandbox.id)
    assert facts["config"]["labels"].get("for", facts["architecture"]) == facts["architecture"]
    return facts["architecture"], warned


def test_a_reference_has_a_copy_for_each_platform(node, image, both):
    for source in (image, both, "tiny"):
        for platform, expected in 2 * [(OTHER, FOREIGN), ("", HOST), (OWN, HOST)]:
            assert started_as(node, source, platform=platform) == (expected, False)
        assert started_as(node, source, platform=OTHER, cold=True) == (FOREIGN, False)
        assert started_as(node, source, cold=True) == (HOST, False)


def test_pulls_of_both_keep_their_names_apart(node, image):
    (name,) = node.client.pull(image).names
    with pytest.raises(Incompatible, match=f"template {name} is for {OWN}, not {OTHER}") as caught:
        node.client.start(name, platform=OTHER)
    assert f"aenv pull --platform {OTHER} {image}" in caught.value.hint
    assert f"aenv start {name}-{FOREIGN}" in node.aenv("pull", "--platform", OTHER, image).stderr
    assert node.client.snapshot(f"{name}-{FOREIGN}").platform == OTHER
    assert started_as(node, name) == (HOST, False)
    assert started_as(node, name, platform=OTHER) == (FOREIGN, False)
    assert started_as(node, name, platform=OTHER, cold=True) == (FOREIGN, False)
    assert started_as(node, f"{name}-{FOREIGN}") == started_as(node, "") == (FOREIGN, True)


def test_an_image_of_one_platform_is_not_taken_for_the_other(node, both):
    only = both.replace(":both", ":foreign")
    with pytest.raises(Unsupported, match=f"built for {OTHER}, not {OWN}") as caught:
        node.client.start(only)
    assert f"--platform {OTHER}" in caught.value.hint
    with pytest.raises(InvalidInput, match="not linux/s390x"):
        node.client.start(only, platform="linux/s390x")

    async def start() -> str:
        async with AsyncClient("", home=node.home.root) as client:
            return (await client.pull(only, name="only", platform=FOREIGN.traits.machine.upper())).platform

    assert asyncio.run(start()) == OTHER


def test_memory_is_not_restored_on_the_other_architecture(node, tmp_path):
    with node.client.start("tiny", platform=OTHER) as foreign, node.client.start("tiny") as native:
        saved = foreign.snapshot()
        node.client.push(saved, url := f"file://{tmp_path}/store/saved")
        refusal = f"cannot restore .* as {OWN}: it was saved on {OTHER}"
        for target in (saved.id, url):
            for cold in (False, True):
                with pytest.raises(Incompatible, match=refusal):
                    node.client.start(target, platform=OWN, cold=cold)
        with pytest.raises(Incompatible, match=refusal):
            node.client.pull(url, platform=OWN)
        with pytest.raises(Incompatible, match=f"in a sandbox of {OWN}: it was saved on {OTHER}"):
            native.rollback(saved)
        assert native.exec(["echo", "alive"]).text == "alive\n"
        assert started_as(node, url) == (FOREIGN, False)


def test_the_first_release_refuses_what_it_would_take_for_x86(node, tmp_path):
    for one in Architecture:
        with node.client.start("tiny", platform=one.platform) as sandbox:
            node.client.push(sandbox.snapshot(), f"file://{tmp_path}/store/{one}", prefetch=False)
    with scratch_node(tmp_path / "old") as old:
        old.use(Installation(tmp_path / "release").aenv)
        old.aenv("pull", f"file://{tmp_path}/store/amd64")
        refused = old.aenv("pull", f"file://{tmp_path}/store/arm64", check=False)
        old.aenv("daemon", "stop")
    assert refused.returncode
    assert "format version 2" in refused.stderr


def test_a_pushed_image_names_its_platform(node, registry):
    with node.client.start("tiny", platform=OTHER) as sandbox:
        node.client.push(sandbox.snapshot(), pushed := f"{registry.host}/pushed:1")
    config = json.loads(skopeo("inspect", "--config", "--tls-verify=false", f"docker://{pushed}"))
    assert config["architecture"] == FOREIGN


def test_builds_follow_the_platform(node, both, tmp_path):
    def build(text: str, **options) -> dict:
        (tmp_path / "Dockerfile").write_text(f"{text}\nARG TARGETPLATFORM\nLABEL target=$TARGETPLATFORM\n")
        facts = node.client.inspect(
            node.client.builds.wait(node.client.builds.start(tmp_path, "b", **options)).id
        )
        return facts["config"]["labels"] | {"is": facts["architecture"]}

    assert build(f"FROM {both}") == {"for": HOST, "is": HOST, "target": OWN}
    assert build(f"FROM --platform={OTHER} {both}") == {"for": FOREIGN, "is": FOREIGN, "target": OWN}
    assert build("FROM scratch", platform=OTHER) == {"is": FOREIGN, "target": OTHER}
    assert build("FROM tiny", platform=OTHER) == {"is": FOREIGN, "target": OTHER}
    with pytest.raises(Incompatible, match=f"template b is for {OTHER}, not {OWN}"):
        build("FROM b")


def test_dockers_clients_pull_run_and_build_either(node, image, tmp_path):
    with engine_of(node) as engine:

        def created_as(name: str, **options) -> tuple[str, bool]:
            created = engine.api.create_container(name, "true", **options)
            facts = node.client.inspect(created["Id"])
            engine.api.remove_container(created["Id"])
            return facts["architecture"], bool(created["Warnings"])

        foreign = engine.images.pull(image, platform=OTHER)
        assert foreign.attrs["Architecture"] == FOREIGN
        assert created_as(image, platform=OTHER) == (FOREIGN, False)
        assert created_as(image) == (FOREIGN, True)
        with pytest.raises(docker.errors.ImageNotFound, match="does not match the specified platform"):
            created_as(image, platform=OWN)  # At which `docker run` pulls.
        assert engine.images.pull(image).attrs["Architecture"] == HOST
        assert created_as(image) == (HOST, False)
        assert created_as("tiny", platform=OTHER) == (FOREIGN, False)

        (tmp_path / "Dockerfile").write_text(f"FROM {image}\nLABEL built=yes\n")
        built, _ = engine.images.build(path=str(tmp_path), platform=OTHER)
        assert (built.attrs["Architecture"], built.labels["for"]) == (FOREIGN, FOREIGN)
        assert engine.images.pull(image, platform=OTHER).id == foreign.id


def test_a_loaded_image_keeps_its_platform(node, both, tmp_path):
    skopeo("copy", both.replace(":both", ":foreign"), f"docker-archive:{tmp_path}/saved.tar:loaded:1")
    with engine_of(node) as engine:
        (loaded,) = engine.images.load((tmp_path / "saved.tar").read_bytes())
    assert loaded.attrs["Architecture"] == FOREIGN
