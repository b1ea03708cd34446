import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.journey.test_main_job import EXPECTED, findings, main_job
from tests.support.node import CHECKOUT

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

# Hosts let every user open /dev/fuse, and some build machines do not. The namespace gets a usual one.
AS_NOBODY = """
mount -t tmpfs tmpfs "$HOME/dev" && mknod -m 666 "$HOME/dev/fuse" c 10 229
mount --bind "$HOME/dev/fuse" /dev/fuse
exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@"
"""
JOB_AND_STOP = '"$@"; status=$?; aenv daemon stop >&2; AENV_HOME=other aenv daemon stop >&2; exit $status'


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to become another user")
def test_after_the_install_an_ordinary_user_runs_the_main_job(debian, s3, public_folder):
    prefix, home = public_folder / "prefix", public_folder / "the user's é"
    install = [CHECKOUT / "scripts/install.sh", "--prefix", prefix]
    # The system's Python, since root's own may be in a folder that others cannot enter.
    env = {**os.environ, "PYTHON": "/usr/bin/python3", "AENV_HOME": str(public_folder / "root")}
    for _ in range(2):
        subprocess.run(install, env=env, check=True)
    assert (prefix / "share/man/man1/aenv.1").exists()

    (home / "dev").mkdir(parents=True)
    os.chown(home, 65534, 65534)
    user = {**s3.env, "HOME": str(home), "PATH": f"{prefix}/bin:/usr/bin:/bin", "AENV_NETWORK": "none"}
    job = ["bash", "-c", JOB_AND_STOP, "job", *main_job(debian, f"s3://{s3.bucket}/nobody/s1")]
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", AS_NOBODY, "sh", *job],
        env=user,
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, findings(done.stdout)) == (0, EXPECTED), done.stderr

    subprocess.run([*install, "--uninstall"], env=env, check=True)
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


def test_quickstart_shows_the_main_job():
    done = subprocess.run([CHECKOUT / "scripts/quickstart.sh"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("hi\n") == 2
    assert " ms)" in done.stderr
