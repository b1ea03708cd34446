"""Seeded mutations on every run, and with --long the fuzzers that follow coverage."""

import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from aenv_cli.errors import AenvError
from aenv_cli.runtime.agent import wire
from tests.fuzz.targets import TARGETS
from tests.support.node import CHECKOUT

SECONDS = int(os.environ.get("TEST_FUZZ_SECONDS", 600))
MUTATIONS = 1500
_EDGES = (b"\0", b"\xff", b"\x7f", b"\x80", b"\xff" * 8, b"-", b"9" * 20, b"\n", b"/", b"..", b"${", b"\\")


def mutated(seed: bytes, chance: random.Random) -> bytes:
    data = bytearray(seed)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at, new = chance.randrange(len(data) + 1), chance.choice((chance.randbytes(1), chance.choice(_EDGES)))
        data[at : at + chance.choice((len(new), len(new), len(new), 0, 9))] = new
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_read_or_refused(name):
    target, chance, accepted = TARGETS[name], random.Random(name), 0
    seeds = target.seeds()
    for _ in range(MUTATIONS):
        with suppress(AenvError):
            target.parse(mutated(chance.choice(seeds), chance))
            accepted += 1
    # Otherwise the mutations reach only the first check, or none.
    assert MUTATIONS / 50 < accepted < MUTATIONS


def fuzz(command, seeds, folder):
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    limits = [f"-max_total_time={SECONDS}", "-timeout=30", "-rss_limit_mb=1024", "-seed=1"]
    done = subprocess.run(
        [*command, corpus, *limits, f"-artifact_prefix={folder}/"],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1500:]
    print(re.findall(r"Done \d+ runs.*", done.stderr)[-1])


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize("name", TARGETS)
def test_atheris_finds_nothing(name, tmp_path):
    pytest.importorskip("atheris", reason="needs `pip install atheris`")
    fuzz([sys.executable, "-m", "tests.fuzz", name], TARGETS[name].seeds(), tmp_path)


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 300)
def test_libfuzzer_finds_nothing_in_the_agents_parser(tmp_path):
    if not (clang := shutil.which("clang") or shutil.which("clang-14")):
        pytest.skip("needs clang, with libFuzzer")
    flags = ["-O1", "-g", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-Iguest"]
    sources = ["guest/frame.c", "tests/agent/frame_fuzzer.c"]
    subprocess.run([clang, *flags, *sources, "-o", tmp_path / "fuzzer"], cwd=CHECKOUT, check=True)
    seed = b"\x10" + wire.encode_frame(wire.Frame(1, 0, wire.Type.OPEN, 0, wire.pack(2, "a", "b", "c", 0, 0)))
    fuzz([tmp_path / "fuzzer"], [seed, seed + wire.HELLO_START], tmp_path)
