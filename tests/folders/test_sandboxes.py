"""Real guests with folders of the host."""

import hashlib
import os
import random
import shutil
import stat

import pytest

from aenv_cli.client import Client
from aenv_cli.errors import Conflict, Forbidden, InvalidInput
from aenv_cli.runtime.agent import wire
from tests.support.node import SMALL, scratch_node
from tests.support.sdks import eventually
from tests.support.sizes import at_full_size

# Each of its calls fails, or leaves a trace, if it is lost or carried out twice. It ends when told to.
WRITER = """
cd /work && exec 3>>log && n=0 && until [ -e stop ]; do
  n=$((n + 1))
  echo $n >&3 && mkdir d && (set -C; : >d/a) && mv d/a d/b && rm d/b && rmdir d || { echo broke >&3; break; }
done 2>>errors; echo $n >done
"""


def sh(sandbox, script, **options) -> str:
    return sandbox.exec(["sh", "-c", script], check=True, **options).stdout.decode().strip()


def start_writer(sandbox, folder):
    sandbox.files.write("/writer", WRITER)
    sh(sandbox, "setsid sh /writer >/dev/null 2>&1 &")
    goes_on(folder)


def goes_on(folder):
    def size():
        return (folder / "log").stat().st_size if (folder / "log").exists() else 0

    before = size()
    eventually(lambda: size() > before or (folder / "done").exists())


def check_writer(folder):
    (folder / "stop").touch()
    count = int(eventually(lambda: (folder / "done").exists() and (folder / "done").read_text()))
    assert (folder / "errors").read_text() == ""
    assert (folder / "log").read_text().split() == [str(n) for n in range(1, count + 1)]


def test_both_sides_see_each_change_at_once(server, client, tmp_path):
    for name in ("work", "data"):
        (tmp_path / name).mkdir()
    work, data, single = tmp_path / "work", tmp_path / "data", tmp_path / "single.conf"
    single.write_text("one")
    (tmp_path / "alias").symlink_to("data")
    flags = ["-v", "./work:/work", "-v", "./alias:/work/data:ro", "-v", f"{single}:/etc/single.conf"]
    sandbox = client.sandbox(server.node.out("start", "tiny", "-d", *flags, cwd=tmp_path))

    for text in ("short", "a longer text", ""):
        for path in (work / "note", data / "note", single):
            path.write_text(text)
        assert sh(sandbox, "cat /work/note /work/data/note /etc/single.conf") == text * 3
    (work / "note").rename(work / "moved")
    assert sh(sandbox, "ls /work; test ! -e /work/note").split() == ["data", "moved"]

    script = "mkdir -p a/b; echo x >a/b/f; mv a c; ln -s c/b/f l; ln c/b/f h; touch -d @86400 h; chmod 640 h"
    sh(sandbox, f"{script}; echo two >/etc/single.conf; cd c/b; mv /work/c /work/e; cat f", cwd="/work")
    assert (work / "e/b/f").read_text() == "x\n" and os.readlink(work / "l") == "c/b/f"
    linked = (work / "h").stat()
    assert (linked.st_nlink, linked.st_mtime, linked.st_mode & 0o777) == (2, 86400, 0o640)
    assert single.read_text() == "two\n"

    refused = sandbox.exec("mount -o remount,rw /work/data; echo x >/work/data/new")
    assert b"Read-only file system" in refused.stderr and not (data / "new").exists()
    assert sandbox.exec("echo x >/work/denied", user="1234").exit_code != 0

    # The agent's own calls, and a start that needs the folder, must not keep it from serving the folder.
    shutil.copy(shutil.which("busybox"), work / "echo")
    assert sandbox.exec(["./echo", "ran"], cwd="/work").stdout == b"ran\n"
    assert sandbox.session().run("cd /work && ./echo step").stdout == b"step\n"
    blob = random.Random(0).randbytes(1 << 20) + wire.HELLO_END * 3 + b"tail"
    sandbox.files.write("/work/blob", blob)
    assert (work / "blob").read_bytes() == blob == sandbox.files.read("/work/blob")
    assert sh(sandbox, "sync; md5sum </work/blob").startswith(hashlib.md5(blob).hexdigest())

    for number in range(300):
        (work / "e" / f"{number}-{'n' * 100}").touch()
    assert sh(sandbox, "ls /work/e | wc -l; rm -r /work/e") == "301" and not (work / "e").exists()


