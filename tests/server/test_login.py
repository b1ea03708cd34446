"""The script that puts PATH back, run by the host's own shells after a stand-in for the profile."""

import shutil
import subprocess

import pytest

from aenv_cli.runtime.agent import Command
from aenv_cli.server.envd.login import as_asked, keeping_path


@pytest.mark.parametrize("shell", [["bash"], ["dash"], ["busybox", "sh"]], ids=" ".join)
@pytest.mark.parametrize(
    ("wanted", "after_profile", "expected"),
    [
        pytest.param("/opt:/bin", "/opt:/bin", "/opt:/bin", id="untouched"),
        pytest.param("/opt:/bin", "/env:/opt:/bin:/games", "/env:/opt:/bin:/games", id="extended"),
        pytest.param("/opt:/bin", "/usr/bin:/bin", "/opt:/bin:/usr/bin", id="reset"),
        pytest.param("/opt:/bin", "/env:/bin:/games", "/env:/opt:/bin:/games", id="reset-then-extended"),
        pytest.param("/a:/b:/bin", "/b:/bin", "/b:/a:/b:/bin", id="profile-prefers-one"),
        pytest.param("/opt", "/only", "/only:/opt", id="no-system-folder"),
        pytest.param("/opt", "", "/opt", id="emptied"),
        pytest.param("/a b/*:/$(x)'", "/bin", "/a b/*:/$(x)':/bin", id="odd-names"),
    ],
)
def test_path_after_the_profile(shell, wanted, after_profile, expected):
    program = shutil.which(shell[0]) or pytest.skip(f"{shell[0]} is not installed")
    asked = Command(["/bin/bash", "-l", "-c", 'printf %s "$PATH${AENV_LOGIN-}${_dir-}"'], {"PATH": wanted})
    command = keeping_path(asked)
    argv = [program, *shell[1:], "-c", f'set -eu; PATH="{after_profile}"\n{command.argv[3]}']
    assert subprocess.run(argv, env=command.env, capture_output=True, text=True).stdout == expected
    assert as_asked(command) == asked


def test_other_commands_run_as_given():
    command = Command(["python3", "-l", "-c", "pass"], {"PATH": "/bin"})
    assert keeping_path(command) is command
