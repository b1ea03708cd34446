"""A block volume through its sandboxes' pauses, forks, snapshots, rollbacks, crashes and stops."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_cli.client import Mount, Sandbox
from aenv_cli.errors import Conflict, InvalidInput, NotFound
from tests.support.guests import eventually, sh
from tests.support.node import kill_and_wait
from tests.volumes.helpers import names, run, start

# The kernel makes this file at its boot, so its time tells two boots apart, and two restores not.
BOOT = "stat -c %z /dev/vdb"
# The same for two mounts: each makes the folder that it covers.
MOUNT = "mount --bind / /tmp; stat -c %z /tmp/v"


@pytest.fixture
def work(client):
    return client.volumes.create("work", size_mb=64)


def test_volumes_of_any_size_outlive_their_sandboxes_and_share_one_boot(client, work):
    client.volumes.create("large")
    # Nothing flushes these writes but the removal.
    first = run(client, "work", f"echo one >/v/a; {BOOT}")
    assert run(client, "large", f"echo two >/v/a; {BOOT}") == first
    size = "df -m /v | awk 'NR==2 {print $2}'"
    kept, megabytes = run(client, work, f"cat /v/a; {size}").split()
    assert kept == "one" and 48 < int(megabytes) <= 64
    kept, megabytes = run(client, "large", f"cat /v/a; {size}").split()
    assert kept == "two" and 60_000 < int(megabytes) <= 65_536


def test_starts_with_the_same_content_share_one_mount_and_no_writes(client, work):
    run(client, "work", "echo base >/v/a")
    numbers, mounts = itertools.count(), []

    def shares_its_mount() -> bool:
        name = client.volumes.create(f"copy{next(numbers)}", from_volume="work").name
        kept, mounted = run(client, name, f"cat /v/a; echo {name} >/v/a; {MOUNT}").split("\n")
        assert kept == "base"
        mounts.append(mounted)
        return mounts.count(mounted) == 2

    eventually(shares_its_mount)
    client.collect()
    last = f"copy{len(mounts) - 1}"
    assert [run(client, name, "cat /v/a") for name in ("work", last)] == ["base", last]


def test_one_writes_or_many_read(client, work):
    def try_to_write(_):
        try:
            return start(client, {"/v": "work"})
        except Conflict as error:
            return error

    with ThreadPoolExecutor(4) as pool:
        (writer,) = [one for one in pool.map(try_to_write, range(4)) if isinstance(one, Sandbox)]
    sh(writer, "echo data >/v/a")
    writer.pause()
    with pytest.raises(Conflict, match=f"sandbox {writer.id} writes to it"):
        start(client, ["work:/v:ro"])
    with pytest.raises(Conflict, match=f"sandbox {writer.id} mounts it"):
        client.volumes.remove("work")
    writer.remove()

    readers = [start(client, ["/v=work:ro"]) for _ in range(2)]
    assert set(client.volumes.get("work").sandboxes) == {one.id for one in readers}
    with pytest.raises(Conflict, match="reads it"):
        start(client, {"/v": "work"})
    script = "cat /v/a; touch /v/b 2>&1; mount -o remount,rw /v 2>/dev/null || echo refused"
    assert sh(readers[0], script).split("\n")[:3] == ["data", "touch: /v/b: Read-only file system", "refused"]
    # Root can lift the device's flag, and then changes only what it sees itself.
    sh(readers[0], "blockdev --setrw /dev/vdb; mount -o remount,rw /v; echo spoilt >/v/a; sync")
    for reader in readers:
        reader.remove()
    assert run(client, "work", "cat /v/a").strip() == "data"


def test_a_fork_copies_what_it_writes_and_shares_what_it_reads(client, work):
    client.volumes.create("models", mode="ro", size_mb=16)
    parent = start(client, {"/v": "work", "/models": "models"})
    sh(parent, "echo parent >/v/a")
    children = parent.fork(2)
    for number, sandbox in enumerate([parent, *children]):
        assert sh(sandbox, f"cat /v/a; echo {number} >/v/a").strip() == "parent"
    copies = [child.info.volumes["/v"] for child in children]
    assert all(re.fullmatch("work-[0-9a-f]{12}", name) for name in copies)
    assert {child.info.volumes["/models"] for child in children} == {"models"}
    assert names(client) == sorted(["models", "work", *copies])
    for sandbox in (parent, *children):
        sandbox.remove()

    assert client.volumes.get(copies[0]).expires_at and not client.volumes.get("work").expires_at
    assert [run(client, name, "cat /v/a").strip() for name in ("work", copies[0])] == ["0", "1"]
    # The one that has been mounted by name is a user's now.
    assert client.volumes.prune() == [copies[1]]
    assert names(client) == sorted(["models", "work", copies[0]])


def test_a_snapshot_holds_its_volumes_and_a_rollback_takes_them_back(client, work):
    sandbox = start(client, {"/v": "work"})
    sh(sandbox, "echo saved >/v/a")
    saved = sandbox.snapshot("saved")
    sh(sandbox, "echo later >/v/a")
    (child,) = sandbox.fork()
    for one in (sandbox, child):
        one.rollback(saved)
        assert sh(one, "cat /v/a; echo again >>/v/a").strip() == "saved"
    # The template has no volume to go back to.
    sandbox.rollback("tiny")
    assert sh(sandbox, "cat /v/a").split() == ["saved", "again"]
    sandbox.rollback(saved)
    sandbox.remove()
    assert run(client, "work", "cat /v/a").split() == ["saved"]

    client.volumes.remove("work")
    client.volumes.create("other", size_mb=16)
    with start(client, {"/v": "other"}) as stranger, pytest.raises(Conflict, match="overwrite volume other"):
        stranger.rollback(saved)
    with pytest.raises(InvalidInput, match="holds running processes"):
        start(client, {"/w": "other"}, "saved")
    assert client.volumes.get("other").sandboxes == ()
    with client.start("saved") as restored:
        assert sh(restored, "cat /v/a").split() == ["saved"]
        assert client.volumes.get(restored.info.volumes["/v"]).made_for == restored.id


def test_a_crash_loses_nothing_that_the_guest_has_flushed(node, client, work):
    def crash(sandbox):
        kill_and_wait(node.machine_pid(sandbox.id))
        eventually(lambda: sandbox.refresh().state == "crashed")

    sandbox = start(client, {"/v": "work"})
    sandbox.snapshot()
    sh(sandbox, "echo one >/v/a; sync")
    crash(sandbox)
    assert "keep their newest writes" in sandbox.resume().warnings[0]
    sh(sandbox, "echo two >>/v/a; sync")
    crash(sandbox)
    sandbox.remove()
    # The journal was never replayed, which a reader has to do without changing the volume.
    with start(client, ["/v=work:ro"]) as reader:
        assert sh(reader, "cat /v/a").split() == ["one", "two"]


@pytest.mark.long
def test_a_stopped_container_leaves_its_place_and_finds_what_others_wrote(client, work):
    job = start(client, {"/v": "work"}, main="echo job >>/v/log; cat /v/log")
    assert job.wait().exit_code == 0
    run(client, "work", "echo other >>/v/log")
    with pytest.raises(Conflict, match=f"sandbox {job.id} mounts it"):
        client.volumes.remove("work")
    with start(client, {"/v": "work"}), pytest.raises(Conflict, match="writes to it"):
        job.resume()
    job.resume()
    assert job.wait().exit_code == 0
    assert run(client, "work", "cat /v/log; echo last >>/v/log").split() == ["job", "other", "job"]
    job.remove()  # Its drive is older than the volume now.
    assert run(client, "work", "cat /v/log").split() == ["job", "other", "job", "last"]


@pytest.mark.long
def test_an_empty_volume_is_seeded_once_with_what_it_covers(client, work):
    """The parent volume stands for an image that has an owner, modes and a link at that path."""
    client.volumes.create("image", size_mb=16)
    run(
        client,
        "image",
        "mkdir -p /v/db/sub; cd /v/db; echo conf >sub/a; ln -s sub/a link; mkfifo pipe; "
        "chown -hR 70:71 .; chmod 4750 sub/a; chmod 700 .",
    )
    listing = "cd /v/db; stat -c '%n %a %u:%g %F %Y' . sub sub/a link pipe; cat link"
    expected = run(client, "image", listing)
    with start(client, ["work:/v/db", "/v=image:ro"]) as sandbox:
        assert sh(sandbox, listing) == expected
        sh(sandbox, "echo changed >/v/db/link")
    with start(client, ["work:/v/db", "/v=image:ro"]) as sandbox:
        assert sh(sandbox, "cat /v/db/link").strip() == "changed"
    with start(client, [Mount("/part", "work", sub_path="sub", read_only=True)]) as sandbox:
        assert sh(sandbox, "ls /part").split() == ["a"]
    with pytest.raises(NotFound, match="cannot mount folder 'none' of volume work at /part"):
        start(client, [Mount("/part", "work", sub_path="none", read_only=True)])
    assert client.volumes.get("work").sandboxes == ()
