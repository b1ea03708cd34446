"""Finding, tagging and removing images.

A tag that Docker gives is a name in the catalog, such as `app:latest`. A name of aenv's without a tag, such
as `app`, counts as `app:latest` too. Where that would mislead, it is `app:default`, as for E2B's SDKs.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aenv_cli.architectures import Architecture
from aenv_cli.errors import Conflict, InvalidInput, NotFound
from aenv_cli.observers import Observers
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.reference import LATEST, ImageRef, as_image, default_name, parse_image
from aenv_cli.runtime.build.names import DEFAULT_TAG, split_tag
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.catalog.snapshots import check_is_own
from aenv_cli.runtime.images.image import Image, pulled_from
from aenv_cli.runtime.projects import current_project, sees
from aenv_cli.runtime.records import Sandbox, Snapshot, check_name
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.templates import Templates
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.runtime.templates.platforms import with_warning

_ID = re.compile(r"(sha256:)?[0-9a-f]{12,64}")


@dataclass
class Removal:
    untagged: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)


def tag_of(text: str) -> str:
    """Return the name in the catalog for a tag that is to be given."""
    reference = parse_image(text)
    if reference.digest or reference.familiar_repository == "sha256":
        raise InvalidInput(f"invalid tag {text!r}: it would be taken for a digest or an ID")
    check_name(reference.familiar)
    return reference.familiar


class Images:
    def __init__(
        self, catalog: Catalog, snapshots: Snapshots, templates: Templates, layers: LayerStore
    ) -> None:
        self._catalog = catalog
        self._table = catalog.snapshots
        self._snapshots = snapshots
        self._templates = templates
        self._layers = layers
        # Told of Docker's word for what happened, the image's ID, and the name that it happened under.
        self.on_event = Observers[[str, str, str]]()

    def of(self, snapshot: Snapshot) -> Image:
        spelled = {name: self._spelling(name, snapshot) for name in snapshot.names}
        return Image(snapshot, {name: spelling for name, spelling in spelled.items() if spelling})

    def _spelling(self, name: str, snapshot: Snapshot) -> str:
        if not (reference := as_image(name)):
            return ""
        if split_tag(name)[1]:
            return reference.familiar
        # `aenv pull python:3.12` makes the template `python`.
        source = pulled_from(snapshot)
        is_other_tag = source and source.tag != LATEST and default_name(str(source)) == name
        if is_other_tag or self._table.named(reference.familiar):
            return replace(reference, tag=DEFAULT_TAG).familiar
        return reference.familiar

    def newest_first(self) -> Iterator[Image]:
        """Docker cannot spell a project's names, so the operator gets only its own."""
        rows = self._snapshots.newest_first(["template", "snapshot"])
        return (self.of(one) for one in rows if one.project in ("", current_project()))

    def parent(self, image: Image) -> Image | None:
        parent = self._snapshots.exactly(image.snapshot.manifest.parent or "")
        return self.of(parent) if parent else None

    def ancestry(self, image: Image) -> list[Image]:
        """Return an image, and the images that it descends from, nearest first."""
        line = {image.id: image}
        while (parent := self.parent(image)) and parent.id not in line:
            image = line[parent.id] = parent
        return list(line.values())

    def size(self, image: Image) -> int:
        """Count the bytes of its disk's layers, also of those that other images share."""
        return sum(map(self._layer_size, image.snapshot.manifest.disk.layers))

    def _layer_size(self, layer: str) -> int:
        with suppress(FileNotFoundError):
            return self._layers.path(layer).stat().st_size
        return next((copy.size for copy in self._layers.copies(layer)), 0)

    def look_up(self, reference: str) -> Image | None:
        if named := self._named(reference):
            return named[0]
        if (parsed := as_image(reference)) and parsed.digest:
            return self.with_digest(parsed, self._templates.default_architecture) or self.with_digest(parsed)
        found = self._table.with_prefix(reference)
        return self.of(found) if found else None

    def with_digest(self, reference: ImageRef, architecture: Architecture | None = None) -> Image | None:
        """An index's digest stands for an image of each platform."""
        pulled = (image for image in self.newest_first() if reference.familiar in image.digests)
        return next(
            (one for one in pulled if architecture in (None, one.snapshot.manifest.architecture)), None
        )

    def _named(self, reference: str) -> tuple[Image, str] | None:
        """Return the image that has this name in any spelling, and the name as the catalog has it."""
        parsed = as_image(reference)
        for name in _names_for(reference):
            if snapshot := self._table.named(name):
                image = self.of(snapshot)
                if name == reference or (parsed and image.spellings.get(name) == parsed.familiar):
                    return image, name
        return None

    def find(self, reference: str) -> Image:
        if image := self.look_up(reference):
            return image
        parsed = None if _ID.fullmatch(reference) else as_image(reference)
        raise NotFound(f"No such image: {parsed.familiar if parsed else reference}")

    async def resolve(self, reference: str, access: Access) -> Image:
        """Like `find`, but a template that is built in, or was evicted for room, is made."""
        if image := self.look_up(reference):
            return image
        for name in _names_for(reference):
            if self._templates.knows(name) and not self._snapshots.look_up(name):
                return self.of(await self._templates.resolve(name, access, pull=False))
        return self.find(reference)

    async def to_run(self, reference: str, access: Access, architecture: Architecture | None) -> Image:
        """Like `resolve`, for a container. A client that hears of the wrong platform pulls the other."""
        name, templates = reference.removesuffix(f":{LATEST}"), self._templates
        if name in BUILTINS and not self._table.named(f"{name}:{LATEST}"):
            return self.of(await templates.resolve(name, access, pull=False, architecture=architecture))
        image = await self.resolve(reference, access)
        if not architecture:
            return self.of(with_warning(image.snapshot, templates.default_architecture))
        if (actual := image.snapshot.manifest.architecture) == architecture:
            return image
        if (parsed := as_image(reference)) and (other := self.with_digest(parsed, architecture)):
            return other
        raise NotFound(
            f"image with reference {reference} was found but does not match the specified platform: "
            f"wanted {architecture.platform}, actual: {actual.platform}"
        )

    def tag(self, snapshot_id: str, name: str, event: str = "tag") -> Image:
        """Give a name from `tag_of`. As in Docker, the image that had it stays, under its ID."""
        with self._catalog.transaction():
            if not self._snapshots.exactly(snapshot_id):
                raise NotFound(f"No such image: {snapshot_id}")
            for spelling in _names_for(name):  # Else `aenv start app` would go on starting the old one.
                self._table.remove_name(spelling)
                self._templates.forget_evicted(spelling)
            self._table.set_name(name, snapshot_id)
        image = self.of(self._snapshots.get(snapshot_id))
        self.on_event.notify(event, image.id, name)
        return image

    def remove(self, reference: str, containers: Iterable[Sandbox], *, force: bool) -> Removal:
        """Remove a name, and with the last one the image; or by its ID an image with all its names."""
        image = self.find(reference)
        check_is_own(image.snapshot)
        users = [one for one in containers if one.template_id == image.snapshot.id]
        running = [one for one in users if one.status in ("running", "paused")]
        names = image.snapshot.names
        if named := self._named(reference):
            is_last = len(names) == 1
            if is_last and users and not force:
                raise Conflict(
                    f'conflict: unable to remove repository reference "{reference}" (must force) - '
                    f"container {users[0].id[:12]} is using its referenced image {image.short_id}"
                )
            return self._remove(image, [named[1]], delete=is_last and not running)
        cause = ""
        if running:
            cause = f"(cannot be forced) - image is being used by running container {running[0].id[:12]}"
        elif not force and len({split_tag(name.partition("@")[0])[0] for name in names}) > 1:
            cause = "(must be forced) - image is referenced in multiple repositories"
        elif not force and users:
            cause = f"(must be forced) - image is being used by stopped container {users[0].id[:12]}"
        if cause:
            raise Conflict(f"conflict: unable to delete {image.short_id} {cause}")
        return self._remove(image, names, delete=True)

    def prune(self, images: Iterable[Image], containers: Iterable[Sandbox]) -> tuple[list[Removal], int]:
        """Remove those that no container uses, and count the bytes of the layers that only they had.

        A user's snapshot is spared, since nothing can make it again.
        """
        used = {one.template_id for one in containers}
        own = (one for one in images if sees(one.snapshot.project))
        unused = [one for one in own if one.snapshot.kind == "template" and one.snapshot.id not in used]
        gone = {one.snapshot.id for one in unused}
        layers = {layer for one in unused for layer in one.snapshot.manifest.layers}
        users = self._catalog.chains.users
        freed = sum(self._layer_size(one) for one in layers if gone.issuperset(users(one)))
        return [self._remove(one, one.snapshot.names, delete=True) for one in unused], freed

    def _remove(self, image: Image, names: Collection[str], *, delete: bool) -> Removal:
        with self._catalog.transaction():
            for name in names:
                self._table.remove_name(name)
            if delete:
                self._snapshots.discard(image.snapshot.id)
        removal = Removal([image.spellings.get(name, name) for name in names], [image.id] if delete else [])
        for event, subjects in (("untag", removal.untagged), ("delete", removal.deleted)):
            for subject in subjects:
                self.on_event.notify(event, image.id, subject)
        return removal


def _names_for(reference: str) -> list[str]:
    """List the names in the catalog that a reference may stand for, the likeliest first."""
    if not (parsed := as_image(reference)):
        return [reference]
    bare = [parsed.familiar_repository] if parsed.tag in (LATEST, DEFAULT_TAG) and not parsed.digest else []
    full = [str(parsed), *([str(parsed).removesuffix(f":{parsed.tag}")] if bare else [])]
    return list(dict.fromkeys([reference, parsed.familiar, *bare, *full]))
