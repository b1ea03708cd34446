"""Real programs at work in a shared folder, as a user who is not root."""

import sqlite3
import subprocess
import zipfile
from contextlib import closing

import pytest

from tests.support.node import scratch_node

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

GIT = """
git init -q -b main . && git config user.name a && git config user.email a@localhost
echo one >a && ln -s a link && printf '#!/bin/sh\necho ran' >tool && chmod +x tool
git add . && git commit -qm one && git checkout -qb side && git mv a b && git commit -qm two
git checkout -q main && git merge -q side && git gc -q && git clone -q . copy && copy/tool
git status --short
"""
SQLITE = """
import os, sqlite3, sys
def connect():
    return sqlite3.connect("data.db", timeout=300, isolation_level=None)
first = connect()
first.executescript(f"PRAGMA journal_mode={sys.argv[1]}; CREATE TABLE counter AS SELECT 0 AS n")
first.close()
child = os.fork()
database = connect()
for _ in range(20):
    database.execute("UPDATE counter SET n = n + 1")
database.close()
sys.exit(child and os.wait()[1])
"""
FILES = """
import fcntl, mmap, os, shutil, socket, tempfile
with open("mapped", "w+b") as file:
    file.truncate(3 << 20)
    with mmap.mmap(file.fileno(), 0) as memory:
        memory[:5], memory[-4:] = b"first", b"last"
        memory.flush()
    os.posix_fallocate(file.fileno(), 0, 3 << 20)
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        fcntl.flock(os.open("mapped", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        raise SystemExit("locked twice")
    except BlockingIOError:
        pass
with tempfile.TemporaryFile(dir=".") as nameless:
    nameless.write(b"text")
    nameless.seek(0)
    assert nameless.read() == b"text" and os.fstat(nameless.fileno()).st_nlink == 0
with open("log", "a+b") as log:
    log.write(b"line")
    log.seek(0)
    assert log.read() == b"line"
shutil.copy2("mapped", "copy")
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
    server.bind("socket"), server.listen(), client.connect("socket")
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    (root / "work").mkdir()
    (root / "work").chmod(0o777)
    with scratch_node(root / "home", template="base") as node:
        yield node.client.start("base", timeout=0, volumes=[f"{root}/work:/work"]), root / "work"


@pytest.fixture
def place(shared, request):
    """Return a way to run a command in a new directory, and that directory on the host."""
    (sandbox, work), name = shared, request.node.name
    sandbox.exec(["mkdir", f"/work/{name}"], check=True)
    return lambda *argv: sandbox.exec(argv, cwd=f"/work/{name}", check=True).text, work / name


def test_git(place):
    run, folder = place
    assert run("sh", "-ec", GIT) == "ran\n?? copy/\n"
    subprocess.run(["git", f"--git-dir={folder}/.git", "fsck", "--strict"], check=True)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_two_processes_share_a_sqlite_database(place, journal):
    run, folder = place
    run("python3", "-c", SQLITE, journal)
    with closing(sqlite3.connect(folder / "data.db")) as database:
        assert database.execute("SELECT * FROM counter, pragma_integrity_check").fetchall() == [(40, "ok")]


def test_pip_upgrades_a_package(place):
    run, folder = place
    for version in "12":
        with zipfile.ZipFile(folder / (wheel := f"one-{version}-py3-none-any.whl"), "w") as archive:
            archive.writestr("one/__init__.py", f"print({version})")
            info = f"one-{version}.dist-info"
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: one\nVersion: {version}\n")
            archive.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            archive.writestr(f"{info}/RECORD", "")
        run(
            "env", f"PYTHONUSERBASE=/work/{folder.name}/site", "pip", "install", "--user", "--no-index", wheel
        )
        assert run("env", "PYTHONUSERBASE=site", "python3", "-c", "import one") == f"{version}\n"
    assert sorted(one.name for one in folder.glob("site/lib/*/site-packages/*")) == ["one", "one-2.dist-info"]


def test_mappings_locks_nameless_files_and_sockets(place):
    run, folder = place
    run("python3", "-c", FILES)
    assert (folder / "copy").read_bytes() == b"first" + bytes((3 << 20) - 9) + b"last"
