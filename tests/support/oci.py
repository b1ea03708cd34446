"""Small OCI images, built in memory and pushed with skopeo."""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest
import zstandard

from tests.support.servers import PASSWORD, USERNAME, Registry

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
_COMPRESSORS = {"": bytes, "gzip": lambda data: gzip.compress(data, 1, mtime=0), "zstd": zstandard.compress}


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def tar_of(entries: Mapping[str, bytes | str | None], *, mode: int = 0o755) -> bytes:
    """Return a tar in which bytes are a file, a string is a symlink's target and None is a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            info.mode = mode
            if content is None:
                info.type = tarfile.DIRTYPE
            elif isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return buffer.getvalue()


class Layout:
    """An OCI image layout in a folder. Its methods return descriptors."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob_path(self, digest: str) -> Path:
        return self.folder / "blobs" / digest.replace(":", "/")

    def add_blob(self, media_type: str, content: bytes | dict) -> dict:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = digest_of(data)
        self.blob_path(digest).write_bytes(data)
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    def add_image(
        self,
        layers: Sequence[bytes],
        config: dict | None = None,
        *,
        compression: str = "gzip",
        architecture: str = "amd64",
        annotations: Sequence[dict[str, str]] = (),
    ) -> dict:
        """`layers` are plain tars, `config` holds Env, Cmd and so on, `annotations` go by layer."""
        media_type = f"{LAYER}+{compression}" if compression else LAYER
        blobs = [self.add_blob(media_type, _COMPRESSORS[compression](layer)) for layer in layers]
        for blob, notes in zip(blobs, annotations, strict=False):
            blob["annotations"] = notes
        platform = {"architecture": architecture, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
        document = {**platform, "config": config or {}, "rootfs": rootfs}
        settings = self.add_blob("application/vnd.oci.image.config.v1+json", document)
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": settings, "layers": blobs}
        return {**self.add_blob(MANIFEST, manifest), "platform": platform}

    def add_index(self, images: Sequence[dict]) -> dict:
        return self.add_blob(INDEX, {"schemaVersion": 2, "mediaType": INDEX, "manifests": images})

    def tag(self, descriptor: dict, tag: str = "latest") -> str:
        """Name an image or an index, and return it as a source: oci:DIR:TAG."""
        path = self.folder / "index.json"
        name = {"org.opencontainers.image.ref.name": tag}
        known = json.loads(path.read_text())["manifests"] if path.exists() else []
        manifests = [
            *(item for item in known if item["annotations"] != name),
            {**descriptor, "annotations": name},
        ]
        path.write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
        return f"oci:{self.folder}:{tag}"


def write_layout(
    folder: Path, layers: Sequence[bytes], config: dict | None = None, *, tag: str = "latest", **options
) -> str:
    """Add an image to the layout in `folder`, and return its source. See `Layout.add_image`."""
    layout = Layout(folder)
    return layout.tag(layout.add_image(layers, config, **options), tag)


def skopeo(*args: str) -> bytes:
    program = shutil.which("skopeo") or pytest.skip("skopeo is not installed")
    done = subprocess.run([program, "--insecure-policy", *args], capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def push_to(registry: Registry, source: str, name: str, *, docker_types: bool = False) -> str:
    """Copy `source` to the registry as REPOSITORY:TAG, and return the full reference."""
    options = ["--format", "v2s2"] if docker_types else ["--preserve-digests"]
    options += ["--dest-creds", f"{USERNAME}:{PASSWORD}"] if registry.auth else []
    reference = f"{registry.host}/{name}"
    skopeo("copy", "--quiet", "--all", "--dest-tls-verify=false", *options, source, f"docker://{reference}")
    return reference
