"""The template builder of E2B's SDK, and the routes around it."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_port

from tests.build.helpers import machines, steps_run, write_files
from tests.support.oci import tar_of
from tests.support.sdks import eventually


def build(template, name, **options):
    lines = []
    info = Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return info, lines


@pytest.fixture(scope="module")
def app(shared_server, tmp_path_factory):
    files = {"site/index.html": "served", "site/skipped.md": "", "tool": "#!/bin/sh\necho tool\n"}
    template = (
        Template(file_context_path=write_files(tmp_path_factory.mktemp("context"), files))
        .from_image("tiny")
        .copy("site/*.html", "site")
        .copy("tool", "/opt/bin/", user="root", mode=0o755)
        .set_envs({"PATH": "/opt/bin:$PATH", "NOTE": '$HOME "$(id)" a\\b'})
        .run_cmd("echo PATH=/bin > /etc/profile", user="root")
        .run_cmd("tool > made; (sleep 1000 &)")
        .set_user("other")
        .set_workdir("/srv")
        .set_workdir("app")
        .set_start_cmd("httpd -f -p 8080 -h /home/user/site", wait_for_port(8080))
    )
    return build(template, "team/app", tags=["v1", "default"], cpu_count=1, memory_mb=192)[0]


def test_the_steps_do_what_e2b_does(app, server):
    sandbox = Sandbox.create(app.template_id)
    script = 'id -un; pwd; echo "$NOTE"; cd /home/user; cat made; ls site; pidof sleep'
    script += "; stat -c %U made site/index.html /opt/bin/tool /srv/app; wget -qO- 127.0.0.1:8080"
    assert sandbox.commands.run(script).stdout.splitlines() == [
        "other", "/srv/app", '/home/user "$(id)" a\\b', "tool", "index.html",
        "user", "user", "root", "other", "served",
    ]  # fmt: skip
    assert sandbox.get_info().memory_mb == 192
    assert sandbox.get_info().template_id == app.template_id


def test_names_tags_and_builds_are_listed(app, server):
    assert Template.exists("team/app") and Template.exists("team/app:v1") and Template.exists("base")
    assert not Template.exists("team/app:v2") and not Template.exists("team")
    assert Template.assign_tags("team/app:v1", ["stable"]).build_id == app.build_id
    Template.remove_tags(app.template_id, ["v1"])
    assert {(tag.tag, tag.build_id) for tag in Template.get_tags("team/app")} == {
        ("default", app.build_id),
        ("stable", app.build_id),
    }
    for bad in (":x", "x:", "a b"):
        with pytest.raises(Exception, match="cannot be a tag"):
            Template.assign_tags("team/app", bad)
    assert Template.get_info("team/app").template_id == app.template_id

    (listed,) = [
        one for one in server.api.get("/v2/templates").json() if one["templateID"] == app.template_id
    ]
    assert (listed["names"], listed["buildID"], listed["memoryMB"]) == (["team/app"], app.build_id, 192)
    path = f"/templates/{quote('team/app', safe='')}"
    assert [one["buildID"] for one in server.api.get(path).json()["builds"]] == [app.build_id]
    assert len(server.api.get(f"{path}/builds?statuses=ready,error&tags=stable").json()) == 1
    assert server.api.get(f"{path}/builds?statuses=error").json() == []
    assert Sandbox.create(f"team/app:{app.build_id}").is_running()
    with pytest.raises(SandboxException, match="tag 'v1' does not exist"):
        Sandbox.create("team/app:v1")


def test_what_was_pulled_or_taken_is_listed_and_deleted(server):
    taken = Sandbox.create("tiny").create_snapshot().snapshot_id
    pages, token = [], ""
    while token is not None:
        response = server.api.get("/v2/templates", params={"limit": 1, "nextToken": token})
        pages += response.json()
        token = response.headers.get("x-next-token")
    assert pages == server.api.get("/templates").json()
    assert taken in [one["templateID"] for one in pages] and ["tiny"] in [one["names"] for one in pages]
    (tag,) = Template.get_tags("tiny")
    assert Sandbox.create(f"tiny:{tag.build_id}").is_running()
    assert [server.api.delete(f"/templates/{one}").status_code for one in (taken[:8], taken, taken)] == [
        404,
        204,
        404,
    ]


def test_concurrent_builds_share_the_work_and_the_name_comes_last(server):
    template = Template().from_template("tiny").run_cmd("sleep 2; head -c8 /dev/urandom | md5sum > /once")
    started = [Template.build_in_background(template, "shared") for _ in range(3)]
    assert Template.get_build_status(started[0]).status.value == "building"
    assert not Template.exists("shared")
    assert "shared" not in str(server.api.get("/templates").json())
    assert server.api.get("/v2/sandboxes").json() == []
    with ThreadPoolExecutor() as pool:
        (same, _), (other, lines) = pool.map(lambda name: build(template, name), ["shared", "sibling"])
    assert steps_run("\n".join(lines)) == []
    assert {info.template_id for info in started} == {same.template_id} != {other.template_id}
    assert len({info.build_id for info in started}) == 3
    references = [*(f"shared:{info.build_id}" for info in started), "sibling"]
    assert len({Sandbox.create(reference).files.read("/once") for reference in references}) == 1

    running = Sandbox.create("shared")
    assert server.api.delete(f"/templates/{same.template_id}").status_code == 204
    assert not Template.exists("shared") and Template.exists("sibling")
    assert running.files.exists("/once")


def test_a_failure_gives_its_step_and_deleting_cancels(server):
    with pytest.raises(BuildException) as failure:
        build(Template().from_template("tiny").run_cmd("whoami", user="root123"), "broken")
    expected = "failed to run command 'whoami': command failed: unauthenticated: invalid username: 'root123'"
    assert expected in str(failure.value)
    (failed,) = server.api.get("/templates/broken/builds").json()
    path = f"/templates/broken/builds/{failed['buildID']}/status"
    whole, later = (server.api.get(path, params={"logsOffset": offset}).json() for offset in (0, 1))
    assert (whole["status"], whole["reason"]["step"]) == ("error", "1")
    assert whole["logs"][0] == "FROM tiny" and later["logEntries"] == whole["logEntries"][1:]
    assert not Template.exists("broken")

    with pytest.raises(BuildException, match="the start command `echo no; exit 4` exited with status 4: no"):
        build(Template().from_template("tiny").set_start_cmd("echo no; exit 4", "false"), "broken")

    Template.build_in_background(Template().from_template("tiny").run_cmd("sleep 1000"), "broken")
    eventually(lambda: machines(server.node))
    assert server.api.delete("/templates/broken").status_code == 204
    eventually(lambda: not machines(server.node))
    assert server.api.get("/templates/broken").status_code == 404


def test_an_upload_link_opens_its_own_key_only(server):
    reserved = server.api.post("/v3/templates", json={"name": "links"}).json()
    path = f"/templates/{reserved['templateID']}"
    link = server.api.get(f"{path}/files/abc").json()
    assert link["present"] is False
    later = f"expires={int(time.time()) + 99999}&old="
    for url in (
        link["url"].replace("/abc?", "/abd?"),
        link["url"].replace("expires=", later),
        link["url"][:-1],
    ):
        assert server.anyone.put(url, content=b"x").status_code == 403
    assert server.api.get(f"{path}/files/%2E%2E").status_code == 400
    assert server.anyone.put(link["url"], content=tar_of({"f": b"x" * 999})[:700]).status_code == 204
    assert server.api.get(f"{path}/files/abc").json()["present"] is True

    start = f"/v2{path}/builds/{reserved['buildID']}"
    step = {"type": "COPY", "args": ["f", "/"], "filesHash": "abc"}
    for body in (
        {},
        {"fromTemplate": "tiny", "steps": [step | {"args": []}]},
        {"fromImage": "x", "steps": [{"type": "X"}]},
    ):
        assert server.api.post(start, json=body).status_code == 400
    assert [
        server.api.post(start, json={"fromTemplate": "tiny", "steps": [step]}).status_code for _ in "12"
    ] == [202, 409]
    reason = eventually(lambda: server.api.get(f"{start[3:]}/status").json().get("reason"))
    assert "cut short" in reason["message"]
    assert server.api.get(f"{path}/files/abc").json()["present"] is False
