import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.node import CHECKOUT, scratch_node

SCRIPT = Path(__file__).with_name("main-job.sh")


def run_main_job(programs: Path, image: str, s3, folder: Path) -> None:
    with scratch_node(folder / "home", s3.env) as node, scratch_node(folder / "other"):
        env = node.environ({"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"})
        del env["PYTHONPATH"]
        argv = ["bash", SCRIPT, image, f"s3://{s3.bucket}/{folder.name}/s1", "other"]
        done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + node.log()
        # Eight forks and the other home each have the file and the sleep.
        assert done.stdout.split() == ["hi", "1"] * 9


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
