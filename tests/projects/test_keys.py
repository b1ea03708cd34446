"""Making, listing and removing keys and projects, and what the operator's key still does."""

import asyncio
import json
import re

import pytest

from aenv_cli.client import AsyncClient
from aenv_cli.errors import AenvError, Conflict, Forbidden, InvalidInput, NotFound, Unauthorized
from tests.projects.teams import holding
from tests.support.node import SMALL, STAND_IN, scratch_node


def test_the_command_line(server, tmp_path):
    node = server.node
    key = node.out("key", "create", "ci", "--project", "vision")
    assert re.fullmatch("e2b_[0-9a-f]{40,}", key)
    assert re.search(rf"vision +ci +e2b_…{key[-4:]}", node.out("key", "ls", "-o", "table"))
    changed = node.out(
        "project", "set", "vision", "--sandboxes", 2, "--memory", "1G", "--grant", "aws", "-o", "table"
    )
    assert re.search(r"vision +0 of 2 +0 B of 1.* aws", changed)
    with holding(key, server.url, tmp_path) as holder:
        (own,) = json.loads(node.out("project", "ls", "-o", "json", env=holder.env))
        assert (own["name"], own["quota"]) == ("vision", {"sandboxes": 2, "memory_mb": 1024, "disk_mb": None})
        refused = node.aenv("project", "set", "vision", "--sandboxes", "NONE", env=holder.env, check=False)
        assert refused.returncode and "only the operator" in refused.stderr
        assert "still has keys" in node.aenv("project", "rm", "vision", check=False).stderr
        node.aenv("key", "rm", "ci")
        assert "key is missing or wrong" in node.aenv("ls", env=holder.env, check=False).stderr
    node.aenv("project", "rm", "vision")
    assert "vision" not in node.out("project", "ls", "-q")


def test_the_asynchronous_client(server):
    async def tour():
        async with AsyncClient(server.url, api_key=server.served.api_key) as operator:
            made = await operator.keys.create("loop", project="async")
            assert made.key not in repr(made)
            assert made._replace(key="") in await operator.keys.list()
            assert (await operator.projects.set("async", quota={"disk_mb": 5})).quota["disk_mb"] == 5
            async with AsyncClient(server.url, api_key=made.key) as holder:
                assert [one.name for one in await holder.projects.list()] == ["async"]
                assert await holder.projects.shared() == ["tiny"]
                with pytest.raises(Forbidden):
                    await holder.keys.create("more", project="async")
            await operator.keys.remove(made.id)
            await operator.projects.remove("async")

    asyncio.run(tour())


def test_keys_are_stored_hashed_and_outlive_a_killed_node(tmp_path):
    with scratch_node(tmp_path / "home", STAND_IN | SMALL, template="tiny") as node:
        served = node.serve()
        kept, removed = (node.client.keys.create(name, project="vision").key for name in ("kept", "removed"))
        node.client.projects.share("tiny")
        with holding(kept, served.url, tmp_path / "client") as holder:
            started = holder.client.start("tiny", name="web")
            started.snapshot("saved", sync=True)
        node.client.keys.remove("removed")
        node.kill()

        files = [path for path in node.home.root.rglob("*") if path.is_file() and "run" not in path.parts]
        assert node.home.catalog in files
        for path in (path for path in files if path.stat().st_size < 64 << 20):
            assert not re.search(f"{kept[4:]}|{removed[4:]}".encode(), path.read_bytes()), path
        url = node.serve().url
        with holding(kept, url, tmp_path / "client") as holder:
            assert holder.client.sandbox("web").refresh().id == started.id
        with holding(removed, url, tmp_path / "client") as holder, pytest.raises(Unauthorized):
            holder.client.sandboxes()


def test_a_removed_key_is_cut_off_and_its_sandboxes_go_on(operator, team):
    sandbox = team.client.start("tiny")
    events, command = team.client.events(), sandbox.spawn(["cat"], stdin=True)
    operator.keys.remove(f"{team.name}~first")
    for wait in (lambda: list(events), command.wait):
        with pytest.raises(AenvError):
            wait()
    with pytest.raises(Unauthorized):
        sandbox.refresh()
    assert operator.sandbox(sandbox.id).exec(["echo", "on"]).text == "on\n"


