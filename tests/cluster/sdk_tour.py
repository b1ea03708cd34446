"""A short tour with E2B's SDK. It is a script, because the SDK's threads must start in the closed network."""

import httpx
from e2b import Sandbox

sandbox = Sandbox.create("with-bash", metadata={"tour": "short"})
echo = sandbox.commands.run("cat", background=True, stdin=True)
sandbox.commands.send_stdin(echo.pid, "through three nodes")
sandbox.commands.close_stdin(echo.pid)
assert echo.wait().stdout == "through three nodes"

sandbox.files.write("/note", "kept")
for _ in range(3):
    assert httpx.get(sandbox.download_url("/note"), trust_env=False, timeout=60).text == "kept"
assert sandbox.pause()
assert Sandbox.connect(sandbox.sandbox_id).files.read("/note") == "kept"
assert Sandbox.create(sandbox.create_snapshot().snapshot_id).files.read("/note") == "kept"
assert len(Sandbox.list().next_items()) == 2

assert sandbox.kill()
for _ in range(3):
    assert not sandbox.is_running()
