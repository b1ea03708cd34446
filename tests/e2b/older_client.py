"""Real work with an SDK that frameworks pin, which speaks the first generation of routes."""

import asyncio
import urllib.request
from importlib.metadata import version

from e2b import AsyncSandbox, CommandExitException, Sandbox, SandboxQuery, TimeoutException


def raised(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


async def go_on(sandbox_id, pid):
    sandbox = await AsyncSandbox.connect(sandbox_id)
    handle = await sandbox.commands.connect(pid)
    await sandbox.commands.send_stdin(pid, "resumed\n")
    assert (await handle.wait()).stdout == "resumed\n"
    assert await sandbox.kill()


sandbox = Sandbox.create(metadata={"sdk": "older"}, secure=False)
watcher = sandbox.files.watch_dir(".")
sandbox.files.write("sum.py", "open('sum', 'w').write(str(sum(range(101))))")
assert watcher.get_new_events()[0].name == "sum.py"
sandbox.commands.run("python3 sum.py")
assert sandbox.files.read("sum") == "5050"
assert urllib.request.urlopen(sandbox.download_url("sum")).read() == b"5050"
assert "sum" in [entry.name for entry in sandbox.files.list(".")]
assert raised(CommandExitException, lambda: sandbox.commands.run("exit 7")).exit_code == 7
raised(TimeoutException, lambda: sandbox.commands.run("sleep 500", timeout=1))
(listed,) = Sandbox.list(SandboxQuery(metadata={"sdk": "older"})).next_items()
assert listed.sandbox_id == sandbox.sandbox_id
waiting = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0)
waiting.disconnect()
sandbox.pause()
assert not sandbox.is_running()
asyncio.run(go_on(sandbox.sandbox_id, waiting.pid))
print(version("e2b"))
