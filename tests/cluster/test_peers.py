"""Real guests, whose blocks come from peers that lie or die."""

import re
from concurrent.futures import ThreadPoolExecutor

from aenv_cli.overlaybd import Layer
from tests.cluster.harness import patiently
from tests.support.guests import eventually, fill, sh

SUMS = "md5sum /data /dev/shm/data"
LIMIT = 1 << 20


def damage(path) -> None:
    """Change a byte in each block of a layer's data."""
    with Layer.open(path) as layer, open(path, "r+b") as file:
        data = layer.index.without_zeros()
        for position, length in zip(data.positions.tolist(), data.lengths.tolist(), strict=True):
            for offset in range(position, position + length, 16 << 10):
                file.seek(offset)
                changed = bytes([file.read(1)[0] ^ 0xFF])
                file.seek(offset)
                file.write(changed)


def test_a_peer_that_serves_damaged_blocks_and_one_that_is_killed_change_no_checksum(cluster):
    liar, doomed, reader = cluster.hosts
    cluster.open_only(liar)
    templates = set(liar.home.layers.glob("*.lsmt"))
    with patiently(lambda: liar.remote.start("tiny")) as sandbox:
        fill(sandbox, "/data", 8)
        fill(sandbox, "/dev/shm/data", 8)
        sums = sh(sandbox, f"{SUMS}; sync; echo 3 >/proc/sys/vm/drop_caches")
        saved = sandbox.snapshot()
    eventually(lambda: not any(one.metric("aenv_peers_resting") for one in cluster.hosts))
    for path in set(liar.home.layers.glob("*.lsmt")) - templates:
        damage(path)

    cluster.open_only(doomed)
    with patiently(lambda: doomed.remote.start(saved)) as sandbox:
        assert sh(sandbox, SUMS) == sums
    assert f"{liar.id} for blocks for now: it has sent blocks that do not match" in doomed.log()

    cluster.open_only(reader)
    sandbox = patiently(lambda: reader.remote.start(saved))
    from_store = reader.block_bytes("from_store")
    # Its link stops in the middle of some answer, and the host dies before that goes on.
    rule = f"ip daddr {reader.namespace.address} tcp sport 8000 quota over {LIMIT} bytes counter drop"
    chain = f"chain output {{ type filter hook output priority 0; {rule}; }}"
    doomed.namespace.run("nft", "-f", "-", input=f"table ip partition {{\n{chain}\n}}\n")
    doomed.is_cut_off = True
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(sh, sandbox, SUMS)
        eventually(lambda: re.search("packets [1-9]", doomed.namespace.run("nft", "list", "ruleset").stdout))
        doomed.kill_host()
        assert reading.result() == sums
    assert reader.block_bytes("from_store") - from_store > 8 * LIMIT
