"""A container's life, through docker-py and the `docker` command."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from docker.errors import APIError, ImageNotFound, NotFound

from tests.support.docker import SMALL_CONTAINERS, docker_host, engine_of, http_at
from tests.support.node import SMALL, scratch_node

SLEEP = ["sleep", "86400"]
WAITER = "echo before; until [ -e /go ]; do sleep 0.2; done; echo after; exit 5"


@pytest.fixture
def create(engine, image):
    made = []

    def create(command=SLEEP, **options):
        made.append(engine.containers.create(image, command, **options))
        return made[-1]

    yield create
    for container in made:
        if engine.api.containers(all=True, filters={"id": container.id}):
            container.remove(force=True)


def state(container) -> dict:
    container.reload()
    return container.attrs["State"]


def until(is_done, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_each_state_answers_with_dockers_statuses(create, engine, http):
    container = create(["sh", "-c", "trap 'exit 7' USR1; echo up; sleep 86400 & wait"], stop_signal="SIGUSR1")

    def answers(*actions):
        return [http.post(f"/containers/{container.id}/{action}").status_code for action in actions]

    assert state(container)["Status"] == "created"
    assert answers("stop", "kill", "pause", "unpause", "start", "start") == [304, 409, 409, 409, 204, 304]
    until(container.logs)
    with pytest.raises(APIError, match="stop the container before removing"):
        container.remove()
    assert answers("pause", "pause", "start") == [204, 409, 409]
    assert [state(container)[key] for key in ("Status", "Running", "Paused", "Pid")] == [
        "paused",
        True,
        True,
        0,
    ]
    assert answers("unpause", "kill?signal=NOTHING", "stop?t=100", "stop") == [204, 400, 204, 304]
    assert container.wait() == {"StatusCode": 7, "Error": None}
    (row,) = engine.api.containers(all=True, filters={"id": container.short_id, "exited": 7})
    assert row["Status"].startswith("Exited (7) ")
    container.remove()
    with pytest.raises(NotFound, match=f"No such container: {container.id}"):
        container.reload()


def test_docker_run_gives_the_output_and_the_status_and_leaves_nothing(docker, engine, image):
    script = 'echo "$A $PWD $(id -u) $(hostname)"; exit 3'
    options = ["--rm", "--init", "--network=none", "--cap-add=SYS_ADMIN", "--privileged", "--name=once"]
    options += ["--env=A=ü $x", "--workdir=/new", "--user=nobody", "--hostname=box"]
    done = docker("run", *options, image, "sh", "-c", script, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, "ü $x /new 65534 box\n", "")
    assert not engine.api.containers(all=True, filters={"name": "^/once$"})


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["tiny", "absent"], 127, "executable file not found"),
        (["--device", "/dev/null", "tiny"], 125, "--device"),
        pytest.param(["tiny", "/absent"], 127, "no such file", marks=pytest.mark.long),
        pytest.param(["tiny", "/etc/passwd"], 126, '": permission denied', marks=pytest.mark.long),
        pytest.param(["-u", "absent", "tiny"], 125, "unable to find user absent", marks=pytest.mark.long),
        pytest.param(["--group-add=absent", "tiny"], 125, "find group absent", marks=pytest.mark.long),
        pytest.param(["--tmpfs=/x:odd", "tiny"], 125, "cannot mount at '/x'", marks=pytest.mark.long),
        pytest.param(["--sysctl=net.absent=1", "tiny"], 125, "cannot set net.absent", marks=pytest.mark.long),
    ],
)
def test_a_start_that_fails_has_dockers_exit_status(docker, words, status, said):
    done = docker("run", "--rm", *words, check=False)
    assert (done.returncode, done.stderr.count(said)) == (status, 1), done.stderr


def test_names_and_filters(create, engine, client, image, container):
    first = create(name="first", labels={"set": "listed", "n": "1"})
    second = create(name="second", labels={"set": "listed"}, network_mode="none")

    def names(**filters):
        rows = engine.api.containers(all=True, filters={"label": "set=listed"} | filters)
        return [row["Names"][0][1:] for row in rows]

    assert names() == names(ancestor=image) == names(status="created") == ["second", "first"]
    assert (
        names(label="n")
        == names(name="^/f")
        == names(before="second")
        == names(network="bridge")
        == ["first"]
    )
    assert names(since=first.id) == names(id=second.id[:30]) == names(network="none") == ["second"]
    assert names(status="running") == names(label="n=2") == names(ancestor="absent") == []
    assert first.id not in [row["Id"] for row in engine.api.containers()]
    with pytest.raises(APIError, match="invalid filter 'status=asleep'"):
        names(status="asleep")
    for clash in (lambda: create(name="first"), lambda: second.rename("first")):
        with pytest.raises(APIError, match=f'409.*name "/first" is already in use by container "{first.id}"'):
            clash()
    with pytest.raises(APIError, match="Invalid container name"):
        create(name="a/b")
    with pytest.raises(ImageNotFound):
        engine.api.create_container("absent", "true")
    second.rename("third")
    assert engine.containers.get("third").id == second.id
    assert client.sandbox("third").info.id == second.id[:20]
    assert client.inspect("third")["network"]["denyOut"] == ["0.0.0.0/0"]
    assert engine.containers.prune({"label": "n=1"})["ContainersDeleted"] == [first.id]
    assert names() == ["third"]


def test_top_and_stats_need_nothing_of_the_image(container):
    listed = container.top()
    assert listed["Titles"] == ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]
    assert ["root", "sleep 86400"] in [[row[0], row[-1]] for row in listed["Processes"]]
    assert ["sleep"] in container.top(ps_args="-eo comm")["Processes"]
    stats = container.stats(stream=False, one_shot=True)
    assert 0 < stats["memory_stats"]["usage"] < stats["memory_stats"]["limit"] <= 256 << 20
    assert 0 < stats["cpu_stats"]["cpu_usage"]["total_usage"] < stats["cpu_stats"]["system_cpu_usage"]
    assert stats["pids_stats"]["current"] >= 1


def test_forks_of_a_container_are_containers(create, engine, client, docker):
    labels = {"task": "forked", "com.docker.compose.project": "mine"}
    parent = create(
        ["httpd", "-f", "-h", "/etc"], name="episode", labels=labels, ports={"80": ("127.0.0.1",)}
    )
    parent.start()
    parent.exec_run(["sh", "-c", "sleep 777 >/dev/null 2>&1 &"])
    address = docker.out("port", "episode", "80")
    until(lambda: parent.exec_run(["wget", "-qO-", "127.0.0.1/passwd"]).exit_code == 0)
    assert httpx.get(f"http://{address}/passwd", timeout=60).text.startswith("root:")

    children = client.sandbox(parent.id).fork(2)
    try:
        rows = docker.out("ps", "--filter=label=task=forked", "--format={{.ID}} {{.Names}}").splitlines()
        assert set(rows) == {
            f"{parent.short_id} episode",
            *(f"{one.id[:12]} episode-{one.id[:12]}" for one in children),
        }
        for child in children:
            fork = engine.containers.get(f"episode-{child.id[:12]}")
            assert b"sleep 777" in fork.exec_run(["ps"]).output
            assert (fork.labels, fork.ports) == ({"task": "forked"}, {"80/tcp": None})
    finally:
        for child in children:
            child.remove()
    parent.kill()
    assert state(parent)["ExitCode"] == 137
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))):
        pass


def test_options_reach_the_main_process_and_every_exec(create):
    report = (
        "ulimit -Sn; ulimit -Hn; id -G; grep -E 'CapBnd|NoNewPrivs' /proc/self/status; grep -w db /etc/hosts;"
        "cat /etc/resolv.conf /proc/sys/net/core/somaxconn;"
        "grep -o 'shm.*size=[0-9]*k' /proc/mounts | cut -d= -f2;"
        "grep -E ' /(root|in/ram) ' /proc/mounts | cut -d' ' -f4 | sed s/,inode64//"
    )
    container = create(
        ["sh", "-c", f"{report}; exec sleep 86400"],
        ulimits=[{"Name": "nofile", "Soft": 100, "Hard": 200}],
        group_add=["nogroup", 77],
        cap_drop=["ALL"],
        cap_add=["KILL"],
        security_opt=["no-new-privileges"],
        extra_hosts={"db": "192.0.2.7"},
        dns=["192.0.2.53"],
        dns_search=["example.com"],
        sysctls={"net.core.somaxconn": "99"},
        shm_size="3m",
        tmpfs={"/root": "size=1m", "/in/ram": "exec,size=2m,uid=9"},
        healthcheck={"test": ["CMD", "test", "-e", "/tmp/well"], "interval": 2 * 10**8, "retries": 1},
    )
    container.start()
    expected = (
        "100\n200\n0 77 65534\nCapBnd:\t0000000000000020\nNoNewPrivs:\t1\n192.0.2.7\tdb\n"
        "nameserver 192.0.2.53\nsearch example.com\n99\n3072k\n"
        "rw,nosuid,nodev,relatime,size=2048k,uid=9\nrw,nosuid,nodev,noexec,relatime,size=1024k,mode=700\n"
    )
    assert container.exec_run(["sh", "-c", report]).output.decode() == expected
    until(lambda: state(container)["Health"]["Status"] == "unhealthy")
    container.exec_run(["touch", "/tmp/well"])
    until(lambda: state(container)["Health"]["Status"] == "healthy")
    until(lambda: container.logs().decode() == expected)


@pytest.mark.long
def test_limits_hold(create):
    greedy = create("dd if=/dev/zero of=/dev/null bs=50M count=1", mem_limit="32m")
    greedy.start()
    assert greedy.wait()["StatusCode"] == 137
    assert state(greedy)["OOMKilled"]
    limited = create(nano_cpus=5 * 10**8, pids_limit=20, mem_limit="32m")
    limited.start()
    assert limited.exec_run("dd if=/dev/zero of=/dev/null bs=50M count=1").exit_code == 137
    assert [state(limited)[key] for key in ("Running", "OOMKilled")] == [True, True]
    said = limited.exec_run(["cat", "/sys/fs/cgroup/aenv/cpu.max", "/sys/fs/cgroup/aenv/pids.max"])
    assert said.output == b"50000 100000\n20\n"


@pytest.mark.long
def test_a_restart_keeps_the_disk_and_the_options(create):
    container = create(
        ["sh", "-c", "ulimit -n >>/runs; cat /runs; exec sleep 86400"],
        ulimits=[{"Name": "nofile", "Soft": 50, "Hard": 50}],
    )
    container.start()
    until(container.logs)
    began = state(container)["StartedAt"]
    container.restart(timeout=1)
    assert state(container)["StartedAt"] > began
    until(lambda: container.logs() == b"50\n50\n50\n")


@pytest.mark.long
def test_a_port_that_the_node_chose_does_not_hold_up_the_next_start(create, docker):
    container = create(ports={"80": ("127.0.0.1",)})
    container.start()
    first = docker.out("port", container.id, "80")
    container.kill()
    with socket.create_server(("127.0.0.1", int(first.rpartition(":")[2]))):
        container.start()
    assert docker.out("port", container.id, "80") != first


@pytest.mark.long
def test_a_container_goes_on_from_its_snapshot_on_another_host(create, node, tmp_path):
    container = create(["sh", "-c", WAITER], name="saved")
    container.start()
    container.exec_run(["sh", "-c", "sleep 777 >/dev/null 2>&1 &"])
    until(container.logs)
    for reference in (container.id, container.short_id, "saved"):
        node.aenv("snapshot", "rm", node.out("snapshot", reference))
    node.aenv("push", container.id, f"file://{tmp_path}/store/episode", "--no-prefetch")
    with scratch_node(tmp_path / "home", SMALL_CONTAINERS) as other, engine_of(other) as engine:
        other.client.start(f"file://{tmp_path}/store/episode", timeout=0)
        (copy,) = engine.containers.list()
        assert b"sleep 777" in copy.exec_run(["ps"]).output
        copy.exec_run(["touch", "/go"])
        assert (copy.wait()["StatusCode"], copy.logs()) == (5, b"before\nafter\n")
    assert (state(container)["Status"], container.logs()) == ("running", b"before\n")


@pytest.mark.long
def test_a_crash_is_an_exit_that_keeps_the_disk_and_the_logs(create):
    container = create(["sh", "-c", "echo run >>/runs; sync; cat /runs; exec sleep 86400"])
    container.start()
    until(container.logs)
    os.kill(state(container)["Pid"], signal.SIGKILL)
    ended = container.wait()
    assert (ended["StatusCode"], "VMM" in ended["Error"]["Message"]) == (137, True)
    assert state(container)["Status"] == "exited"
    container.start()
    until(lambda: container.logs() == b"run\n" * 3)


@pytest.mark.long
def test_a_wait_that_the_nodes_end_cuts_short_is_no_success(tmp_path, image):
    with scratch_node(tmp_path / "home", SMALL_CONTAINERS, template="tiny") as node:
        with engine_of(node) as engine, http_at(docker_host(node)) as http:
            container = engine.containers.run(image, SLEEP, detach=True)
            with http.stream("POST", f"/containers/{container.id}/wait") as answer:
                node.aenv("daemon", "stop")
                ended = json.loads(answer.read())
        assert (ended["StatusCode"], "the node stopped" in ended["Error"]["Message"]) == (-1, True)


@pytest.mark.long
def test_a_container_without_a_limit_has_room_and_no_timeout(tmp_path, image):
    with scratch_node(tmp_path / "home", SMALL, template="tiny") as node, engine_of(node) as engine:
        container = engine.containers.run(image, SLEEP, detach=True)
        assert int(container.exec_run("head -1 /proc/meminfo").output.split()[1]) > 3 << 20
        assert psutil.Process(state(container)["Pid"]).memory_info().rss < 1 << 30
        assert (node.client.sandbox(container.id).info.end_at, container.diff()) == (None, [])
        container.pause()
        assert not node.machines()


@pytest.mark.long
def test_containers_their_logs_and_their_statuses_survive_a_kill_of_the_node(tmp_path, image):
    with scratch_node(tmp_path / "home", SMALL_CONTAINERS, template="tiny") as node:
        with engine_of(node) as engine:
            ended = engine.containers.run(image, ["sh", "-c", "echo done; exit 4"], detach=True, name="ended")
            ended.wait()
            engine.containers.create(image, ["echo", "later"], name="created")
            running = engine.containers.run(image, ["sh", "-c", WAITER], detach=True, name="running")
            until(running.logs)
            engine.networks.create("kept")
        node.kill()
        node.aenv("ls")
        with engine_of(node) as engine:
            found = {one.name: one for one in engine.containers.list(all=True)}
            assert {name: one.status for name, one in found.items()} == {
                "ended": "exited",
                "created": "created",
                "running": "running",
            }
            found["created"].start()
            found["running"].exec_run(["touch", "/go"])
            assert {name: (one.wait()["StatusCode"], one.logs()) for name, one in found.items()} == {
                "ended": (4, b"done\n"),
                "created": (0, b"later\n"),
                "running": (5, b"before\nafter\n"),
            }
            assert engine.networks.get("kept").name == "kept"


@pytest.mark.long
def test_one_of_several_creations_gets_a_name(create):
    def attempt(_):
        try:
            return create(name="contested").name
        except APIError as error:
            return error.status_code

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(str, pool.map(attempt, range(4)))) == ["409", "409", "409", "contested"]
