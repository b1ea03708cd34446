"""Pulls, pushes and logins, and the one clear line that each of their failures gives."""

import json
import signal
import stat
import threading
from subprocess import PIPE

import pytest

from aenv_cli.client.access import lend
from aenv_cli.client.connection import Connection
from aenv_cli.config import Home, Settings
from aenv_cli.credentials import Credentials, credentials_file
from tests.cli.checks import failure
from tests.support.oci import push_to, tar_of, write_layout
from tests.support.servers import PASSWORD, USERNAME, QuietHandler, http_server, registry_server


def names(node):
    return sorted(name for one in node.client.snapshots() for name in one.names)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registry_server(tmp_path_factory.mktemp("registry"), auth="basic") as server:
        yield server


@pytest.fixture
def image(tmp_path):
    """One without a shell."""
    return write_layout(tmp_path / "mon image", [tar_of({"note": str(tmp_path).encode()})])


def test_login_opens_a_registry_and_an_image_without_a_shell_says_so(node, registry, image):
    reference = push_to(registry, image, "team/bare:1")
    assert "aenv login" in failure(node.aenv("pull", reference, check=False))
    login = ("login", registry.host, "-u", USERNAME, "--password-stdin")
    assert "refuses the login" in failure(node.aenv(*login, input="wrong\n", check=False))
    node.aenv(*login, input=f"{PASSWORD}\r\n")
    assert stat.S_IMODE(credentials_file(node.home).stat().st_mode) == 0o600

    for source in (f"{registry.host}/team/absent", f"{registry.host}/team/bare@sha256:{'0' * 64}"):
        assert "team/" in failure(node.aenv("pull", source, check=False))
    assert names(node) == ["tiny"]

    done = node.aenv("pull", reference, "--eager", "--mem", "128")
    assert done.stdout.strip() == node.client.snapshot("bare").id and "\x1b" not in done.stderr
    assert "neither bash nor sh" in failure(node.aenv("start", check=False))
    node.aenv("logout", f"https://{registry.host}/")
    assert Credentials.load(node.home).logins == {}


def test_a_relative_source_is_the_callers_and_a_wrong_digest_makes_nothing(node, image, tmp_path):
    for blob in (tmp_path / "mon image/blobs/sha256").iterdir():
        if blob.read_bytes().startswith(b"\x1f\x8b"):
            blob.write_bytes(blob.read_bytes()[:-1] + b"\x01")
    assert "sha256:" in failure(node.aenv("pull", "oci:mon image", cwd=tmp_path, check=False))
    assert names(node) == ["tiny"]


def test_unreachable_places_are_named(node):
    assert "127.0.0.1:9" in failure(node.aenv("pull", "127.0.0.1:9/image", check=False))
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_MAX_ATTEMPTS": "1"}
    assert "bucket" in failure(node.aenv("pull", "s3://bucket/snaps/s1", env=keys, check=False))
    assert names(node) == ["tiny"]


def test_ctrl_c_cancels_a_pull(node):
    asked, release = threading.Event(), threading.Event()

    class Slow(QuietHandler):
        def do_GET(self):
            asked.set()
            release.wait(60)
            self.reply(404)

    with http_server(Slow) as host:
        process = node.popen("start", "-d", f"{host}/image", stderr=PIPE)
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), b"Traceback" in process.stderr.read()) == (-signal.SIGINT, False)
        release.set()
    assert node.client.sandboxes() == []


def test_a_pushed_snapshot_is_removed_and_collected(node, tmp_path):
    store = f"file://{tmp_path}/le dépôt"
    assert "Pushed" in node.aenv("push", "tiny", f"{store}/s1").stderr
    assert node.out("gc", "--store", store) == "Freed 0 B in 0 objects."
    node.aenv("snapshot", "rm", f"{store}/s1")
    planned = node.out("gc", "--store", store, "--dry-run")
    assert "MiB" in planned and node.out("gc", "--store", store) == planned.replace("Would free", "Freed")


def test_a_remote_server_is_lent_only_what_it_needs(tmp_path, monkeypatch):
    home = Home.at(tmp_path)
    with Credentials.editing(home) as saved:
        saved.logins = {
            host: {"username": "u", "password": host} for host in ("docker.io", "a.test", "b.test")
        }
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("UNRELATED_TOKEN", "unrelated")
    remote, local = (Connection(home, Settings(), url) for url in ("http://127.0.0.1:9", ""))
    assert (lent := lend(remote, "a.test/image"))["env"] == {} and list(lent["logins"]) == ["a.test"]
    assert lend(remote, "s3://bucket/s1")["env"]["AWS_SECRET_ACCESS_KEY"] == "secret"
    assert "unrelated" not in json.dumps(lend(local, "ubuntu"))
    remote.close()
    local.close()
