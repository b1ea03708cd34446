"""What a project's block volumes store."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aenv_cli.errors import NotFound
from aenv_cli.runtime.volumes.contents import Contents
from aenv_cli.runtime.volumes.directory import Directory


@asynccontextmanager
async def volume_layers(directory: Directory, contents: Contents, project: str) -> AsyncIterator[set[str]]:
    """Yield the layers of their contents as last saved, which stay during the block."""
    async with AsyncExitStack() as stack:
        layers: set[str] = set()
        for volume in await directory.all():
            if volume.project == project and volume.snapshot_id:
                with suppress(NotFound):  # It has just been removed or rewritten.
                    layers.update((await stack.enter_async_context(contents.of(volume))).manifest.layers)
        yield layers
