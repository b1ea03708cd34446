import pytest

from aenv_cli.runtime.vmm.console import last_words

NOISE = "qemu: warning: netdev idle has no peer\nqemu: Expected vmdescription section, but got 0\n"


@pytest.mark.parametrize(
    ("console", "vmm", "expected"),
    [
        ("", NOISE, "it left no message"),
        ("", f"qemu: load of migration failed\n{NOISE}", "qemu: load of migration failed"),
        ("Kernel panic - not syncing\x1b\nKernel Offset: 0\n", NOISE, "Kernel panic - not syncing"),
    ],
)
def test_last_words_name_the_cause(tmp_path, console, vmm, expected):
    (tmp_path / "console.log").write_text(console)
    (tmp_path / "vmm.log").write_text(vmm)
    assert last_words(tmp_path) == expected
