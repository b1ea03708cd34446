"""The guest feels like a container, and its agent outlasts what runs in it."""

import asyncio
import signal
import time
from contextlib import suppress

import pytest

from aenv_cli.errors import AenvError, Busy, GuestUnresponsive, InvalidInput
from aenv_cli.runtime.agent import Command, Identity, Mount, PortClosed
from aenv_cli.runtime.vmm import Disk
from tests.agent.machines import (
    MEMORY_MB,
    Guest,
    busybox_tree,
    eventually,
    make_disk,
    read_all,
    read_until,
    sh,
    shell,
)


async def test_mounts(agent):
    mounts = {
        line.split()[1]: line.split()[2:4] for line in (await sh(agent, "cat /proc/mounts")).splitlines()
    }
    expected = {"/": "ext4", "/proc": "proc", "/sys": "sysfs", "/sys/fs/cgroup": "cgroup2"}
    expected |= {
        "/dev/pts": "devpts",
        "/dev/shm": "tmpfs",
        "/etc/hosts": "tmpfs",
        "/etc/resolv.conf": "tmpfs",
    }
    assert {path: mounts[path][0] for path in expected} == expected
    assert {"discard", "noatime"} <= set(mounts["/"][1].split(","))
    assert "/tmp" not in mounts
    assert (
        await sh(agent, "stat -c %a /tmp /dev/shm; ls /run; echo fd | cat /dev/fd/0")
        == "1777\n1777\nshipped\nfd"
    )


async def test_the_image_gains_only_mount_points(agent):
    script = "cd $(mktemp -d); mount --bind / .; cd $PWD; echo * etc/*; readlink etc/resolv.conf"
    assert (await agent.run(Command(["unshare", "-m", "sh", "-c", script]))).stdout.decode().splitlines() == [
        "bin dev etc home lost+found proc root run sys tmp"
        " etc/group etc/hostname etc/hosts etc/passwd etc/resolv.conf",
        "../run/systemd/resolve/stub-resolv.conf",
    ]


async def test_network(agent):
    assert await sh(agent, "cat /etc/resolv.conf") == "nameserver 10.0.2.3"
    assert (await sh(agent, "ip route")).split()[:7] == [
        "default",
        "via",
        "10.0.2.2",
        "dev",
        "eth0",
        "10.0.2.0/24",
        "dev",
    ]
    await sh(agent, "ping -4 -c1 localhost && ping -6 -c1 localhost && ping -c1 $(hostname)")


async def test_refresh_sets_the_clock_and_the_name_and_keeps_other_hosts(agent):
    await sh(agent, "date -s 2001-01-01; echo '10.1.1.1 mine' >> /etc/hosts")
    before = time.time()
    await agent.refresh(Identity("a-longer-name"))
    await agent.refresh(Identity("short"))
    now, *names = (
        await sh(agent, "date +%s; hostname; cat /etc/hostname; tail -n+3 /etc/hosts")
    ).splitlines()
    assert before - 1 <= int(now) <= time.time()
    assert names == ["short", "short", "127.0.1.1\tshort", "10.1.1.1 mine"]
    with pytest.raises(InvalidInput):
        Identity("two\nlines")


async def test_the_root_is_real(agent):
    assert await sh(agent, "unshare -Ur id -u", user="user") == "0"
    script = "mount -t tmpfs new /root && mkdir /root/old && pivot_root /root /root/old && echo /*"
    assert (await agent.run(Command(["unshare", "-m", "sh", "-c", script]))).stdout == b"/old\n"


async def test_modules_load_on_demand(agent):
    overlay = "mkdir l u w m && touch l/f && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w o m && ls m"
    assert await sh(agent, f"cd $(mktemp -d) && {overlay} && umount m") == "f"
    await sh(agent, "unshare -n ip link add b type bridge && : </dev/net/tun </dev/fuse </dev/loop-control")
    assert {"overlay", "bridge", "tun", "loop"} <= set(
        (await sh(agent, "cut -d' ' -f1 /proc/modules")).split()
    )


async def test_orphans_are_reaped(agent):
    await eventually(agent, f"[ ! -e /proc/{await sh(agent, 'sleep 0.1 & echo $!')} ]")


async def test_metrics_sync_and_caches(agent):
    before = await agent.metrics()
    await sh(agent, "head -c 8000000 /dev/zero > /tmp/big")
    await agent.sync()
    full = await agent.metrics()
    await agent.drop_caches()
    after = await agent.metrics()
    assert full.disk_used - before.disk_used >= 8_000_000
    assert full.memory_cache - after.memory_cache >= 8_000_000
    assert after.cpu_count == 1
    assert before.cpu_busy <= after.cpu_busy < after.cpu_total
    assert 0 < after.memory_used < after.memory_total < MEMORY_MB << 20


@pytest.mark.parametrize(("address", "port"), [("127.0.0.1", 81), ("[::1]", 82), ("10.0.2.15", 83)])
async def test_a_port_is_found_on_each_address(agent, address, port):
    server = await agent.spawn(Command(["httpd", "-f", "-p", f"{address}:{port}", "-h", "/etc"], user="user"))
    await eventually(agent, f"netstat -ltn | grep -q :{port}")
    stream = await agent.dial_port(port)
    await stream.write(b"GET /hostname HTTP/1.0\r\n\r\n")
    answer = b""
    while data := await stream.read():
        answer += data
    stream.close()
    assert answer.endswith(b"\r\n\r\nbox\n")
    server.signal(signal.SIGKILL)


