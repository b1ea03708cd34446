"""The stand-in does what a real guest would, or says that it cannot."""

import asyncio
import random

import pytest

from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError, Incompatible
from aenv_cli.runtime.maintenance.doctor import diagnose
from aenv_cli.runtime.vmm import check_restorable, choose_vmm
from aenv_cli.runtime.vmm.stand_in import StandIn
from tests.support.guests import sh


@pytest.mark.parametrize(
    ("script", "stdout", "status"),
    [
        ("echo 'a  b' c", b"a  b c\n", 0),
        ("echo 1 >/f; echo 2 >>/f; echo 3 >/dev/shm/f; cat /f /dev/shm/f", b"1\n2\n3\n", 0),
        ("echo 1 >/f; dd if=/f of=/g conv=fsync; rm /f; dd if=/g; cat /f", b"1\n", 1),
        ("false; true", b"", 0),
        ("exit 7; echo late", b"", 7),
        *((script, b"", 127) for script in ("ls", "echo $HOME", "echo a | cat", "true && true", "true &")),
    ],
)
def test_scripts(sandbox, script, stdout, status):
    done = sandbox.exec(script)
    assert (done.stdout, done.exit_code, bool(done.stderr)) == (stdout, status, status in (1, 127))


def test_data_larger_than_a_window_goes_both_ways(sandbox):
    data = random.Random(1).randbytes(1 << 20)
    assert sandbox.exec(["cat"], input=data).stdout == data
    sh(sandbox, "cat >/dev/shm/data", input=data)
    assert sandbox.exec(["cat", "/dev/shm/data"]).stdout == data


def test_a_command_ends_by_a_signal_or_its_time_limit(sandbox):
    with sandbox.spawn("sleep 999") as process:
        process.signal(9)
        assert process.wait().exit_code == 137
    assert sandbox.exec("sleep 999", timeout=0.1).exit_code == 137


def test_a_request_that_it_does_not_serve_fails(sandbox):
    with pytest.raises(AenvError, match="not implemented"):
        sandbox.spawn("true", terminal=(80, 24))


def test_only_its_own_name_chooses_it_and_the_doctor_objects(tmp_path):
    real = asyncio.run(choose_vmm(Settings())).vmm
    assert not isinstance(real, StandIn)
    with pytest.raises(Incompatible, match="by stand-in"):
        check_restorable("saved", StandIn().platform, real.platform)
    findings = asyncio.run(diagnose(Home.at(tmp_path), Settings(vmm="stand-in", network="none"), fix=False))
    assert [one.status for one in findings if one.name == "vmm"] == ["error"]
