"""The sources of a Dockerfile's COPY and ADD: the context, here-documents, archives and URLs."""

import hashlib
import posixpath
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import httpx

from aenv_cli.errors import CorruptData, Forbidden, InvalidInput, NotFound, RemoteError
from aenv_cli.registry.convert.tar import CHUNK_BYTES
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.registry.transport import Transport, http_errors
from aenv_cli.runtime.build.archive import Archive, NoArchive
from aenv_cli.runtime.build.copying import Source
from aenv_cli.runtime.build.trees import Item, Tree, absolute, has_wildcard, matches
from aenv_cli.runtime.build.workshop import Workshop

_GIT = re.compile(r"git@|git://|ssh://|https?://[^#]*\.git(#|$)")


async def pick(tree: Tree, patterns: Sequence[str], place: str) -> list[Source]:
    """As in Docker, a wildcard may match nothing."""
    sources = []
    for pattern in patterns:
        found = await matches(tree, pattern)
        if not found and not has_wildcard(pattern):
            hint = (
                "check the path and .dockerignore" if isinstance(tree, Archive) else "paths start at its root"
            )
            raise NotFound(f"{pattern!r} is not in {place}", hint=hint)
        sources += [await Source.of(tree, name, item) for name, item in found]
    return sources


async def copied(workshop: Workshop, upload: str, patterns: Sequence[str]) -> list[Source]:
    """The files belong to root, whoever owned them at the client."""
    tree = await (workshop.upload(upload) if upload else workshop.archive(lambda *_: None))
    return [
        replace(
            source, item=_of_root(source.item), below=[(path, _of_root(item)) for path, item in source.below]
        )
        for source in await pick(tree, patterns, "the build context")
    ]


def _of_root(item: Item) -> Item:
    return replace(item, uid=0, gid=0) if item.uid or item.gid else item


async def written(workshop: Workshop, name: str, text: str) -> Source:
    item = _new_file(name, 0o644)
    return await _only(
        await workshop.archive(lambda archive, _: archive.add_file(item, [text.encode()])), item.path
    )


async def added(workshop: Workshop, upload: str, patterns: Sequence[str], checksum: str) -> list[Source]:
    sources = []
    for pattern in patterns:
        if _GIT.match(pattern):
            raise InvalidInput("aenv does not offer ADD from a Git repository", hint="use RUN git clone")
        if pattern.startswith(("http://", "https://")):
            sources.append(await _downloaded(workshop, pattern, checksum))
        elif checksum:
            raise InvalidInput("--checksum goes with a URL only")
        else:
            sources += [await _unpacked(workshop, one) for one in await copied(workshop, upload, [pattern])]
    return sources


async def _unpacked(workshop: Workshop, source: Source) -> Source:
    """Return what a tar holds. Any other source is returned as it is."""
    outer = source.tree
    if isinstance(outer, Archive) and stat.S_ISREG(source.item.mode):
        with suppress(NoArchive), outer.open(source.item) as file:
            inner = await workshop.archive(lambda archive, progress: archive.add_tar(file, progress))
            return source if inner.is_empty else await _only(inner, "/")
    return source


async def _downloaded(workshop: Workshop, address: str, checksum: str) -> Source:
    if not workshop.access.local_paths:
        # The node would fetch it from the host's own network, which guests are kept out of.
        raise Forbidden(
            "a remote server does not download URLs for ADD", hint="use RUN curl, or COPY the file"
        )
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise InvalidInput(f"{checksum!r} is not a checksum", hint="write sha256: and 64 hexadecimal digits")
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL as error:
        raise InvalidInput(f"{address!r} is not a URL: {error}") from None
    item, digest = _new_file(url.path, 0o600), hashlib.sha256()

    def chunks(progress: Progress) -> Iterator[bytes]:
        with (
            closing(Transport(url.netloc.decode(), workshop.access)) as transport,
            closing(transport.send("GET", url, {"Accept-Encoding": "identity"})) as response,
            http_errors(url),
        ):
            if response.status_code != httpx.codes.OK:
                raise RemoteError(
                    f"{url.host} answered {response.status_code} for {url.path}", hint="check the URL"
                )
            for chunk in response.iter_raw(CHUNK_BYTES):
                progress(Step(item.name, "Downloading"))
                digest.update(chunk)
                yield chunk

    archive = await workshop.archive(lambda archive, progress: archive.add_file(item, chunks(progress)))
    if checksum and checksum != f"sha256:{digest.hexdigest()}":
        raise CorruptData(f"{item.name} has another checksum, sha256:{digest.hexdigest()}")
    return await _only(archive, item.path)


def _new_file(name: str, mode: int) -> Item:
    return Item(
        f"/{posixpath.basename(absolute(name)) or 'file'}", stat.S_IFREG | mode, mtime_ns=time.time_ns()
    )


async def _only(archive: Archive, path: str) -> Source:
    item = await archive.find(path)
    assert item
    return await Source.of(archive, item.name, item)
