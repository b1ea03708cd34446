import pytest

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.runtime.templates.builtin import BUILTINS
from tests.support.oci import Layout, tar_of

(FOREIGN,) = set(Architecture) - {HOST}
# Whatever VMM the other tests are told to use, the other architecture needs QEMU's emulation.
EMULATION = {"AENV_VMM": "qemu", "AENV_ACCELERATOR": "emulation"}


@pytest.fixture(scope="package")
def both(tmp_path_factory) -> str:
    """An image of BusyBox for each platform. Its label `for` says which."""
    layout = Layout(tmp_path_factory.mktemp("layout"))
    images = [
        layout.add_image(
            [BUILTINS["tiny"](one).layers[0].read_bytes(), tar_of({"for": one.encode()})],
            {"Labels": {"for": one}, "Cmd": ["sleep", "99"]},
            compression="",
            architecture=one,
        )
        for one in Architecture
    ]
    layout.tag(images[list(Architecture).index(FOREIGN)], "foreign")
    return layout.tag(layout.add_index(images), "both")
