"""An extension that acts on a real guest's network."""

import json
import sys

import pytest

from tests.support.netns import needs_namespaces
from tests.support.seeds import seed_home

pytestmark = [needs_namespaces, pytest.mark.long]


def test_an_extension_changes_one_sandboxs_namespace_and_its_boot(world, host, tmp_path, pytestconfig):
    seed_home(tmp_path / "home", "tiny", {"AENV_MEMORY_MB": "256"})
    scenario = ("env", "-C", pytestconfig.rootpath, sys.executable, "-m", "tests.network.extension_scenario")
    assert json.loads(host.run(*scenario, tmp_path / "home", timeout=900).stdout) == {
        "blocked": "- other",
        "arguments": ["from.caller=1", "from.hook=1"],
        "slot is gone": True,
    }