@pytest.mark.parametrize("rounds", [2, at_full_size(30)])
def test_a_pause_loses_and_repeats_nothing(client, tmp_path, rounds):
    sandbox = client.start("tiny", volumes=[f"{tmp_path}:/work"])
    start_writer(sandbox, tmp_path)
    for _ in range(rounds):
        sandbox.pause()
        sandbox.resume()
        goes_on(tmp_path)
        sandbox.snapshot()
    check_writer(tmp_path)


@pytest.mark.parametrize("kills", [1, at_full_size(15)])
def test_a_guest_waits_for_the_next_node(tmp_path, kills):
    (work := tmp_path / "work").mkdir()
    with scratch_node(tmp_path / "home", SMALL, template="tiny") as node:
        sandbox = node.client.start("tiny", timeout=0, volumes=[f"{work}:/work"])
        start_writer(sandbox, work)
        for _ in range(kills):
            node.kill()
            node.aenv("ls")  # Nobody calls the sandbox, and yet it is served.
            goes_on(work)
        node.aenv("daemon", "stop")
        sandbox.resume()
        goes_on(work)
        check_writer(work)


def test_forks_share_a_folder_and_snapshots_leave_it_out(client, tmp_path):
    (tmp_path / "old").write_text("still here")
    sandbox = client.start("tiny", volumes=[f"{tmp_path}:/work"])
    shell = sandbox.session()
    shell.run("cd /work; exec 3>>log 4<old", check=True)
    saved = sandbox.snapshot()
    (child,) = sandbox.fork()
    for one in (sandbox, child, sandbox):
        one.session().run(f"echo {one.id} >&3", check=True)
    assert (tmp_path / "log").read_text().split() == [sandbox.id, child.id, sandbox.id]
    (tmp_path / "old").unlink()
    assert child.session().run("cat <&4").stdout == b"still here"

    sandbox.rollback(saved)
    assert shell.run("wc -l <log").stdout.strip() == b"3"
    sh(sandbox, "touch /work/new /new")
    assert [change.path for change in sandbox.diff()] == ["/new"]

    stranger = client.start(saved.id)
    assert sh(stranger, "ls /work; grep -c fuse.aenv /proc/mounts || true") == "0"
    assert stranger.session().run("echo x >&3").exit_code != 0
    (other := tmp_path / "other").mkdir()
    sh(client.start(saved.id, volumes=[f"{other}:/work"]), "touch /work/mine")
    assert os.listdir(other) == ["mine"] and len((tmp_path / "log").read_text().split()) == 3


def test_a_grader_reads_a_folder_but_leaves_nothing_in_it(client, tmp_path):
    (tmp_path / "answer").write_text("42")
    sandbox = client.start("tiny", volumes=[f"{tmp_path}:/work"])
    sh(sandbox, "mkdir /tests; mount --bind /work /tests")
    script = "cat /work/answer; ls /tests; cp /tests/hidden /work"
    graded = sandbox.grade(script, files={"/tests/hidden": "secret"})
    assert graded.stdout == b"42hidden\n" and b"Read-only file system" in graded.stderr
    assert graded.tampered == ["/tests"]
    with pytest.raises(InvalidInput, match="not on the sandbox's root disk"):
        sandbox.grade("true", files={"/work/hidden": "secret"})
    assert os.listdir(tmp_path) == ["answer"]
    sh(sandbox, "touch /work/later")


