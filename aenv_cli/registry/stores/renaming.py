"""What a project pulls gets IDs of its own.

A project writes its store itself. With the IDs as they are, a manifest could name another project's layer to
read it, or offer other bytes for it.
"""

import hashlib
import uuid

from aenv_cli.registry.manifest import LayerChain, Manifest, Origin
from aenv_cli.registry.stores.layout import StoredSnapshot


def _layer_for(project: str, layer: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(f"{project} {layer}".encode()).digest()[:16], version=5))


def manifest_for(project: str, manifest: Manifest) -> Manifest:
    if not project:
        return manifest

    def renamed(chain: LayerChain) -> LayerChain:
        return LayerChain(size=chain.size, layers=tuple(_layer_for(project, one) for one in chain.layers))

    own = {
        "id": hashlib.sha256(f"{project} {manifest.id}".encode()).hexdigest()[:20],
        "parent": None,
        "origin": manifest.origin and Origin(disk=renamed(manifest.origin.disk)),
        "members": tuple(manifest_for(project, member) for member in manifest.members),
    }
    return manifest.map_chains(renamed).model_copy(update=own)


def stored_for(project: str, stored: StoredSnapshot) -> StoredSnapshot:
    if not project:
        return stored
    blobs = {_layer_for(project, layer): blob for layer, blob in stored.blobs.items()}
    return StoredSnapshot(manifest=manifest_for(project, stored.manifest), blobs=blobs)
