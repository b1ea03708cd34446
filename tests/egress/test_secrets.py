"""Secrets and rules as callers give them. No guest is needed."""

import pytest
from e2b import Secret, SecretException, SecretNotFoundException

from aenv_cli.runtime.history import HistoryDatabase
from aenv_cli.runtime.history.egress import EGRESS_LIMIT
from aenv_cli.runtime.network.journal import OVER_LIMIT, Entry, Visit
from tests.egress.servers import TOKEN, files_with
from tests.support.node import STAND_IN
from tests.support.sdks import live_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with live_server(tmp_path_factory.mktemp("home"), STAND_IN, template="tiny") as server:
        server.api.post("/secrets", json={"name": "known", "value": TOKEN})
        server.api.post("/secrets", json={"name": "lines", "value": f"{TOKEN}\nmore"})
        yield server
        assert not files_with(TOKEN, server.node.home.root)


def test_e2b_sdk_manages_secrets(server):
    made = Secret.create("My-Key", TOKEN, metadata={"team": "a"})
    assert (made.name, made.version, Secret.fill(made)) == ("my-key", 1, "${e2b.secrets.my-key}")
    with pytest.raises(SecretException, match="exists"):
        Secret.create("MY-KEY", TOKEN)
    assert Secret.update("my-key", f"{TOKEN}2").version == 2
    assert Secret.get_info(made.secret_id).metadata == {"team": "a"}
    pages, names = Secret.list(limit=2), []
    while pages.has_next:
        names += [one.name for one in pages.next_items()]
    assert names == ["my-key", "lines", "known"]
    assert (Secret.destroy("my-key"), Secret.destroy("my-key")) == (True, False)
    with pytest.raises(SecretNotFoundException):
        Secret.get_info("my-key")


def test_the_command_line_manages_secrets(server):
    node, create = server.node, ("secret", "create", "cli", "--from-env", "MINE")
    assert node.out(*create, env={"MINE": TOKEN}) == "${e2b.secrets.cli}"
    assert "--replace" in node.aenv(*create, env={"MINE": TOKEN}, check=False).stderr
    node.aenv(*create, "--replace", env={"MINE": TOKEN})
    assert node.out("secret", "ls", "-o", "table").splitlines()[1].split()[::2][:2] == ["cli", "2"]
    node.aenv("secret", "rm", "CLI")
    refusal = node.aenv("start", "-d", "--header", f"Authorization: {TOKEN}", check=False).stderr
    assert "DOMAIN=NAME" in refusal
    assert TOKEN not in refusal


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"name": f"a b {TOKEN}", "value": "x"}, "name"),
        ({"name": "sec_1", "value": TOKEN}, "name"),
        ({"value": TOKEN}, "name"),
        ({"name": "a", "value": ""}, "empty"),
        ({"name": "a", "value": TOKEN * 1000}, "16384 bytes"),
        ({"name": "a", "value": f"{TOKEN}\0"}, "NUL"),
        ({"name": "a", "value": [TOKEN]}, "string"),
    ],
)
def test_a_bad_secret_is_refused_without_quoting_it(server, body, words):
    answer = server.api.post("/secrets", json=body)
    assert answer.is_client_error
    assert words in answer.json()["message"]
    assert TOKEN not in answer.text


def rule(name="X-Key", value=TOKEN, domain="api.test"):
    return {"rules": {domain: [{"transform": {"headers": {name: value}}}]}}


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (rule(domain="https://api.test"), "not a domain"),
        (rule(domain="*"), "not a domain"),
        (rule(name="Host"), "cannot set"),
        (rule(name=f"X-Key: {TOKEN}"), "one word"),
        (rule(value=f"{TOKEN}\r\nHost: other.test"), "control character"),
        (rule(value="${e2b.secret.known}"), "broken placeholder"),
        (rule(value="${e2b.secrets.unknown}"), "none has that placeholder"),
        (rule(value="${e2b.secrets.lines}"), "line break"),
        (rule(value="${e2b.secrets.known}"), "network of the kind 'none'"),
        ({"egressProxy": {"address": f"me:{TOKEN}@proxy.test:1080"}}, "HOST:PORT"),
        ({"egressProxy": {"address": "proxy.test:1080", "password": TOKEN}}, "needs a username"),
        ({"egressProxy": {"address": "proxy.test:1", "tls": {"enabled": True, "caCert": "x"}}}, "PEM"),
        ({"dnsServers": ["dns.test"]}, "IPv4"),
        ({"httpsPorts": [49983]}, "envd"),
    ],
)
def test_a_bad_rule_is_refused_without_quoting_its_value(server, network, words):
    answer = server.api.post("/v2/sandboxes", json={"templateID": "tiny", "network": network})
    assert words in answer.json()["message"]
    assert TOKEN not in answer.text
    assert server.api.get("/v2/sandboxes").json() == []


def test_a_flood_neither_grows_the_record_nor_hides_a_connection(tmp_path):
    database, made = HistoryDatabase(tmp_path / "history.db"), Visit("connection", "allowed", "answers.test")
    flood = [Visit("connection", "refused", f"{number}.test") for number in range(EGRESS_LIMIT + 50)]
    database.add_egress("a", [Entry(visit, 1, 1, 1) for visit in (*flood, made, made)])
    times = {entry.visit: entry.times for entry in database.egress("a")}
    assert (len(times), times[made], times[OVER_LIMIT]) == (EGRESS_LIMIT + 2, 2, 50)
    database.forget("a")
    assert database.egress("a") == []
    database.close()
