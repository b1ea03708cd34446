"""No route tells one project of another's objects."""

from contextlib import ExitStack

import pytest
from e2b import Sandbox
from e2b.exceptions import NotFoundException

from aenv_cli.errors import AenvError
from aenv_cli.server.access.rules import RULES, Rule
from aenv_cli.server.auth import needs_key
from tests.projects.clusters import cluster_that_shares_tiny, needs_etcd, team_at_each_node
from tests.projects.teams import serving
from tests.projects.walk import MARK, check_isolation, every_route
from tests.server.test_auth import ENVD_ROUTES
from tests.support.netns import needs_namespaces
from tests.support.sdks import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("real")) as server:
        yield server


def test_every_route_has_a_rule_and_every_rule_a_route():
    routes = every_route()
    assert not [str(route) for route in routes if route.rule is None], "add it to server/access/rules.py"
    assert not RULES.keys() - {(method, route.path) for route in routes for method in (route.method, "*")}
    assert not [str(route) for route in routes if needs_key(route.path) == (route.rule is Rule.KEYLESS)]


def test_no_route_tells_of_another_project(make_team):
    check_isolation(make_team(), make_team(), make_team())


@pytest.mark.long
@pytest.mark.timeout(900)
@needs_namespaces
@needs_etcd
def test_no_route_of_any_node_tells_of_another_project(tmp_path):
    with cluster_that_shares_tiny(tmp_path, {}) as cluster, ExitStack() as stack:
        owner, early, late = (
            team_at_each_node(cluster, stack, tmp_path / "client", f"team{number}") for number in range(3)
        )
        cluster.open_only(cluster.hosts[0])  # Both strangers then have their own objects on the same node.
        check_isolation(owner[0], early[1], late[1])


def test_a_key_opens_envd_and_private_ports_of_its_own_project_alone(server, make_team):
    owner, stranger = make_team(), make_team()
    own = Sandbox.create("tiny", api_key=owner.key, network={"allow_public_traffic": False})
    own.files.write("/www/index.html", MARK)
    own.files.write("/www/cgi-bin/headers", "#!/bin/sh\necho; env")
    own.commands.run("chmod +x /www/cgi-bin/headers; httpd -p 8080 -h /www", user="root")
    envd, port = server.routed(own.sandbox_id), server.routed(own.sandbox_id, 8080)

    for method, path in ENVD_ROUTES:
        assert stranger.api.request(method, path, headers=envd).status_code == 401, path
    assert stranger.api.get("/", headers=port).status_code == 403
    with pytest.raises(NotFoundException):
        Sandbox.connect(own.sandbox_id, api_key=stranger.key)
    for api in (owner.api, server.api):
        assert api.get("/files", params={"path": "/www/index.html"}, headers=envd).text == MARK
        assert eventually(lambda api=api: api.get("/", headers=port).text == MARK)

    # No guest gets a key, not even a stranger's.
    sent = port | {"Authorization": f"Bearer {stranger.key}", "X-Note": "passes"}
    seen = owner.api.get("/cgi-bin/headers", headers=sent).text
    assert "passes" in seen and owner.key not in seen and stranger.key not in seen

    operators = server.routed(server.create()["sandboxID"])
    assert owner.api.get("/envs", headers=operators).status_code == 401


def test_a_build_finds_nothing_of_another_project(make_team, tmp_path):
    owner, stranger = make_team(), make_team()
    saved = owner.client.start("tiny").snapshot("theirs")
    for name in ("theirs", saved.id, f"{owner.name}~theirs"):
        for text in (f"FROM {name}", f"FROM tiny\nCOPY --from={name} / /taken"):
            build = stranger.api.post("/aenv/v1/builds", json={"dockerfile": text, "names": ["taken"]}).json()
            with pytest.raises(AenvError, match=r"not found|invalid|no image|has no"):
                stranger.client.builds.wait(build["buildID"])
    assert [one.names for one in stranger.client.snapshots()] == [("tiny",)]
