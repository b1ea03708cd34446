import hashlib
import random

from tests.support.guests import sh


def test_output_and_status_come_apart(sandbox):
    done = sandbox.exec("echo out; echo err >&2; exit 7")
    assert (done.stdout, done.stderr, done.exit_code) == (b"out\n", b"err\n", 7)


def test_terminal_has_its_size_and_takes_ctrl_c(sandbox):
    with sandbox.spawn("stty size; exec sleep 999", terminal=(91, 37), stdin=True) as process:
        seen = b""
        for output in process:
            seen += output.data
            if seen.endswith(b"\n"):
                process.write(b"\x03")
        assert seen.startswith(b"37 91\r\n")
        assert process.wait().exit_code == 130


def test_file_goes_in_and_comes_out_whole(sandbox):
    data = random.Random(1).randbytes(3 << 20)
    sh(sandbox, "cat >/data; sync; echo 3 >/proc/sys/vm/drop_caches", input=data)
    assert sh(sandbox, "md5sum </data").split()[0] == hashlib.md5(data).hexdigest()
    assert sandbox.exec(["cat", "/data"]).stdout == data


def test_open_command_loses_nothing_to_a_snapshot_or_a_fork(client, sandbox):
    with sandbox.spawn(["cat"], stdin=True) as process:
        process.write(b"before ")
        client.remove_snapshot(sandbox.snapshot())
        process.write(b"between ")
        with sandbox.fork():
            process.write(b"after", close=True)
            assert process.wait().stdout == b"before between after"
