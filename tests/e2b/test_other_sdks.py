import os
import subprocess
import sys
from pathlib import Path

from tests.support.sdks import OLDER_PYTHON_SDK, javascript_sdk, older_python_sdk

HERE = Path(__file__).parent


def output_of(*argv, **env) -> str:
    done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_older_python_sdk(server):
    shown = output_of(sys.executable, HERE / "older_client.py", PYTHONPATH=str(older_python_sdk()))
    assert shown == OLDER_PYTHON_SDK


def test_javascript_sdk(server):
    assert output_of("node", HERE / "client.cjs", NODE_PATH=str(javascript_sdk())) == "done"
