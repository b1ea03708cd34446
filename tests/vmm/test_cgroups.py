import asyncio
import secrets

import pytest

from aenv_cli.runtime.vmm import VmProcess, cgroups, end_machines
from aenv_cli.runtime.vmm.process import start_child
from tests.vmm.rig import until

ALL = ("cpu", "memory", "pids")


def _parents(tmp_path, own: str, mounts: list[str]):
    (tmp_path / "cgroup").write_text(own)
    (tmp_path / "mountinfo").write_text("".join(f"1 1 0:1 {mount}\n" for mount in mounts))
    return [
        (str(item.path.relative_to(tmp_path)), item.controllers) for item in cgroups.find_parents(tmp_path)
    ]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        pytest.param({"v2": None, "v2/a": "", "v2/a/b": "7"}, [("v2/a", ALL)], id="the nearest empty one"),
        pytest.param({"v2": None, "v2/a": "6", "v2/a/b": "7"}, [("v2", ALL)], id="the root"),
        pytest.param({"v2": "1", "v2/a": "6", "v2/a/b": "7"}, [], id="a container's top, which is in use"),
    ],
)
def test_where_cgroups_go_in_v2(tmp_path, processes, expected):
    for name, pids in processes.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "cgroup.controllers").write_text("cpuset cpu io memory pids\n")
        (tmp_path / name / "cgroup.procs").write_text("1" if pids is None else pids)
        if pids is not None:
            (tmp_path / name / "cgroup.type").touch()
    assert _parents(tmp_path, "0::/a/b\n", [f"/ {tmp_path}/v2 rw shared:9 - cgroup2 none rw"]) == expected


def test_in_v1_they_go_beneath_our_own(tmp_path):
    for name in ("cpu", "memory/b"):
        (tmp_path / name).mkdir(parents=True)
    mounts = [
        f"/ {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        f"/a {tmp_path}/memory rw - cgroup cgroup rw,memory",
        f"/elsewhere {tmp_path}/pids rw - cgroup cgroup rw,pids",
    ]
    own = "3:pids:/\n2:memory:/a/b\n1:cpu,cpuacct:/\n"
    assert _parents(tmp_path, own, mounts) == [("cpu", ("cpu",)), ("memory/b", ("memory",))]


def test_a_dead_nodes_machine_loses_its_process_and_its_cgroups(tmp_path):
    if not (parents := cgroups.find_parents()):
        pytest.skip("this process may not make cgroups")
    folder = tmp_path / secrets.token_hex(8)
    folder.mkdir()
    groups = [parent.path / f"aenv-{folder.name}" for parent in parents]

    def is_inside(group):
        return group.exists() and (group / "cgroup.procs").read_text()

    async def scenario():
        child = start_child(["sleep", "200"], folder)
        process = VmProcess(child.pid, child)
        async with cgroups.limited(parents, folder, process, cpus=1, memory_mb=128):
            await until(lambda: all(map(is_inside, groups)), "it was moved")
            await end_machines(tmp_path, but=())
            await process.wait()
            assert not any(path.exists() for path in (*groups, folder))

    asyncio.run(scenario())
