import errno
import json
import os
import signal
import socket
import time
from subprocess import PIPE

from tests.cli.checks import eventually, failure
from tests.support.servers import free_port

COUNTER = (
    "i=0; while :; do i=$((i + 1)); echo $i > /dev/shm/next; mv /dev/shm/next /dev/shm/count; sleep 1; done"
)


def listed(node, *words):
    return json.loads(node.out(*words))


def through(port, data=b"ping"):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()
        except OSError as error:
            # A reset that comes before the shutdown shows as ENOTCONN.
            if isinstance(error, ConnectionError) or error.errno == errno.ENOTCONN:
                return b""
            raise


def test_labels_filter_ls_and_rm(node):
    first = node.out("start", "-d", "tiny", "-l", "task=1", "-l", "keep", "--name", "team/a:1")
    second = node.out("start", "tiny", "-d", "-l", "task=2", "--secure")
    node.aenv("pause", "team/a:1", "team/a:1", "--sync")
    rows = listed(node, "ls")
    assert [(row["sandboxID"], row["state"]) for row in rows] == [(second, "running"), (first, "paused")]
    assert rows[1]["metadata"] == {"task": "1", "keep": ""}
    assert node.out("ps", "-q", "-l", "keep") == node.out("ls", "-q", "--state", "paused") == first
    assert "task=1,keep" in node.out("ls", "--output", "table")
    paused, secure, template = listed(node, "inspect", first, second, "tiny")
    assert paused["durable"] and "envdAccessToken" not in paused and secure["envdAccessToken"]
    assert template["kind"] == "template"
    assert node.out("rm", "-l", "task=2") == second
    assert "no sandbox 'ghost'" in failure(node.aenv("rm", "ghost", first, check=False))
    assert listed(node, "ls") == []


def test_a_listing_into_a_closed_pipe_is_quiet(node):
    reader, writer = os.pipe()
    os.close(reader)
    process = node.popen("images", stdout=writer, stderr=PIPE)
    os.close(writer)
    assert (process.stderr.read(), process.wait(60)) == (b"", -signal.SIGPIPE)


def test_the_timeout_pauses_but_waits_for_a_command(node, web):
    with web.spawn("read line", stdin=True):
        node.aenv("timeout", "web", "1")
        time.sleep(1.5)
        assert web.refresh().state == "running"
    eventually(lambda: web.refresh().state == "paused")
    node.aenv("resume", "web", "web", "--timeout", "0")
    assert (web.refresh().state, web.info.end_at) == ("running", None)


def test_rollback_restores_files_and_processes_and_diff_agrees(node, web):
    web.exec("mkdir /w; echo 1 > /w/changed; echo 1 > /w/removed; echo 1 > /w/same", check=True)
    web.spawn(COUNTER, detach=True).wait()
    before = node.out("snapshot", "web", "--name", "before")
    web.exec("echo 2 > /w/changed; rm /w/removed; touch '/w/new\033 one'; kill -9 -1")
    expected = "C /w\nC /w/changed\nA /w/new\\x1b one\nD /w/removed"
    assert node.out("diff", "web") == expected

    web.exec("echo unsynced > /late")
    web.pause()
    changes = listed(node, "diff", "before", "web", "--output", "json")
    assert {"path": "/late", "kind": "added"} in changes and web.refresh().state == "paused"

    node.aenv("rollback", "web", "before")
    assert (web.refresh().parent_id, web.exec("cd /w; ls; cat changed").text.split()) == (
        before,
        ["changed", "removed", "same", "1"],
    )
    count = web.exec("cat /dev/shm/count").text
    eventually(lambda: web.exec("cat /dev/shm/count").text != count)
    assert "did you mean 'before'?" in failure(node.aenv("rollback", "web", "befor", check=False))


