"""The templates that the operator shares."""

import pytest

from aenv_cli.errors import Forbidden, InvalidInput, NotFound


def saved_with(client, note: bytes, name: str):
    with client.start("tiny") as sandbox:
        sandbox.files.write("/note", note)
        return sandbox.snapshot(name)


def note_in(client, target) -> bytes:
    return client.start(target).files.read("/note")


def test_a_shared_name_brings_its_tags_and_follows_its_template(server, operator, team):
    saved_with(operator, b"first", "tools"), saved_with(operator, b"tagged", "tools:v2")
    private = saved_with(operator, b"private", "tools-private")
    with pytest.raises(NotFound):
        team.client.snapshot("tools")
    server.node.aenv("template", "share", "tools")
    assert server.node.out("template", "share", env=team.env).split() == ["tiny", "tools"]
    running = team.client.start("tools")
    assert (running.files.read("/note"), note_in(team.client, "tools:v2")) == (b"first", b"tagged")
    saved_with(operator, b"second", "tools")
    assert note_in(team.client, "tools") == b"second"
    for reference in ("tools-private", private.id):
        with pytest.raises(NotFound):
            team.client.snapshot(reference)

    server.node.aenv("template", "unshare", "tools")
    assert [one.names for one in team.client.snapshots()] == [("tiny",)]
    running.pause(), running.resume()
    assert note_in(team.client, running.snapshot()) == b"first"


def test_a_project_cannot_change_what_is_shared(operator, make_team):
    team, other = make_team(), make_team()
    shared = saved_with(operator, b"shared", "common")
    operator.projects.share("common")
    for reference in ("common", shared.id):
        with pytest.raises(Forbidden, match="shared by the operator"):
            team.client.remove_snapshot(reference)
        for method, path, body in (
            ("DELETE", f"/templates/{reference}", None),
            ("DELETE", f"/docker/images/{reference}?force=1", None),
            ("POST", f"/docker/images/{reference}/tag?repo=mine", None),
            ("POST", "/templates/tags", {"target": "common", "tags": ["mine"]}),
            ("PATCH", f"/templates/{reference}", {"public": False}),
        ):
            assert team.api.request(method, path, json=body).status_code == 403, path
    team.api.post("/docker/images/prune", params={"filters": '{"dangling": ["false"]}'}).raise_for_status()
    # Its own name comes first, and only for itself.
    saved_with(team.client, b"own", "common")
    assert (note_in(team.client, "common"), note_in(other.client, "common")) == (b"own", b"shared")
    assert operator.snapshot("common").id == shared.id
    operator.projects.unshare("common")


def test_only_the_operators_names_can_be_shared(operator, team):
    own, theirs = saved_with(operator, b"", "named"), saved_with(team.client, b"", "theirs")
    for reference in (own.id, theirs.id, f"{team.name}~theirs"):
        with pytest.raises(InvalidInput):
            operator.projects.share(reference)
    for change in (operator.projects.share, operator.projects.unshare):
        with pytest.raises(NotFound):
            change("absent")


def test_e2bs_public_templates(server, operator, team):
    operator.pull("tiny", name="offered", memory_mb=128)
    for public in (True, False):
        assert server.api.patch("/v2/templates/offered", json={"public": public}).status_code == 200
        assert server.api.get("/v2/templates/offered").json()["public"] is public
        assert ("offered" in team.api.get("/v2/templates").text) is public
        created = team.api.post("/v2/sandboxes", json={"templateID": "offered"})
        assert created.status_code == (201 if public else 404)