async def test_a_port_can_be_half_closed(agent):
    with pytest.raises(PortClosed):
        await agent.dial_port(84)
    await agent.spawn(Command(["nc", "-l", "-p", "84", "-e", "wc", "-c"]))
    await eventually(agent, "netstat -ltn | grep -q :84")
    stream = await agent.dial_port(84)
    await stream.write(bytes(1_000_000))
    stream.write_eof()
    assert (await stream.read(), await stream.read()) == (b"1000000\n", b"")


async def test_the_agent_sleeps_when_idle(clone):
    agent = await clone.connect()
    await agent.run(shell("kill -KILL -1"))
    count = "grep ^voluntary /proc/1/status | cut -f2"
    before, after = (await sh(agent, f"sleep 0.3; a=$({count}); sleep 1; echo $a $({count})")).split()
    assert before == after


async def test_running_out_of_memory_ends_only_the_command(clone):
    agent = await clone.connect()
    bystander = await agent.spawn(Command(["cat"], stdin=True))
    assert (
        await agent.run(Command(["dd", "if=/dev/zero", "of=/dev/null", "ibs=150M", "obs=149M", "count=2"]))
    ).exit_code == 137
    await bystander.write(b"alive")
    bystander.close_stdin()
    assert await read_all(bystander) == b"alive"


async def test_a_process_storm_can_be_ended(clone):
    agent = await clone.connect()
    await sh(agent, "echo 200 > /proc/sys/kernel/threads-max")
    storm = await agent.spawn(shell("b() { while :; do (b &); done; }; b; b"))
    await read_until(storm, b"can't fork")
    storm.detach()
    await agent.ping(timeout=60)
    storm.signal(signal.SIGKILL, group=True)
    for _ in range(300):
        with suppress(Busy):
            if sum(entry.name.isdigit() for entry in await agent.files.listdir("/proc")) < 100:
                break
        await asyncio.sleep(0.1)
    assert await sh(agent, "kill -KILL 1; kill -TERM 1; echo calm") == "calm"


async def test_the_agent_outlives_the_removal_of_everything(clone):
    agent = await clone.connect()
    busybox = await agent.files.read("/bin/busybox")
    await agent.run(shell("rm -rf /* 2>&-"))
    agent.close()
    agent = await clone.connect("renamed")
    await agent.files.write("/hostname", busybox, mode=0o755)
    assert (await agent.run(Command(["/hostname"]))).stdout == b"renamed\n"
    assert (await agent.run(Command(["/hostname"], pty=(80, 24)))).stdout == b"renamed\r\n"


async def test_a_stalled_disk_holds_up_only_the_file_call(clone):
    agent = await clone.connect()
    await sh(agent, "fsfreeze --freeze /")
    writing = asyncio.create_task(agent.files.write("/late", bytes(1_000_000)))
    assert await sh(agent, "sleep 0.2; echo free") == "free"
    assert not writing.done()
    await sh(agent, "fsfreeze --unfreeze /")
    await writing
    assert (await agent.files.stat("/late")).size == 1_000_000


async def test_setup_runs_once(agent):
    with pytest.raises(AenvError, match="twice"):
        await agent.setup(network=None)


async def test_drives_and_the_images_own_init(tmp_path):
    root = busybox_tree(tmp_path / "root")
    (root / "etc/inittab").write_text("::once:/bin/touch /run/up\n")
    for name in ("data", "fixed"):
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / name / "sub/file").write_text(name)
    disks = [
        Disk(make_disk(root)),
        Disk(make_disk(tmp_path / "data")),
        Disk(make_disk(tmp_path / "fixed"), True),
    ]
    guest = await Guest.boot(tmp_path / "vm", disks)
    try:
        agent = await guest.connect()
        drives = [Mount("/dev/vdb", "/mnt/data"), Mount("/dev/vdc", "/mnt/fixed", True, "sub")]
        await agent.setup(drives=drives, network=None, init="/bin/init")
        assert (
            await sh(agent, "cd /mnt; cat data/sub/file fixed/file; touch data/new; ! touch fixed/new")
            == "datafixed"
        )
        await eventually(agent, "[ -e /run/up ]")
        assert await sh(agent, "readlink /proc/1/exe") == "/bin/busybox"

        process = await agent.spawn(shell("echo $$; exec sleep 99"))
        assert int((await anext(process)).data) == process.pid
        assert (await agent.files.read(f"/proc/{process.pid}/stat")).startswith(b"%d (" % process.pid)
        process.signal(signal.SIGTERM)
        assert (await process.wait()).signal == signal.SIGTERM

        with pytest.raises(GuestUnresponsive, match="QEMU has exited"):
            await agent.run(Command(["poweroff", "-f"]))
            await guest.machine.process.wait()
            await agent.ping()
    finally:
        await guest.stop()
