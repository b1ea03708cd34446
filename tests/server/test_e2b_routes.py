"""The rarer parts of E2B's control plane, through the client that its SDK generates from the spec."""

import re
from pathlib import Path

import e2b.api.client.api
import pytest
from e2b import ConnectionConfig, Sandbox, SandboxException, SandboxQuery, Template
from e2b.api.client.api.tags import get_templates_template_id_tags_count as count_tags
from e2b.api.client.api.tags import get_templates_template_id_tags_exists as has_tag
from e2b.api.client.api.tags import get_templates_template_id_tags_groups as tag_groups
from e2b.api.client.api.tags import get_templates_template_id_tags_tag_assignments as tag_assignments
from e2b.api.client.api.templates import get_default_templates
from e2b.api.client.api.templates import get_templates_template_id_builds_build_id_logs as build_logs
from e2b.api.client.api.templates import get_templates_template_id_builds_build_id_status as build_status
from e2b.api.client.api.templates import patch_v_2_templates_template_id as update_template
from e2b.api.client.models import LogLevel, LogsDirection, TemplateUpdateRequest
from e2b.api.client_sync import get_api_client


@pytest.fixture
def api(server):
    return get_api_client(ConnectionConfig())


def test_each_route_of_the_sdk_is_served_or_says_why_not(server):
    sources = (file.read_text() for file in Path(e2b.api.client.api.__file__).parent.glob("*/*.py"))
    routes = [one for text in sources for one in re.findall(r'"method": "(\w+)",\s+"url": f?"(.*)"', text)]
    assert len(routes) > 45
    for method, path in routes:
        answer = server.api.request(method, re.sub("{.*?}", "absent", path))
        if answer.status_code in (404, 405):  # The thing is missing, and not the route.
            assert re.search("'absent'", answer.json()["message"]), (method, path, answer.text)


def test_a_builds_log_its_tags_and_its_visibility(server, api):
    built = Template.build(Template().from_template("tiny").run_cmd("echo said", user="root"), "routes:v1")
    template, build = built.template_id, built.build_id

    def log(**query):
        return build_logs.sync(template, build, client=api, **query).logs

    whole = log()
    assert "said" in [entry.message for entry in whole]
    assert whole == build_status.sync(template, build, client=api).log_entries
    assert log(direction=LogsDirection.BACKWARD, limit=2) == whole[:-3:-1]
    later = log(cursor=int(whole[-1].timestamp.timestamp() * 1000))
    assert later == whole[-len(later) :] != whole
    assert log(level=LogLevel.ERROR) == []
    assert build_status.sync(template, build, client=api, level=LogLevel.ERROR).log_entries == []

    Template.assign_tags("routes:v1", ["stable"])
    assert count_tags.sync(template, client=api).total == 2
    assert [has_tag.sync(template, client=api, tag=tag).exists for tag in ("stable", "v2")] == [True, False]
    first = tag_groups.sync(template, client=api, tags_limit=1)
    second = tag_groups.sync(template, client=api, tags_cursor=first.next_cursor)
    assert ([one.tag for one in first.tags + second.tags], second.next_cursor) == (["v1", "stable"], None)
    (assignment,) = tag_assignments.sync(template, "v1", client=api).data
    assert (str(assignment.build_id), first.tags[0].assignments) == (build, [assignment])

    older = server.api.post("/v2/templates", json={"alias": "routes"})
    assert (older.status_code, older.json()["templateID"]) == (202, template)
    assert build_status.sync(template, older.json()["buildID"], client=api).status == "waiting"

    private, public = (TemplateUpdateRequest(public=one) for one in (False, True))
    for change in (public, private):
        assert update_template.sync(template, client=api, body=change).names == ["routes"]
        assert server.api.get(f"/templates/{template}").json()["public"] is change.public
    assert [one.names for one in get_default_templates.sync(client=api)] == [["tiny"]]
    assert server.api.delete(f"/templates/{template}").status_code == 204


def test_a_sandboxs_record_outlasts_it(server):
    with Sandbox.create("tiny") as sandbox:
        path, info = f"/unstable/sandboxes/{sandbox.sandbox_id}/record", sandbox.get_info()
        alive = server.api.get(path).json()
    size = {"templateID": info.template_id, "cpuCount": info.cpu_count, "memoryMB": info.memory_mb}
    assert alive.items() >= (size | {"stoppedAt": None, "retentionExpired": False}).items()
    ended = server.api.get(path).json()
    assert ended["stoppedAt"] > ended["startedAt"]
    gone = {"stoppedAt": ended["stoppedAt"], "retentionExpired": True, "eventsRetentionExpired": True}
    assert ended == alive | gone


def test_a_timeout_of_zero_and_a_missing_mcp_gateway_are_explained(server):
    sandbox = Sandbox.create("tiny")
    for start, reason in (
        (lambda: Sandbox.create("tiny", timeout=0), "501.*timeout of 0"),
        (lambda: sandbox.fork(timeout=0), "501.*timeout of 0"),
        (lambda: Sandbox.create(mcp={"duckduckgo": {}}), "501.*MCP gateway"),
        (lambda: Sandbox.create("tiny", mcp={"duckduckgo": {}}), "Failed to start MCP gateway"),
    ):
        with pytest.raises(SandboxException, match=reason):
            start()
    assert len(server.api.get("/v2/sandboxes").json()) == 1


@pytest.mark.parametrize("name", ["checkpoint", "team/checkpoint:v2"])
def test_a_named_snapshots_id_has_the_name_and_stays_with_that_snapshot(server, name):
    sandbox, taken = Sandbox.create("tiny"), []
    for step in ("older", "newer"):
        server.node.client.sandbox(sandbox.sandbox_id).files.write("/step", step)
        taken.append(sandbox.create_snapshot(name=name).snapshot_id)
    older, newer = taken
    bare, _, raw = newer.partition(":")
    assert bare == name.partition(":")[0]
    assert [one.snapshot_id for one in Sandbox.list_snapshots(name=newer).next_items()] == [newer]
    copies = [Sandbox.create(reference) for reference in (older, newer, raw, name)]
    assert [copy.files.read("/step") for copy in copies] == ["older", "newer", "newer", "newer"]
    assert len(Sandbox.list(query=SandboxQuery(template=newer)).next_items()) == 3
    assert server.node.client.start(older).exec(["cat", "/step"]).text == "older"
    assert Template.exists(older)

    assert [Sandbox.delete_snapshot(older), Sandbox.delete_snapshot(older)] == [True, False]
    assert Sandbox.create(name).files.read("/step") == "newer"
    assert Sandbox.delete_snapshot(raw)
    assert not Template.exists(name)
