"""Names beside the folder volumes for what is on its way in or out, and deleting whole trees."""

import errno
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.tasks import in_thread, step, to_the_end

# No volume's ID begins with a dot. The rest tells this process's names from those that a killed node left.
_OURS = f".{new_id()}-"


def is_in_use(path: Path) -> bool:
    return path.name.startswith(_OURS)


@asynccontextmanager
async def scratch_path(root: Path) -> AsyncIterator[Path]:
    """Yield a path that no guest can reach, and then delete whatever is there."""
    path = root / f"{_OURS}{new_id()}"
    try:
        yield path
    finally:
        if os.path.lexists(path):
            await to_the_end(delete_tree(path))


# A guest can nest directories deeper than Python's own walks can go.
async def _run(*command: str | Path) -> subprocess.CompletedProcess[bytes]:
    return await in_thread(lambda _: subprocess.run(command, capture_output=True, check=False))


async def delete_tree(path: Path) -> None:
    done = await _run("rm", "-rf", "--one-file-system", "--", path)
    if done.returncode and os.path.lexists(path):
        with step(f"delete {path}"):
            raise OSError(errno.EIO, done.stderr.decode(errors="replace").strip().partition("\n")[0][-200:])


async def measure_tree(path: Path) -> int:
    """Files that vanish meanwhile make `du` fail, but it still gives the sum of the rest."""
    return int((await _run("du", "-s", "--block-size=1", "--", path)).stdout.partition(b"\t")[0] or 0)