def test_tree_draws_the_lineage(node, web):
    saved = node.out("snap", "create", "web", "--name", "s1")
    (child,) = node.out("fork", "web").split()
    other = node.client.start("s1", name="other")
    drawn = node.out("tree").splitlines()[1:]
    starts = ["tiny ", "└─ s1 ", "   ├─ web ", f"   │  └─ {child[:12]} ", "   └─ other "]
    assert all(line.startswith(start) for line, start in zip(drawn, starts, strict=True))
    parents = {row["id"]: row["parentID"] for row in listed(node, "tree", "s1", "-o", "json")}
    assert parents == {saved: node.client.snapshot("tiny").id, web.id: saved, child: web.id, other.id: saved}
    assert node.out("snapshot", "ls", "-q", "--sandbox-id", "web") == saved
    node.aenv("snapshot", "rm", "s1")
    parents = {row["id"]: row["parentID"] for row in listed(node, "tree", "-o", "json")}
    assert (parents[web.id], parents[other.id]) == (node.client.snapshot("tiny").id, None)


def test_a_cold_start_takes_a_paused_sandbox_and_warns(node, web):
    web.exec("echo kept > /f; sync")
    assert "still changing" in failure(node.aenv("start", "-d", "--cold", "web", check=False))
    web.pause()
    done = node.aenv("start", "-d", "--cold", "web", "--mem", "192", "--disk-size", "70G")
    assert "aenv: warning: this disk was saved without a flush" in done.stderr
    booted = node.client.sandbox(done.stdout.strip())
    assert (booted.files.read("/f"), booted.info.memory_mb, booted.info.disk_mb) == (b"kept\n", 192, 70 << 10)


def test_logs_follow_events_and_the_console(node, web):
    process = node.popen("logs", "-f", "web", stdout=PIPE, text=True)
    assert "started from tiny" in process.stdout.readline()
    web.exec(r"printf 'hello \033[2J\n' > /dev/console")
    assert any(line.split() == ["console", "hello", r"\x1b[2J"] for line in process.stdout)
    web.pause()
    assert any(line.endswith(" paused\n") for line in process.stdout)
    assert json.loads(node.out("logs", "web", "-o", "json").splitlines()[-1])["message"] == "paused"
    web.remove()
    assert process.wait(60) == 0


def test_stats_df_and_gc(node, web):
    (row,) = listed(node, "stats")
    assert row["sandboxID"] == web.id and 0 < row["memUsed"] < row["memTotal"] and row["hostMemory"] > 0
    web.pause()
    assert "paused" in node.out("stats", "web", "-o", "table") and web.refresh().state == "paused"
    assert {row["what"]: row["bytes"] for row in listed(node, "df")}["templates"] > 1 << 20
    assert node.out("gc", "--all").startswith("Freed") and web.exec("true").ok


def test_a_published_port_follows_its_sandbox(node):
    port = free_port()
    node.aenv("start", "-d", "tiny", "--name", "web", "-p", f"{port}:7", "--idle-pause", "1")
    web = node.client.sandbox("web")
    web.exec("nc -ll -p 7 -e cat >/dev/null 2>&1 &")
    eventually(lambda: through(port) == b"ping")
    assert "cannot publish" in failure(node.aenv("start", "-d", "tiny", "-p", f"{port}:7", check=False))
    assert len(node.client.sandboxes()) == 1

    eventually(lambda: web.refresh().idle)
    assert web.info.state == "running" and through(port, b"wakes" * 9999) == b"wakes" * 9999
    assert web.fork()[0].info.ports == ()
    web.pause()
    assert through(port) == b""
    web.resume()
    assert through(port) == b"ping"
    web.remove()
    socket.create_server(("127.0.0.1", port)).close()


def test_egress_flags_become_rules(node):
    node.aenv("start", "-d", "tiny", "--name", "web", "--network", "none")
    assert node.client.inspect("web")["allowInternetAccess"] is False
    assert "cannot deny 'x.test'" in failure(
        node.aenv("start", "-d", "tiny", "--deny", "x.test", check=False)
    )
