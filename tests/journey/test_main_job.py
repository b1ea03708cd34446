import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.node import CHECKOUT, scratch_node

# Asks the eight forks and their parent, in the first home.
_ASK_ALL = """AENV_HOME=$first; for one in $(aenv ls -q); do aenv exec $one sh -c "$ask"; done"""


def main_job(image: str, snapshot_url: str) -> list[str]:
    """The README's own lines, with the test's registry and bucket, as a command."""
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    (lines,) = (block for block in blocks if block.startswith("aenv pull"))
    lines = lines.replace("debian:12", image).replace("s3://bucket/snaps/s1", snapshot_url)
    script = f"""
        first=${{AENV_HOME:-}} ask='echo found $(cat /f) $(pgrep -xc sleep)'
        {{\n{lines}\n}} <<<"$ask"
        {_ASK_ALL}
    """
    return ["bash", "-ec", script]


def findings(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.startswith("found")]


# The shell in the other home, the parent and its eight forks each have the file and the sleep.
EXPECTED = ["found hi 1"] * 10


def run_main_job(programs: Path, image: str, s3, folder: Path) -> None:
    with scratch_node(folder / "home", s3.env) as node, scratch_node(folder / "other"):
        env = node.environ({"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"})
        del env["PYTHONPATH"]
        argv = main_job(image, f"s3://{s3.bucket}/{folder.name}/s1")
        done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, text=True)
        assert (done.returncode, findings(done.stdout)) == (0, EXPECTED), done.stderr + node.log()


def checkout_as_repository(folder: Path) -> Path:
    """Commit a copy of the work tree, so that the test sees changes that are not committed yet."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def installed(requirement: str, folder: Path) -> Path:
    venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", requirement], check=True)
    return folder / "bin"


def test_from_the_checkout(debian, s3, tmp_path):
    run_main_job(Path(sys.executable).parent, debian, s3, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_from_a_wheel(debian, s3, tmp_path):
    source = checkout_as_repository(tmp_path / "source")
    # This makes the wheel from the source archive, and so tests that too.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source], check=True)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    run_main_job(installed(str(wheel), tmp_path / "environment"), debian, s3, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_from_git(debian, s3, tmp_path):
    source = checkout_as_repository(tmp_path / "source")
    programs = installed(f"git+file://{source}", tmp_path / "environment")
    shutil.rmtree(source)
    run_main_job(programs, debian, s3, tmp_path)
