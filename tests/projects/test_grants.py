"""What a project may use of the node's own keys, network and files."""

import re
from contextlib import contextmanager

import pytest

from aenv_cli.callers import GRANTS, Caller, acting_as
from aenv_cli.client import Port
from aenv_cli.config import Settings
from aenv_cli.errors import AenvError, Forbidden
from aenv_cli.registry.access import Access
from aenv_cli.registry.objects.aws import Connection
from aenv_cli.server.access.transfers import limits_of_caller
from tests.projects.teams import EmptyRegistry, serving
from tests.support.node import STAND_IN
from tests.support.oci import tar_of, write_layout
from tests.support.servers import PASSWORD, USERNAME, http_server, registry_server, s3_server


@contextmanager
def listening(redirect_to: str = ""):
    """Yield a registry's HOST:PORT, and a list that gets an entry for each connection to it."""
    connections = []

    class Handler(EmptyRegistry):
        def setup(self):
            connections.append(self.client_address)
            super().setup()

        def do_GET(self):
            if redirect_to and self.path != "/v2/":
                return self.reply(307, headers={"Location": f"http://{redirect_to}{self.path}"})
            return super().do_GET()

        do_HEAD = do_GET

    with http_server(Handler) as host:
        yield host, connections


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_server(tmp_path_factory.mktemp("registry"), auth="basic") as registry:
        yield registry


@pytest.fixture(scope="module")
def closed():
    with listening() as closed:
        yield closed


@pytest.fixture(scope="module")
def redirecting(closed):
    with listening(redirect_to=closed[0]) as (host, _):
        yield host


@pytest.fixture(scope="module")
def server(tmp_path_factory, s3, registry, redirecting):
    """It has the keys of the store and a login for the registry, and its guests may reach both."""
    hosts = (s3.endpoint.removeprefix("http://"), registry.host, redirecting)
    env = STAND_IN | s3.env | {"AENV_OPEN_TO_GUESTS": ",".join(hosts)}
    with serving(tmp_path_factory.mktemp("grants"), env) as server:
        server.node.client.login(registry.host, USERNAME, PASSWORD)
        yield server


def test_the_nodes_logins(operator, team, registry):
    target = f"{registry.host}/pushed:1"
    with pytest.raises(AenvError, match=r"denied|login"):
        team.client.push("tiny", target, prefetch=False)
    operator.projects.set(team.name, grant=["logins"])
    team.client.push("tiny", target, prefetch=False)
    operator.projects.set(team.name, revoke=["logins"])
    operator.pull(target, name="operators")
    # That the node has the image by now does not open it.
    with pytest.raises(AenvError, match=r"denied|login"):
        team.client.start(target)
    team.client.login(registry.host, USERNAME, PASSWORD)
    team.client.start(target)


def test_the_nodes_aws_keys(operator, team, s3):
    def listing(**access) -> str:
        return team.api.post("/aenv/v1/store/list", json={"url": "s3://bucket/store", "access": access}).text

    server_only = {"AWS_ENDPOINT_URL": s3.endpoint}
    team.api.post(
        "/aenv/v1/snapshot/push?snapshot=tiny",
        json={"destination": "s3://bucket/store/saved", "prefetch": False, "access": {"env": s3.env}},
    )
    assert "store/saved" in listing(env=s3.env)
    operator.projects.set(team.name, grant=["aws"])
    assert "store/saved" in listing()
    if s3.checks_keys:  # The node's keys never go to a server that the caller names.
        assert "Access Denied" in listing(env=server_only)
        operator.projects.set(team.name, revoke=["aws"])
        assert "Access Denied" in listing(env=server_only, node_aws=True, local_paths=True, project="")


def test_a_source_that_another_has_pulled_is_not_thereby_open(operator, make_team, s3, monkeypatch):
    owner, stranger, url = make_team(), make_team(), "s3://bucket/private/saved"
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    owner.client.push("tiny", url, prefetch=False)
    theirs = owner.client.pull(url)
    # The operator's node does not take a project's word for what a source holds.
    with operator.start(url) as own:
        assert own.info.raw["templateID"] != theirs.id
    # Where a store gives no answer, a start falls back on the local copy.
    monkeypatch.setenv("AWS_ENDPOINT_URL", stranger.url)
    with pytest.raises(AenvError, match="closed to guests"):
        stranger.client.start(url)


