"""Takes a volume, a shared folder and a private network through a pause and a fork, and prints what it finds.

It imports nothing of the tests, since it also runs on the emulated host. Its argument is an empty folder.
"""

import os
import sys
from pathlib import Path

from aenv_cli.client import Client, Sandbox

# These flags of open(2) have other values on ARM64: O_DIRECTORY for `ls`, and O_DIRECT for `dd`.
WRITE = """set -e
    mkdir /shared/sub; echo guest >/shared/sub/a; mv /shared/sub/a /shared/sub/b; echo more >>/shared/sub/b
    dd if=/shared/large of=/shared/sub/copy bs=64k iflag=direct 2>/dev/null; ls /shared/sub >/v/listing
    cp /shared/large /v; httpd -h /v
"""
READ = "echo $(uname -m) $(wget -qO- http://db/listing)"
COMPARE = "sync; echo 3 >/proc/sys/vm/drop_caches; cmp /v/large /shared/large && echo same"


def sh(sandbox: Sandbox, script: str) -> str:
    return sandbox.exec(script, check=True).text.strip()


def expected(machine: str) -> list[str]:
    return ["found guest more True", *2 * [f"found {machine} b copy same"], "found same"]


def main(client: Client, folder: Path) -> None:
    (folder / "large").write_bytes(large := os.urandom(300_001))
    client.volumes.create("data", size_mb=64)
    network = client.networks.create("shop", internal=True)
    client.start("tiny", name="app", network="shop", timeout=0)
    db = client.start("tiny", name="db", network="shop", timeout=0, volumes=["/v=data", f"{folder}:/shared"])
    sh(db, WRITE)
    print("found", *(folder / "sub/b").read_text().split(), (folder / "sub/copy").read_bytes() == large)

    client.networks.pause(network)
    for one in (client.networks.resume(network), *client.networks.fork(network, timeout=0)):
        app, db = (client.sandbox(one.member(name).sandbox_id) for name in ("app", "db"))
        print("found", sh(app, READ), sh(db, COMPARE))
        client.networks.remove(one, force=True)
    with client.start("tiny", timeout=0, volumes=["/v=data", f"{folder}:/shared:ro"]) as later:
        print("found", sh(later, COMPARE))


if __name__ == "__main__":
    with Client() as client:
        main(client, Path(sys.argv[1]).absolute())
