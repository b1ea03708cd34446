"""An image's own init, and a container engine under it."""

import pytest

from tests.build.images import system_image
from tests.support.node import scratch_node

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SETTLE = "until systemctl is-system-running --wait | grep -Eq 'running|degraded'; do sleep 1; done"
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
    """With one sandbox, named `booted`."""
    with scratch_node(tmp_path_factory.mktemp("system")) as node:
        node.aenv("pull", system_image(), "--name", "system", "--init", "/sbin/init", timeout=900)
        node.aenv("start", "-d", "--timeout", 0, "--name", "booted", "system")
        run(node, "booted", SETTLE)
        yield node


def run(node, sandbox, script):
    return node.out("exec", sandbox, "--", "sh", "-ec", script, timeout=900)


def test_two_containers_talk_over_a_bridge_and_still_do_in_a_fork(node):
    run(node, "booted", CONTAINERS)
    assert run(node, "booted", f"docker info -f '{{{{.Driver}}}}'; {ASK}") == "overlay2\nhello"
    child = node.out("fork", "booted")
    run(node, child, "docker exec server /bin/busybox sh -c 'echo forked > /www/index.html'")
    assert [run(node, one, ASK) for one in (child, "booted")] == ["forked", "hello"]
    node.aenv("rm", child)


def test_systemd_is_process_one_and_runs_services_after_a_pause(node):
    assert run(node, "booted", "cat /proc/1/comm; systemctl --failed --no-legend") == "systemd"
    run(node, "booted", "systemd-run --unit nap sleep 100000")
    node.aenv("pause", "booted")
    assert run(node, "booted", "systemctl restart nap; systemctl is-active nap docker") == "active\nactive"
