"""Images that come in: pulled, loaded or imported. None goes out in Docker's formats."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Query, Request, Response

from aenv_cli.architectures import Architecture, parse_platform
from aenv_cli.errors import AenvError, InvalidInput, NotFound, Unsupported
from aenv_cli.registry.authorizer import Denied
from aenv_cli.registry.images import read_platforms
from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.registry.progress import no_progress
from aenv_cli.registry.reference import ImageRef, parse_image
from aenv_cli.runtime.build.names import split_tag
from aenv_cli.runtime.images import with_changes
from aenv_cli.runtime.node import Node
from aenv_cli.server.context import NodeDep, limited
from aenv_cli.server.docker.images.logins import access_to
from aenv_cli.server.docker.images.messages import Messages
from aenv_cli.server.docker.images.names import joined, tags_from
from aenv_cli.server.docker.parameters import Flag
from aenv_cli.server.docker.routing import USES_IMAGES, docker_router
from aenv_cli.server.docker.streams import Output, Streamed
from aenv_cli.server.errors import json_response

ARCHIVE_LIMIT = 64 << 30

router = docker_router(dispatch=USES_IMAGES)


@router.post("/images/create")
async def create(
    node: NodeDep,
    request: Request,
    changes: Annotated[list[str], Query(default_factory=list)],
    image: Annotated[str, Query(alias="fromImage")] = "",
    source: Annotated[str, Query(alias="fromSrc")] = "",
    repo: str = "",
    tag: str = "",
    message: str = "",
    platform: str = "",
) -> Response:
    architecture = parse_platform(platform)
    if image:
        return _pull(node, request, joined(image, tag), architecture)
    if not source:
        raise InvalidInput("fromImage or fromSrc is required")
    if source != "-":
        raise Unsupported("an import from a URL is not supported", hint="download the file, and import that")
    config, tags = with_changes(ImageConfig(), changes), tags_from(repo, tag)
    archive, notes = limited(request, ARCHIVE_LIMIT).stream(), {"comment": message or "Imported from -"}

    async def work(out: Output) -> None:
        imported = await node.image_factory.import_files(archive, config, tags, notes, architecture)
        await out.json({"status": imported.id})

    return Streamed(work)


def _pull(node: Node, request: Request, name: str, architecture: Architecture | None) -> Response:
    wanted = parse_image(name)
    if not split_tag(name)[1]:
        raise Unsupported("a pull of all of a repository's tags is not supported", hint="name a tag")
    access = access_to(wanted.host, request)

    async def work(out: Output) -> None:
        messages, before = Messages(out), node.images.look_up(wanted.familiar)
        with _in_dockers_words(wanted):
            image = await messages.during(
                node.image_factory.pull(name, access, messages.progress, architecture)
            )
        outcome = "Image is up to date" if before and before.id == image.id else "Downloaded newer image"
        await out.json({"status": f"Digest: {image.snapshot.manifest.image_digest}"})
        await out.json({"status": f"Status: {outcome} for {wanted.familiar}"})

    return Streamed(work)


@contextmanager
def _in_dockers_words(wanted: ImageRef) -> Iterator[None]:
    """docker-py tells a missing image from other missing things by the message."""
    try:
        yield
    except NotFound as error:
        if isinstance(error.__cause__, Denied):
            raise NotFound(
                f"pull access denied for {wanted.familiar_repository}, "
                "repository does not exist or may require 'docker login'"
            ) from None
        raise NotFound(
            f"manifest for {wanted.familiar} not found: no such image ({error.message})", hint=error.hint
        ) from None


@router.post("/images/load")
async def load(node: NodeDep, request: Request, quiet: Flag = True) -> Response:
    archive = limited(request, ARCHIVE_LIMIT).stream()

    async def work(out: Output) -> None:
        messages = Messages(out)
        loading = node.image_factory.load(archive, no_progress if quiet else messages.progress)
        try:
            loaded = await messages.during(loading)
        except AenvError:
            await out.begin()  # Clients expect a load's error among its messages.
            raise
        for image, tags in loaded:
            for line in [f"Loaded image: {tag}" for tag in tags] or [f"Loaded image ID: {image.id}"]:
                await out.json({"stream": f"{line}\n"})

    return Streamed(work)


@router.get("/distribution/{name:path}/json")
async def inspect_in_registry(name: str, request: Request) -> Response:
    wanted = parse_image(name)
    descriptor, platforms = await asyncio.to_thread(read_platforms, wanted, access_to(wanted.host, request))
    return json_response(
        {
            "Descriptor": descriptor.model_dump(exclude_defaults=True),
            "Platforms": [{key: value for key, value in one if value} for one in platforms],
        }
    )


@router.get("/images/get")
@router.get("/images/{name:path}/get")
async def save() -> Response:
    raise Unsupported(
        "docker save is not supported", hint="`aenv push` copies an image to a registry or a store"
    )


@router.post("/images/{name:path}/push")
async def push() -> Response:
    raise Unsupported(
        "docker push is not supported", hint="`aenv push` publishes an image in OverlayBD's format"
    )