def test_bad_input(operator, make_team):
    team, other = make_team(), make_team()
    for project in ("", "Upper", "a~b", "a/b", "-a", "a" * 64, "ü"):
        with pytest.raises(InvalidInput, match="cannot name a project"):
            operator.keys.create("key", project=project)
    with pytest.raises(Conflict, match="has a key named"):
        operator.keys.create("first", project=team.name)
    with pytest.raises(InvalidInput, match="several projects") as refusal:
        operator.keys.remove("first")
    assert f"{other.name}~first" in refusal.value.hint
    with pytest.raises(NotFound):
        operator.keys.remove("absent")
    for change in (
        *({"quota": quota} for quota in ({"sandboxes": -1}, {"cpus": 1})),
        *({"grant": [grant]} for grant in ("everything", "host-paths")),
        {"grant": ["aws"], "revoke": ["aws"]},
    ):
        with pytest.raises(InvalidInput):
            operator.projects.set(team.name, **change)
    # No name can pose as a project's.
    for client in (operator, team.client):
        with pytest.raises(InvalidInput):
            client.start("tiny", name=f"{other.name}~web")


def test_a_project_goes_only_once_it_has_nothing_left(operator, team):
    sandbox = team.client.start("tiny")
    saved, network = sandbox.snapshot(), team.client.networks.create("net")
    volume = team.client.volumes.create("data", kind="folder")
    secret = team.client.secrets.create("token", "value")
    operator.keys.remove(f"{team.name}~first")
    for left, remove in {
        "sandboxes": operator.sandbox(sandbox.id).remove,
        "snapshots": lambda: operator.remove_snapshot(saved),
        "volumes": lambda: operator.volumes.remove(volume),
        "networks": lambda: operator.networks.remove(network),
        "secrets": lambda: operator.secrets.remove(secret.id),
    }.items():
        with pytest.raises(Conflict, match=left):
            operator.projects.remove(team.name)
        remove()
    operator.projects.remove(team.name)


def test_names_are_each_projects_own_and_the_operator_has_them_all(server, make_team, tmp_path):
    first, second = make_team(), make_team()
    with holding(server.served.api_key, server.url, tmp_path) as holder:
        operator = holder.client
        own, *others = (one.client.start("tiny", name="web") for one in (holder, first, second))
        with own:
            names = {info.id: info.name for info in operator.sandboxes()}
            assert [names[one.id] for one in (own, *others)] == [
                "web",
                f"{first.name}~web",
                f"{second.name}~web",
            ]
            theirs = operator.sandbox(f"{first.name}~web")
            theirs.files.write("/note", b"by the operator")
            theirs.pause(), theirs.resume()
            # What comes of a project's sandbox is that project's.
            (fork,), saved = theirs.fork(), theirs.snapshot("saved")
            assert first.client.sandbox(fork.id).files.read("/note") == b"by the operator"
            assert (
                first.client.snapshot("saved").id == operator.snapshot(f"{first.name}~saved").id == saved.id
            )
            with operator.start(f"{first.name}~saved") as copy:
                assert copy.id not in {info.id for info in first.client.sandboxes()}
            assert operator.fsck().problems == [] and operator.disk_usage() and operator.nodes.list()
            assert "aenv_sandboxes" in holder.api.get("/metrics").text


def test_e2bs_teams_and_keys(server, team, tmp_path):
    api, of_team = server.api, {"X-Team-ID": team.name}
    assert api.post("/api-keys", json={"name": "second"}).status_code == 400
    made = api.post("/api-keys", json={"name": "second"}, headers=of_team).json()
    assert api.patch(f"/api-keys/{made['id']}", json={"name": "first"}).status_code == 409
    assert api.patch(f"/api-keys/{made['id']}", json={"name": "renamed"}).status_code == 200
    with holding(made["key"], server.url, tmp_path) as holder:
        listed = holder.api.get("/api-keys")
        assert [one["name"] for one in listed.json()] == ["first", "renamed"] and made[
            "key"
        ] not in listed.text
        assert listed.json() == api.get("/api-keys", headers=of_team).json()
        own = {"teamID": team.name, "name": team.name, "apiKey": "", "isDefault": True}
        assert holder.api.get("/teams").json() == [own]
        assert own | {"isDefault": False} in api.get("/teams").json()
        assert api.delete(f"/api-keys/{made['id']}").status_code == 204
        assert holder.api.get("/teams").status_code == 401
