"""E2B's SDKs, with each request sent to another node."""

import os
import subprocess
import sys

import pytest

from tests.cluster.harness import API_KEY
from tests.cluster.rotation import rotating
from tests.support.node import CHECKOUT, Served


def run_rotating(cluster, *arguments) -> None:
    with rotating([host.url for host in cluster.hosts]) as url:
        env = os.environ | Served(url, API_KEY, None).e2b_env | {"CLUSTER_URL": url}
        assert subprocess.run([sys.executable, "-m", *arguments], cwd=CHECKOUT, env=env).returncode == 0


def test_a_short_tour(cluster):
    sandbox = cluster.hosts[0].remote.start("tiny")
    # The SDK runs each command with bash.
    sandbox.exec(["sh", "-c", "cat >/bin/bash; chmod +x /bin/bash"], input='#!/bin/sh\nexec /bin/sh "$@"\n')
    sandbox.snapshot("with-bash")
    sandbox.remove()
    run_rotating(cluster, "tests.cluster.sdk_tour")


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_sdks_own_tests(cluster, tmp_path):
    # That test's registry listens on the clients' loopback address, which no node reaches.
    options = ["-p", "tests.cluster.rotation", f"--basetemp={tmp_path}", "-k", "not named_in_the_metadata"]
    run_rotating(cluster, "pytest", *options, "tests/e2b")
