import os
import random
import stat

from tests.cli.checks import failure


def described(root):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        if path.is_symlink():
            found[str(path.relative_to(root))] = os.readlink(path)
        else:
            content = path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = (status.st_mode, status.st_mtime_ns, content)
    return found


def test_a_tree_goes_there_and_back_without_tar(node, web, tmp_path):
    source = tmp_path / "mon projet"
    (source / "deep/empty").mkdir(parents=True)
    for number in range(70):
        (source / f"deep/{number}").write_text("x" * number)
    (source / os.fsdecode(b"caf\xe9 \n$x")).write_bytes(random.Random(0).randbytes(3_000_000))
    (source / "run").touch(0o750)
    (source / "link").symlink_to("/etc/passwd")
    (source / "dangling").symlink_to("nowhere")
    (source / "deep").chmod(0o555)
    expected = described(source)
    os.mkfifo(source / "pipe")
    web.exec("rm /bin/tar", check=True)

    assert "left out" in node.aenv("cp", "mon projet", "web:/tmp", cwd=tmp_path).stderr
    node.aenv("cp", f"{source}/.", "web:/tmp/mon projet")
    node.aenv("cp", "web:/tmp/mon projet", tmp_path / "back")
    assert described(tmp_path / "back") == expected


def test_upload_and_download_follow_agentenvs_rules(node, web, tmp_path):
    (tmp_path / "a.txt").write_text("new")
    node.aenv("upload", "--user", "nobody", "web", tmp_path / "a.txt", "/tmp/made/up/")
    node.aenv("upload", "--user", "root", "web", tmp_path / "a.txt", "b.txt")
    assert web.exec("stat -c %U /tmp/made/up/a.txt; cat /root/b.txt").text == "nobody\nnew"

    web.exec("echo theirs > /tmp/a.txt; chmod 4755 /tmp/a.txt")
    assert "--force" in failure(node.aenv("download", "web", "/tmp/a.txt", cwd=tmp_path, check=False))
    node.aenv("download", "--force", "web", "/tmp/a.txt", cwd=tmp_path)
    assert (tmp_path / "a.txt").read_text() == "theirs\n"
    assert stat.S_IMODE((tmp_path / "a.txt").stat().st_mode) == 0o755


def test_a_failed_copy_makes_nothing(node, web, tmp_path):
    assert "no such file" in failure(node.aenv("cp", "web:/absent", f"{tmp_path}/new/", check=False))
    assert "neither a file nor" in failure(node.aenv("cp", "web:/dev/zero", tmp_path, check=False))
    assert "cannot read" in failure(node.aenv("cp", tmp_path / "absent", "web:/tmp", check=False))
    assert list(tmp_path.iterdir()) == []

    (tmp_path / "big").write_bytes(bytes(20 << 20))
    web.exec("mkdir /small; mount -t tmpfs -o size=1m none /small; echo old > /small/big", check=True)
    done = node.aenv("cp", tmp_path / "big", "web:/small", check=False)
    assert done.returncode == 1 and "no space left" in done.stderr
    assert web.exec("ls -A /small; cat /small/big").text == "big\nold\n"


def test_a_link_from_an_earlier_copy_is_never_followed(node, web, tmp_path):
    (tmp_path / "outside").mkdir()
    web.exec(["sh", "-c", 'mkdir /out; ln -s "$0" /out/door', str(tmp_path / "outside")], check=True)
    node.aenv("cp", "web:/out", tmp_path)
    web.exec("rm /out/door; mkdir /out/door; echo x > /out/door/planted", check=True)
    assert "cannot replace" in failure(node.aenv("cp", "web:/out", tmp_path, check=False))
    assert list((tmp_path / "outside").iterdir()) == []
