"""Images in the shapes of Docker's JSON."""

from typing import Any

from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.registry.oci import RunConfig, digest_of
from aenv_cli.runtime.images import Image, Images, Removal
from aenv_cli.server.docker.parameters import timestamp

Json = dict[str, Any]

# Programs index these without asking whether they are there.
_ALWAYS = {"User": "", "Env": None, "Cmd": None, "Entrypoint": None, "WorkingDir": "", "Labels": None}


def config_of(config: ImageConfig) -> Json:
    given = RunConfig.of(config).model_dump(mode="json", exclude_defaults=True)
    return {**_ALWAYS, "Volumes": None, "OnBuild": None, **given}


def _parent_of(images: Images, image: Image) -> str:
    parent = images.parent(image)
    return parent.id if parent else ""


def summary_of(images: Images, image: Image) -> Json:
    return {
        "Id": image.id,
        "ParentId": _parent_of(images, image),
        "RepoTags": image.tags,
        "RepoDigests": image.digests,
        "Created": int(image.snapshot.manifest.created.timestamp()),
        "Size": images.size(image),
        "SharedSize": -1,
        "Labels": image.config.labels,
        "Containers": -1,
    }


def details_of(images: Images, image: Image) -> Json:
    manifest = image.snapshot.manifest
    return {
        "Id": image.id,
        "RepoTags": image.tags,
        "RepoDigests": image.digests,
        "Parent": _parent_of(images, image),
        "Comment": manifest.labels.get("comment", ""),
        "Created": timestamp(manifest.created),
        "DockerVersion": "",
        "Author": manifest.labels.get("author", ""),
        "Config": config_of(image.config),
        "Architecture": manifest.architecture,
        "Os": "linux",
        "Size": images.size(image),
        "GraphDriver": {"Name": "overlaybd", "Data": {}},
        # Images that share a layer have the same digest for it. The lowest is the empty file system.
        "RootFS": {"Type": "layers", "Layers": [digest_of(one.encode()) for one in manifest.disk.layers[1:]]},
        "Metadata": {"LastTagTime": timestamp(None)},
    }


def history_of(images: Images, image: Image) -> list[Json]:
    line = images.ancestry(image)
    sizes = [*map(images.size, line), 0]
    return [
        {
            "Id": one.id,
            "Created": int(one.snapshot.manifest.created.timestamp()),
            "CreatedBy": one.snapshot.source,
            "Tags": one.tags or None,
            "Size": max(0, sizes[number] - sizes[number + 1]),
            "Comment": one.snapshot.manifest.labels.get("comment", ""),
        }
        for number, one in enumerate(line)
    ]


def deletions_of(removal: Removal) -> list[Json]:
    return [*({"Untagged": one} for one in removal.untagged), *({"Deleted": one} for one in removal.deleted)]
