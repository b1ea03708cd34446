"""The files of deploy/, as far as their real tools run without a container engine, and the try-out script."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.client import Client
from aenv_cli.config import Home, Settings
from aenv_cli.runtime.boot import find_kernel
from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.templates.builtin import BUILTINS
from tests.cluster.harness import patiently
from tests.support.etcd import needs_etcd
from tests.support.netns import closed_world, needs_namespaces
from tests.support.node import CHECKOUT
from tests.support.sdks import eventually
from tests.support.servers import Certificate

DEPLOY = CHECKOUT / "deploy"


def tool(name: str) -> str:
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def output(*argv, **env) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ | env, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def closed_host():
    with closed_world() as world, kernel.inside(world.add_host("198.51.100.1").path):
        yield


def test_the_image_has_the_packages_that_a_host_needs():
    (needed,) = re.findall(r"^HOST_PACKAGES=\((.*)\)", (CHECKOUT / "scripts/common.sh").read_text(), re.M)
    assert set(needed.split()) <= set((DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2].split())


def test_the_dockerfile_passes_hadolint():
    assert not output(tool("hadolint"), DEPLOY / "Dockerfile")


def test_compose_gives_each_node_valid_settings(tmp_path):
    argv = (tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format", "json")
    services = json.loads(output(*argv, AENV_API_KEY="e2b_00", S3_PASSWORD="password"))["services"]
    for name in ("node1", "node2", "node3"):
        settings = Settings.load(Home.at(tmp_path), services[name]["environment"])
        assert (settings.etcd, settings.advertise) == (("http://etcd:2379",), f"http://{name}:8000")
        assert Path(services[name]["build"]["context"], services[name]["build"]["dockerfile"]).exists()


@pytest.mark.long
@needs_etcd
@needs_namespaces
def test_an_api_server_accepts_the_kubernetes_manifests(tmp_path, closed_host):
    kubectl, apiserver, tls = tool("kubectl"), tool("kube-apiserver"), Certificate.create(tmp_path)
    (tmp_path / "tokens").write_text("token,tests,1,system:masters\n")
    client = [
        kubectl,
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={tls.cert}",
        "--token=token",
    ]
    client += [f"--kubeconfig={os.devnull}", f"--cache-dir={tmp_path}"]
    with ScratchEtcd(tmp_path / "etcd") as etcd, open(tmp_path / "log", "wb") as log:
        argv = [
            apiserver,
            f"--etcd-servers={etcd.url}",
            "--advertise-address=198.51.100.1",
            "--allow-privileged",
        ]
        argv += [
            f"--tls-cert-file={tls.cert}",
            f"--tls-private-key-file={tls.key}",
            "--service-account-issuer=tests",
        ]
        argv += [f"--service-account-key-file={tls.key}", f"--service-account-signing-key-file={tls.key}"]
        argv += [f"--token-auth-file={tmp_path / 'tokens'}", "--service-cluster-ip-range=10.0.0.0/24"]
        with subprocess.Popen(argv, stdout=log, stderr=log) as server:
            try:
                ask = [*client, "get", "--raw=/readyz"]
                eventually(
                    lambda: server.poll() or not subprocess.run(ask, capture_output=True).returncode, 240
                )
                applied = output(
                    *client, "apply", "--validate=strict", "--warnings-as-errors", "-k", DEPLOY / "kubernetes"
                )
            finally:
                server.kill()
    assert [line.partition("/")[0] for line in applied.splitlines()] == [
        "namespace",
        "configmap",
        "service",
        "daemonset.apps",
    ]


@pytest.mark.long
@needs_etcd
@needs_namespaces
def test_the_script_brings_up_three_nodes(tmp_path, request):
    tool("minio")
    find_kernel(), BUILTINS["tiny"]()  # A closed host cannot download these.
    request.getfixturevalue("closed_host")
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "AENV_MEMORY_MB": "256",
    }
    argv = [CHECKOUT / "scripts/local-cluster.sh"]
    with subprocess.Popen(argv, env=os.environ | env, stdout=subprocess.PIPE, text=True) as script:
        try:
            url, key = (word.partition("=")[2] for word in script.stdout.readline().split()[1:])
            with Client(url, api_key=key, home=tmp_path / "client") as client:
                assert len(client.nodes.list()) == 3
                assert patiently(lambda: client.start("tiny")).exec(["echo", "hello"]).text == "hello\n"
        finally:
            script.terminate()
    assert not list(tmp_path.glob("aenv-cluster.*"))
