"""An image's own init, and a container engine under it."""

import pytest

from tests.build.images import system_image
from tests.support.node import scratch_node

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SETTLED = 'case "$(systemctl is-system-running --wait)" in running | degraded) ;; *) exit 1 ;; esac'
CONTAINERS = """
mkdir -p /box/bin /box/www && cp /bin/busybox /box/bin && echo hello > /box/www/index.html
tar -C /box -c . | docker import - box
docker network create pair
docker run -d --name server --network pair box /bin/busybox httpd -f -h /www
docker run -d --name client --network pair box /bin/busybox sleep 100000
"""
ASK = "docker exec client /bin/busybox wget -qO- http://server/"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("system")) as node:
        options = ("--name", "system", "--init", "/sbin/init", "--ready-cmd", SETTLED)
        node.aenv("pull", system_image(), *options, timeout=900)
        yield node


def run(node, sandbox, script):
    return node.out("exec", sandbox, "--", "sh", "-ec", script, timeout=600)


def test_systemd_is_process_one_and_runs_services_after_a_pause(node):
    sandbox = node.out("start", "-d", "--timeout", 0, "system")
    assert run(node, sandbox, "cat /proc/1/comm; systemctl --failed --no-legend") == "systemd"
    run(node, sandbox, "systemd-run --unit nap sleep 100000")
    node.aenv("pause", sandbox)
    assert (
        run(node, sandbox, "systemctl restart nap; systemctl is-active nap docker").split() == ["active"] * 2
    )
    node.aenv("rm", sandbox)


def test_two_containers_talk_over_a_bridge_and_still_do_in_a_fork(node):
    parent = node.out("start", "-d", "--timeout", 0, "system")
    run(node, parent, CONTAINERS)
    assert run(node, parent, f"docker info -f '{{{{.Driver}}}}'; {ASK}") == "overlay2\nhello"
    child = node.out("fork", parent)
    run(node, child, "docker exec server /bin/busybox sh -c 'echo forked > /www/index.html'")
    assert [run(node, one, ASK) for one in (child, parent)] == ["forked", "hello"]