def test_without_the_grant_a_project_gets_none_of_the_nodes_aws_settings(monkeypatch, s3):
    """Asked through the server, the request would go unsigned to AWS itself."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    with acting_as(Caller("team")):
        connection = Connection(Access(**limits_of_caller(Settings())))
    assert connection.client() and connection.settings.access_key is None
    assert connection.settings.endpoint is None


def test_addresses_that_guests_may_not_reach(operator, team, closed, redirecting):
    host, connections = closed
    port = host.partition(":")[2]
    aws = {"AWS_ENDPOINT_URL": f"http://{host}", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    login = {"username": "a", "password": "b"}
    pull = "/aenv/v1/snapshots/pull"
    requests = [
        *((pull, {"source": f"{one}/app"}) for one in (host, f"localhost:{port}", redirecting)),
        (pull, {"source": "app", "access": {"mirror": f"http://{host}"}}),
        (pull, {"source": f"{host}/app", "access": {"reach": None, "project": ""}}),
        (pull, {"source": "s3://bucket/app", "access": {"env": aws}}),
        ("/aenv/v1/snapshot/push?snapshot=tiny", {"destination": f"{host}/app", "prefetch": False}),
        ("/aenv/v1/volumes", {"name": "data", "image": f"{host}/app"}),
        ("/aenv/v1/store/list", {"url": "s3://bucket", "access": {"env": aws}}),
        ("/aenv/v1/logins/check", {"registry": host, "login": login}),
        ("/v2/sandboxes", {"templateID": f"{host}/app"}),
        ("/sandboxes-cold", {"image": f"{host}/app"}),
        (f"/docker/images/create?fromImage={host}/app&tag=1", {}),
        ("/docker/auth", {"ServerAddress": host, "Username": "a", "Password": "b"}),
    ]
    for path, body in requests:
        assert "closed to guests" in team.api.post(path, json=body).text, (path, body)
    build = team.api.post("/aenv/v1/builds", json={"dockerfile": f"FROM {host}/app", "names": ["app"]}).json()
    with pytest.raises(AenvError, match="closed to guests"):
        team.client.builds.wait(build["buildID"])
    assert not connections

    operator.projects.set(team.name, grant=["private-addresses"])
    assert "not_found" in team.api.post(pull, json={"source": f"{host}/app"}).text
    assert connections


def test_ports_of_the_host(operator, team):
    with pytest.raises(Forbidden, match="lacks the grant host-ports"):
        team.client.start("tiny", ports=[Port(guest=80)])
    published = {"Image": "tiny", "Cmd": ["true"], "HostConfig": {"PortBindings": {"80/tcp": [{}]}}}
    assert team.api.post("/docker/containers/create", json=published).status_code == 403
    operator.projects.set(team.name, grant=["host-ports"])
    assert team.client.start("tiny", ports=[Port(guest=80)]).info.ports[0].host


def test_no_key_names_a_path_of_the_host(server, operator, team, tmp_path):
    operator.projects.set(team.name, grant=GRANTS)
    image, folder = write_layout(tmp_path / "image", [tar_of({"secret": b"host"})]), str(tmp_path / "new")
    bind = {"type": "none", "o": "bind", "device": str(tmp_path)}
    driver = {"DriverConfig": {"Name": "local", "Options": bind}}
    containers = [
        {"Binds": [f"{folder}:/data"]},
        {"Mounts": [{"Type": "bind", "Source": str(tmp_path), "Target": "/data"}]},
        {"Mounts": [{"Type": "volume", "Source": "bound", "Target": "/data", "VolumeOptions": driver}]},
    ]
    lent = {"access": {"local_paths": True}}
    requests = [
        *(
            ("/docker/containers/create", {"Image": "tiny", "Cmd": ["true"], "HostConfig": one})
            for one in containers
        ),
        ("/docker/volumes/create", {"Name": "bound", "DriverOpts": bind}),
        ("/aenv/v1/sandboxes", {"target": "tiny", "mounts": [{"path": "/data", "hostPath": str(tmp_path)}]}),
        ("/aenv/v1/sandboxes", {"target": image, **lent}),
        ("/aenv/v1/volumes", {"name": "bound", "image": image, **lent}),
        ("/aenv/v1/snapshot/push?snapshot=tiny", {"destination": f"file://{folder}/a", **lent}),
        ("/volumes", {"name": "bound", "image": image}),
        ("/v2/sandboxes", {"templateID": "tiny", "volumeMounts": {"/data": str(tmp_path)}}),
    ]
    for api in (team.api, server.api):
        for path, body in requests:
            answer = api.post(path, json=body).text
            assert re.search("remote caller|forbidden|volume options|no volume", answer), (body, answer)
    assert not operator.sandboxes() and not operator.volumes.list()
    assert [path.name for path in tmp_path.iterdir()] == ["image"]
