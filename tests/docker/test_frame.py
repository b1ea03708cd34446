"""What every route of the Engine API shares."""

import stat
from datetime import UTC, datetime, timedelta

import pytest

from aenv_cli.errors import InvalidInput
from aenv_cli.server.docker.parameters import Filters, parse_time
from aenv_cli.server.docker.routing import Body


def test_only_the_owner_can_open_the_socket(node, engine):
    assert engine.ping()
    assert stat.S_IMODE(node.home.docker_socket.stat().st_mode) == 0o600


def test_the_command_line_agrees_on_a_version(docker):
    versions = docker.json("version")
    assert versions["Client"]["ApiVersion"] == versions["Server"]["ApiVersion"] == "1.44"
    assert versions["Server"]["Version"] == "25.0.0"
    info = docker("info")
    assert "Operating System: aenv" in info.stdout
    assert not info.stderr


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/v1.24/_ping", 200, "OK"),
        ("/v1.99/info", 400, "client version 1.99 is too new"),
        ("/v1.9/info", 400, "client version 1.9 is too old"),
        ("/v1.44/services", 501, "does not offer Swarm"),
        ("/containers/x/checkpoints", 501, "aenv snapshot create"),
        ("/containers/x/update", 501, "docker update"),
        ("/system/df", 501, "aenv df"),
        ("/containers/x/attach/ws", 501, "GET /containers/x/attach/ws"),
        ("/plugins", 501, "plug-ins"),
        ("/plugins/absent/json", 404, "'absent' not found"),
        ("/aenv/v1/node", 404, "page not found"),
    ],
)
def test_every_path_has_a_clear_answer(http, path, status, words):
    answer = http.get(path)
    assert (answer.status_code, answer.headers["api-version"]) == (status, "1.44")
    assert words in (answer.text if status == 200 else answer.json()["message"])


@pytest.mark.parametrize(
    ("filters", "passes"),
    [
        ("", True),
        ('{"label": ["a", "b=2=3"]}', True),
        ('{"label": {"a": true, "b=2": true}}', False),
        ('{"label": ["a="]}', False),
        ('{"label!": ["a=1"]}', False),
        ('{"label!": ["a=2"], "label": null}', True),
    ],
)
def test_filters_match_labels(filters, passes):
    assert Filters(filters).passes_labels({"a": "1", "b": "2=3"}) is passes


def test_bad_filters_are_refused():
    for text in ("[]", '{"label": 1}', "{"):
        with pytest.raises(InvalidInput, match="invalid filter"):
            Filters(text)
    with pytest.raises(InvalidInput, match="invalid filter 'colour'"):
        Filters('{"colour": ["red"]}').allow("label")
    with pytest.raises(InvalidInput, match="dangling=maybe"):
        Filters('{"dangling": ["maybe"]}').flag("dangling")


def test_times_are_read_in_each_form():
    moment = datetime(2023, 11, 14, 22, 13, 20, 500000, UTC)
    assert parse_time("1700000000.500000000") == parse_time("2023-11-14T23:13:20.5+01:00") == moment
    assert parse_time("") is parse_time("0") is None
    ago = datetime.now(UTC) - parse_time("1h30m500ms")
    assert timedelta(minutes=90) < ago < timedelta(minutes=91)
    for text in ("yesterday", "9" * 30, "-1"):
        with pytest.raises(InvalidInput, match="is not a time"):
            parse_time(text)


def test_a_body_is_read_as_go_reads_it():
    class Options(Body):
        working_dir: str = "/"
        env: list[str] = []

    options = Options.model_validate({"workingdir": "/app", "Env": None, "Other": 1})
    assert (options.working_dir, options.env, options.model_extra) == ("/app", [], {"Other": 1})


def test_info_counts_containers_and_images(engine, container):
    info, listed = engine.info(), engine.containers.list(all=True)
    assert (info["Containers"], info["Images"]) == (len(listed), len(engine.images.list(all=True)))
    assert info["ContainersRunning"] == len(engine.containers.list()) > 0
