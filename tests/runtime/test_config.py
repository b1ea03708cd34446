import pytest

from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError

CLEAN = 'vmm = "qemu"\nmemory_mb = 512\nopen_to_guests = ["host:8000"]\n'
EXPECTED = Settings(vmm="qemu", memory_mb=512, open_to_guests=("host:8000",))


def load(tmp_path, content: bytes, **environ):
    (tmp_path / "config.toml").write_bytes(content)
    return Settings.load(Home.at(tmp_path), environ)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="crlf-and-bom"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace('vmm = "qemu"', 'VMM = "QEMU"').encode(), id="capitals"),
        pytest.param(CLEAN.replace("memory_mb = 512", 'memory-mb = "512"').encode(), id="dash-and-quotes"),
        pytest.param(f"version = 1\n{CLEAN}".encode(), id="version"),
    ],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == EXPECTED


def test_variables_override_the_file(tmp_path):
    settings = load(
        tmp_path, CLEAN.encode(), AENV_MEMORY_MB="2048", AENV_OPEN_TO_GUESTS="a:1, b:2", AENV_VMM=""
    )
    assert (settings.memory_mb, settings.open_to_guests, settings.vmm) == (2048, ("a:1", "b:2"), "qemu")


@pytest.mark.parametrize(
    ("content", "message", "hint"),
    [
        (b"memroy_mb = 1", "unknown key 'memroy_mb'", "'memory_mb'"),
        (b'vmm = "firecraker"', "vmm: 'firecraker' is not one of", "'firecracker'"),
        (b'memory_mb = "1G"', "memory_mb: '1G' is not a whole number", "1024"),
        (b"memory_mb = 16", "from 128 up", "1024"),
        (b"vmm = qemu", "line 1", "quotes"),
        (b'\nkernel = "\xe9"', "line 2 is not UTF-8", "UTF-8"),
        (b"version = 2", "version 2", "upgrade"),
    ],
)
def test_mistake_names_the_file_the_key_and_a_way_out(tmp_path, content, message, hint):
    with pytest.raises(AenvError) as caught:
        load(tmp_path, content)
    assert caught.value.message.startswith(f"{tmp_path}/config.toml")
    assert message in caught.value.message
    assert hint in caught.value.hint