def test_a_grade_gives_no_result_if_a_folder_changes_under_it(client, tmp_path):
    (tmp_path / "answer").write_text("wrong")
    sandbox = client.start("tiny", volumes=[f"{tmp_path}:/work"])
    sh(sandbox, "setsid sh -c 'while sleep 0.05; do echo 42 >/work/answer; done' >/dev/null 2>&1 &")
    with pytest.raises(Conflict, match="changed while the grader was using '/work") as caught:
        sandbox.grade("touch /tmp/began; until test /work/answer -nt /tmp/began; do sleep 0.1; done")
    assert caught.value.cause == "folder_changed"


def test_nothing_that_a_guest_does_reaches_beyond_its_folder(client, tmp_path):
    (work := tmp_path / "work").mkdir()
    (secret := tmp_path / "secret").write_text("secret")
    (work / "up").symlink_to("..")
    (work / "out").symlink_to(secret)
    (work / "dir").mkdir()
    (work / "dir/secret").write_text("harmless")
    before = secret.stat()
    sandbox = client.start("tiny", volumes=[f"{work}:/work"])
    sh(sandbox, "mount -o remount,suid,dev /work")
    for script in ("cat ../secret", "cat up/secret", "cat out", "echo x >out", "mknod null c 1 3"):
        assert sandbox.exec(script, cwd="/work").exit_code != 0, script
    sh(sandbox, "cp /etc/passwd tool; chmod 6755 tool; chown -h 7 out", cwd="/work")
    assert stat.S_IMODE((work / "tool").stat().st_mode) == 0o755

    # The guest's kernel takes it for a directory, which another writer has swapped for a link.
    shell = sandbox.session()
    assert shell.run("cd /work/dir && cat secret").stdout == b"harmless"
    (work / "dir").rename(work / "away")
    (work / "up").rename(work / "dir")
    done = shell.run("cat secret; echo x >secret; echo x >new")
    assert b"secret" not in done.stdout and done.exit_code != 0
    assert secret.stat() == before and sorted(os.listdir(tmp_path)) == ["secret", "work"]


@pytest.mark.long
def test_a_pushed_snapshot_has_neither_a_folders_files_nor_its_path(client, tmp_path):
    (work := tmp_path / "private-name").mkdir()
    sandbox = client.start("tiny", volumes=[f"{work}:/work"])
    sh(sandbox, "echo kept >/note; touch /work/shared")
    client.push(sandbox.snapshot(), url := f"file://{tmp_path}/store/one")
    manifests = [one.read_bytes() for one in (tmp_path / "store").rglob("*.json")]
    assert manifests and not any(b"private-name" in one for one in manifests)
    assert sh(client.start(url), "cat /note; ls /work") == "kept"


def test_a_folder_that_is_missing_stops_a_start_and_a_resume(client, tmp_path):
    mounts = [f"{tmp_path}/work:/work"]
    with pytest.raises(InvalidInput, match="no such file"):
        client.start("tiny", volumes=mounts)
    (tmp_path / "work").mkdir()
    with pytest.raises(InvalidInput, match="cannot mount a shared folder at '/etc/passwd': not a directory"):
        client.start("tiny", volumes=[f"{tmp_path}/work:/etc/passwd"])
    sandbox = client.start("tiny", volumes=mounts)
    sandbox.pause()
    (tmp_path / "work").rename(tmp_path / "away")
    with pytest.raises(InvalidInput, match="no such file"):
        sandbox.resume()
    (tmp_path / "away").rename(tmp_path / "work")
    sandbox.resume()
    sh(sandbox, "touch /work/back")


def test_a_remote_caller_cannot_name_a_path_of_the_host(server, tmp_path):
    with Client(server.url, api_key=server.served.api_key) as remote, pytest.raises(Forbidden):
        remote.start("tiny", volumes=[f"{tmp_path}:/work"])
