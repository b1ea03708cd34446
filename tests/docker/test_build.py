"""`docker build`, Compose's builds and docker-py's."""

import io
import shlex

import pytest
from docker.errors import BuildError

from tests.build.helpers import write_files

DOCKERFILE = """\ufeffARG BASE
FROM ${BASE} AS wanted\r
ARG WORD=default
COPY . /context/
RUN echo "$WORD" | tee /word
HEALTHCHECK --interval=1m30s --timeout=0.5s --retries=4 CMD true
CMD ["cat", "/word"]

FROM wanted
RUN false
"""
OPTIONS = {"dockerfile": "ci/Build", "target": "wanted", "labels": {"by": "me"}}
ARGUMENTS = {"BASE": "tiny:latest", "WORD": "given"}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    files = {
        "ci/Build": DOCKERFILE,
        ".dockerignore": "ci/Build\n.dockerignore\n*.log\n",
        "a.log": "",
        "kept": "",
    }
    return write_files(tmp_path_factory.mktemp("context"), files)


@pytest.fixture(scope="module")
def built(engine, context):
    image, log = engine.images.build(path=str(context), tag="built", buildargs=ARGUMENTS, **OPTIONS)
    return image, list(log)


def test_a_build_streams_the_classic_builders_lines(built):
    image, log = built
    lines = [message["stream"] for message in log if "stream" in message]
    assert {"Step 1/6 : FROM tiny:latest\n", "given\n"} <= set(lines)
    assert lines[-2:] == [f"Successfully built {image.id[7:19]}\n", "Successfully tagged built:latest\n"]
    assert {"aux": {"ID": image.id}} in log


def test_aenv_starts_what_docker_built(client, built):
    config = built[0].attrs["Config"]
    assert config["Labels"] == {"by": "me"}
    schedule = {"Interval": 90 * 10**9, "Timeout": 5 * 10**8, "Retries": 4}
    assert config["Healthcheck"] == {"Test": ["CMD-SHELL", "true"], **schedule}
    with client.start("built") as sandbox:
        assert sandbox.exec("cat /word; find /context -type f").stdout == b"given\n/context/kept\n"


def test_the_same_build_is_the_same_image(docker, engine, context, built, tmp_path):
    options = [
        "-f",
        context / "ci/Build",
        "--target",
        "wanted",
        "--label",
        "by=me",
        "--platform",
        "linux/amd64",
    ]
    options += [f"--build-arg={name}={value}" for name, value in ARGUMENTS.items()]
    log = docker.out("build", *options, "-t", "a:1", "-t", "b", "--iidfile", tmp_path / "id", context)
    assert log.count("Using cache") == 2
    assert (tmp_path / "id").read_text() == docker.out("build", "-q", *options, context) == built[0].id
    assert engine.images.get("b").tags == ["a:1", "b:latest", "built:latest"]


@pytest.mark.long
def test_compose_builds(docker, engine, built, tmp_path):
    files = {"compose.yaml": "name: shop\nservices: {web: {build: .}}", "Dockerfile": "FROM built\nENV A=1"}
    docker("compose", "build", cwd=write_files(tmp_path, files))
    image = engine.images.get("shop-web")
    assert "A=1" in image.attrs["Config"]["Env"]
    assert image.attrs["Parent"] == built[0].id


@pytest.mark.long
def test_a_failed_step_is_the_builds_error_and_leaves_no_image(docker, engine, node):
    before, text = engine.api.images(quiet=True), "FROM tiny\nRUN echo why; exit 3"
    with pytest.raises(BuildError, match="'/bin/sh -c echo why; exit 3' returned a non-zero code: 3"):
        engine.images.build(fileobj=io.BytesIO(text.encode()), tag="failed")
    done = docker("build", "-", input=text, check=False)
    assert (done.returncode, "line 2: RUN echo why; exit 3: exit status 3: why" in done.stdout) == (3, True)
    assert engine.api.images(quiet=True) == before
    assert not list((node.home.root / "uploads").iterdir())


@pytest.mark.parametrize(
    ("query", "status", "said"),
    [
        ("memory=1000000", 501, "--memory"),
        ("extrahosts=a:127.0.0.1", 501, "--add-host"),
        ("networkmode=host", 501, "--network host"),
        ("version=2", 501, "BuildKit"),
        ("platform=linux/s390x", 400, "not linux/s390x"),
        ("buildargs=[1]", 400, "buildargs"),
        ("t=Upper", 400, "invalid image reference"),
        ("dockerfile=first&dockerfile=second", 400, "Cannot locate specified Dockerfile: first"),
        ("dockerfile=../absent", 400, "Cannot locate specified Dockerfile: ../absent"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_by_name(http, query, status, said):
    response = http.post(f"/build?{query}", content=bytes(1024))
    assert (response.status_code, said in response.json()["message"]) == (status, True), response.text


@pytest.mark.long
def test_buildx_is_answered_by_the_classic_builder(docker, engine, node, built, tmp_path):
    def exported(*options, env):
        lines = node.out("docker-env", *options, env=env).splitlines()
        return dict(shlex.split(line)[1].split("=", 1) for line in lines if line.startswith("export"))

    env = exported("--buildx", env=docker.env)
    assert exported("--buildx", env=env) == env
    assert exported("--unset", env=env) == {"DOCKER_CONFIG": docker.env["DOCKER_CONFIG"]}
    assert "Compose" in docker.out("compose", "version", env=env)
    context = write_files(tmp_path, {"Dockerfile": "FROM built\nENV A=1"})
    options = (
        "--platform=linux/amd64",
        "--tag=x:1",
        "--progress=plain",
        "--load",
        "--output=type=docker,name=x:2",
    )
    docker("buildx", "build", *options, context, env=env)
    assert {"x:1", "x:2"} <= set(engine.images.get("x:1").tags)
    for refused in ("--push", "--output=type=local,dest=out"):
        assert refused[:8] in docker("buildx", "build", refused, context, env=env, check=False).stderr
