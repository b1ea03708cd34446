"""What a request's options become. No guest runs here."""

import re
from pathlib import Path

import pytest

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.machine.guest import DEFAULT_PATH
from aenv_cli.runtime.records import HealthCheck
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.guest_options import guest_settings
from aenv_cli.server.docker.containers.merging import main_spec, merged
from aenv_cli.server.docker.containers.request import Config, HostConfig

DOCS = Path(__file__).parents[2] / "docs/docker-options.md"
IMAGE = {
    "Entrypoint": ["entry"],
    "Cmd": ["cmd"],
    "Env": ["A=image", "B=image"],
    "Labels": {"a": "1", "b": "1"},
}
CHECK = {"Test": ["CMD-SHELL", "probe it"], "Interval": 2 * 10**9, "Retries": 5}


def merge(asked, image=IMAGE):
    return merged(Config.model_validate(asked), Config.model_validate(image))


@pytest.mark.parametrize(
    ("asked", "argv"),
    [
        ({}, ("entry", "cmd")),
        ({"Cmd": ["own"]}, ("entry", "own")),
        ({"cmd": "one word"}, ("entry", "one word")),
        ({"Entrypoint": ["other"]}, ("other",)),
        ({"Entrypoint": None, "Cmd": None}, ("entry", "cmd")),
        ({"Entrypoint": []}, ("cmd",)),
        ({"Entrypoint": [""], "Cmd": ["own"]}, ("own",)),
    ],
)
def test_the_command_is_merged_as_in_docker(asked, argv):
    assert main_spec(merge(asked), HostConfig()).argv == argv


def test_the_request_wins_over_the_image_one_by_one():
    config = merge(
        {"Env": ["B=own=1", "UNSET"], "Labels": {"b": "2"}, "StopSignal": "SIGUSR1", "StopTimeout": -1}
    )
    assert config.env == ["B=own=1", "UNSET", f"PATH={DEFAULT_PATH}", "A=image"]
    assert config.labels == {"a": "1", "b": "2"}
    spec = main_spec(config, HostConfig(cpu_quota=25_000, pids_limit=-1))
    assert (spec.stop_signal, spec.stop_timeout, spec.cpu_limit, spec.pids_limit) == (10, None, 0.25, 0)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (None, HealthCheck(argv=("/bin/sh", "-c", "probe it"), interval=2, retries=5)),
        (
            {"Test": ["CMD", "x"], "Timeout": 10**9},
            HealthCheck(argv=("x",), interval=2, timeout=1, retries=5),
        ),
        ({"Retries": 1}, HealthCheck(argv=("/bin/sh", "-c", "probe it"), interval=2, retries=1)),
        ({"Test": ["NONE"]}, None),
    ],
)
def test_a_health_check_is_merged_field_by_field(asked, expected):
    config = merge({"Healthcheck": asked}, IMAGE | {"Healthcheck": CHECK})
    assert main_spec(config, HostConfig()).health == expected


def test_an_images_variable_is_not_silently_kept_when_it_is_unset():
    with pytest.raises(InvalidInput, match="--env A without a value"):
        merge({"Env": ["A"]})


@pytest.mark.parametrize(
    ("host", "kept"),
    [
        ({"CapAdd": ["SYS_ADMIN"]}, set(range(41))),
        ({"CapDrop": ["ALL"], "CapAdd": ["cap_net_admin"]}, {12}),
        ({"CapDrop": ["NET_RAW"]}, {0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 27, 29, 31}),
        ({"CapDrop": ["CHOWN"], "CapAdd": ["ALL"]}, set(range(1, 41))),
    ],
)
def test_dropping_a_capability_leaves_what_docker_would(host, kept):
    settings = guest_settings(Config(), HostConfig.model_validate(host), ())
    assert set(range(41)) - set(settings.dropped_capabilities) == kept


def test_the_table_has_every_field_that_is_read_and_the_docs_have_the_table():
    for model, table in ((Config, options.CONFIG), (HostConfig, options.HOST_CONFIG)):
        assert all(table[field.alias].fate != "refused" for field in model.model_fields.values())
    sections = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", DOCS.read_text(), re.MULTILINE | re.DOTALL))
    titles = {
        "honoured": "Honoured",
        "meaningless": "Accepted, with no meaning in a VM",
        "refused": "Refused",
    }
    for name, option in (options.CONFIG | options.HOST_CONFIG).items():
        assert f"`{name}`" in sections[titles[option.fate]], name


REFUSED = [
    (name, table is options.HOST_CONFIG)
    for table in (options.CONFIG, options.HOST_CONFIG)
    for name, option in table.items()
    if option.fate == "refused"
]


def test_every_refused_or_unknown_field_is_named(http, image):
    for name, is_hosts in [*REFUSED, ("NewLimit", True), ("NewLimit", False)]:
        for value in ("x", 1, True, ["x"], {"/x": ""}) if name != "LogConfig" else [{"a": 1}]:
            fields = {"HostConfig": {name.lower(): value}} if is_hosts else {name.lower(): value}
            answer = http.post("/containers/create", json={"Image": image, **fields})
            assert answer.status_code == 400, (name, value)
            assert f"Config.{name.lower()}" in answer.json()["message"]


@pytest.mark.parametrize(
    ("config", "host", "said"),
    [
        ({}, {"NetworkMode": "host"}, "--network host"),
        ({}, {"NetworkMode": "container:x"}, "--network container:x"),
        ({}, {"RestartPolicy": {"Name": "always"}, "AutoRemove": True}, "with restart policy"),
        ({}, {"RestartPolicy": {"Name": "always", "MaximumRetryCount": 1}}, "maximum retry count"),
        ({}, {"LogConfig": {"Type": "json-file", "Config": {"max-size": "1k"}}}, "--log-opt"),
        ({}, {"SecurityOpt": ["seccomp={}"]}, "--security-opt seccomp"),
        ({}, {"PortBindings": {"53/udp": [{}]}}, "--publish 53/udp"),
        ({}, {"PortBindings": {"70000/tcp": [{}]}}, "invalid port"),
        ({}, {"PortBindings": {"80/tcp": [{"HostIp": "x"}]}}, "invalid IP address"),
        ({}, {"Memory": 1 << 20}, "Minimum memory limit"),
        ({}, {"Memory": 1 << 62}, "MiB of memory"),
        ({}, {"Ulimits": [{"Name": "nofile", "Soft": 2, "Hard": 1}]}, "soft limit"),
        ({}, {"CapDrop": ["NOTHING"]}, "unknown capability"),
        ({}, {"ExtraHosts": ["a\nb:192.0.2.1"]}, "not a name"),
        ({}, {"Sysctls": {"../../etc/passwd": "x"}}, "cannot name a sysctl"),
        ({}, {"Tmpfs": {"/tmp/..": ""}}, "invalid mount path"),
        ({"WorkingDir": "relative"}, {}, "absolute path"),
        ({"Entrypoint": [""]}, {}, "no command specified"),
        ({"StopSignal": "SIGNOTHING"}, {}, "invalid signal"),
        ({"Hostname": "a b"}, {}, "not a hostname"),
        ({"Healthcheck": {"Test": ["CMD", "x"], "Interval": 3}}, {}, "less than 1ms"),
        ({"Cmd": [1]}, {}, "Cmd"),
    ],
)
def test_bad_values_are_refused_with_their_cause(http, image, config, host, said):
    answer = http.post("/containers/create", json={"Image": image, **config, "HostConfig": host})
    assert (answer.status_code, said in answer.json()["message"]) == (400, True), answer.text
