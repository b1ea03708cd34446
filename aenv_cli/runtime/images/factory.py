"""Making images: from a registry, from an archive, from a build context and from a container.

Each gets the size of a container without limits, so that the first one starts without another boot.
"""

import asyncio
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from aenv_cli.architectures import Architecture
from aenv_cli.errors import AenvError
from aenv_cli.registry.access import Access
from aenv_cli.registry.archives import EXPORT_AGAIN, plain_copy
from aenv_cli.registry.images import read_architecture, resolve_digest
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import ImageConfig, Manifest
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.registry.reference import as_image, parse_image
from aenv_cli.registry.sources import images_in
from aenv_cli.runtime.build import Builds
from aenv_cli.runtime.build.log import BuildLog
from aenv_cli.runtime.images.context import ContextPlan
from aenv_cli.runtime.images.image import Image, pulled_from
from aenv_cli.runtime.images.service import Images, tag_of
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import Snapshot, new_id
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.snapshot.service import Snapshots, derive
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS, Transfers
from aenv_cli.runtime.tasks import in_thread, step
from aenv_cli.runtime.templates import Readiness, Recipe, Shape, Templates


class ImageFactory:
    def __init__(
        self,
        images: Images,
        snapshots: Snapshots,
        layers: LayerStore,
        transfers: Transfers,
        templates: Templates,
        builds: Builds,
        sandboxes: Sandboxes,
        shape: Callable[[], Shape],
    ) -> None:
        self._images = images
        self._snapshots = snapshots
        self._layers = layers
        self._transfers = transfers
        self._templates = templates
        self._builds = builds
        self._sandboxes = sandboxes
        self._shape = shape

    def _shape_for(self, architecture: Architecture | None) -> Shape:
        return self._templates.settled(replace(self._shape(), architecture=architecture))

    async def pull(
        self, reference: str, access: Access, progress: Progress, architecture: Architecture | None = None
    ) -> Image:
        wanted, shape = parse_image(reference), self._shape_for(architecture)
        digest = await in_thread(lambda _: resolve_digest(str(wanted), access))
        known = self._images.with_digest(replace(wanted, digest=digest), shape.architecture)
        if known and self._is_plain_and_local(known.snapshot.manifest):
            snapshot = known.snapshot
        else:
            snapshot = await self._templates.pull(Recipe(str(wanted), shape), "", access, progress)
        return await self._finish(snapshot, [wanted.familiar], "pull")

    def _is_plain_and_local(self, manifest: Manifest) -> bool:
        """A disk that is read on demand is pulled again, which renews the login for those reads."""
        is_local = all(map(self._layers.is_local, manifest.disk.layers))
        return is_local and not (manifest.start_cmd or manifest.init)

    async def load(self, archive: AsyncIterable[bytes], progress: Progress) -> list[tuple[Image, list[str]]]:
        """Return each image of a `docker save` or of an OCI layout's tar, with the tags that it came with."""
        loaded, access = [], NODE_ACCESS.model_copy(update={"project": current_project()})
        async with self._plain_tar(archive) as path:
            for source, names in await in_thread(lambda _: images_in(path)):
                tags = [tag_of(name) for name in names]
                shape = self._shape_for(await asyncio.to_thread(read_architecture, str(source), access))
                cold = await self._templates.cold(str(source), shape, access, progress)
                # The path differs each time, and the same image must get the same ID.
                manifest = derive(cold.manifest, image=cold.manifest.image_digest)
                progress(Step(tags[0] if tags else manifest.image, "Booting"))
                with self._snapshots.pinning(cold.id):
                    snapshot = await self._templates.baked(manifest, "template", Readiness())
                loaded.append((await self._finish(snapshot, tags, "load"), tags))
        return loaded

    async def import_files(
        self,
        archive: AsyncIterable[bytes],
        config: ImageConfig,
        tags: Sequence[str],
        notes: Mapping[str, str],
        architecture: Architecture | None = None,
    ) -> Image:
        """Make an image of a tar of a root file system."""
        async with self._plain_tar(archive) as path:
            with self._layers.lease() as lease, step("import the archive"):
                manifest = await self._templates.disks.manifest_of_tar(
                    path, self._shape_for(architecture), lease
                )
                return await self._add(derive(manifest, config=config, labels=notes), tags, "import")

    async def commit(
        self, sandbox_id: str, config: ImageConfig, tags: Sequence[str], notes: Mapping[str, str]
    ) -> Image:
        """Make an image of a container's files. As in Docker, it has none of the processes."""
        parent = self._sandboxes.find(sandbox_id).template_id
        with ExitStack() as pins:
            disk = await self._sandboxes.newest_disk(sandbox_id)
            pins.enter_context(self._snapshots.pinning(disk.id))
            disk = await self._transfers.synced(disk)
            pins.enter_context(self._snapshots.pinning(disk.id))
            shape, saved = self._shape(), self._snapshots.get(disk.id).manifest
            size = {"cpus": shape.cpus or saved.cpus, "memory_mb": shape.memory_mb or saved.memory_mb}
            manifest = derive(saved, frozen=None, parent=parent, config=config, labels=notes, **size)
            return await self._add(manifest.without_volumes(), tags, "tag")

    async def build(
        self,
        context: AsyncIterable[bytes],
        plan: ContextPlan,
        tags: Sequence[str],
        access: Access,
        log: BuildLog,
    ) -> Image:
        async def locate(source: str, architecture: Architecture) -> str:
            image = self._images.look_up(source) if source != "scratch" else None
            if image and image.snapshot.manifest.architecture != architecture:
                return source  # Its registry may have the other.
            if image and plan.pull and (origin := pulled_from(image.snapshot)):
                # Only under the name that it was pulled by: no registry knows the tags given here.
                wanted = as_image(source)
                if wanted and wanted.familiar_repository == origin.familiar_repository:
                    image = await self.pull(source, access, log.progress, architecture)
            return image.snapshot.id if image else source

        async with self._uploaded(context) as key:
            ready = replace(plan, context=key, shape=self._shape_for(plan.shape.architecture), locate=locate)
            snapshot = await self._builds.run(ready, access, log)
        return await self._finish(snapshot, tags, "tag")

    async def _add(self, manifest: Manifest, tags: Sequence[str], event: str) -> Image:
        """The template has no memory, so it boots when it is first started, and only then."""
        snapshot = self._snapshots.add(Snapshot(manifest=manifest, kind="template"))
        return await self._finish(snapshot, tags, event)

    async def _finish(self, snapshot: Snapshot, tags: Sequence[str], event: str) -> Image:
        for tag in tags:
            self._images.tag(snapshot.id, tag, event)
        await self._snapshots.flush()
        return self._images.of(self._snapshots.get(snapshot.id))

    @asynccontextmanager
    async def _uploaded(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
        uploads, key = self._builds.uploads, new_id()
        try:
            await uploads.receive(key, chunks)
            yield key
        finally:
            uploads.discard(key)

    @asynccontextmanager
    async def _plain_tar(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[Path]:
        uploads = self._builds.uploads
        async with self._uploaded(chunks) as key:
            with ExitStack() as files:
                copy = plain_copy(uploads.path(key), "the archive", uploads.folder)
                path = await in_thread(lambda _: files.enter_context(copy))
                try:
                    yield path
                except AenvError as error:  # The path means nothing to the caller.
                    message = re.sub(rf"[\w-]+:{re.escape(str(path))}(:@\d+)?", "the archive", error.message)
                    error.message, error.args = message, (message,)
                    error.hint = "save it again" if error.hint == EXPORT_AGAIN else error.hint
                    raise
