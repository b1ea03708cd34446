"""A manifest as the catalog keeps it: as JSON, but for its chains' layers, which are rows of their own."""

from collections.abc import Sequence

from pydantic.main import IncEx

from aenv_cli.errors import CorruptData
from aenv_cli.registry.manifest import Manifest, Run

_LAYERS: IncEx = {"layers": True}
_OWN: dict[str, IncEx] = {
    "disk": _LAYERS,
    "drives": {"__all__": {"volume": _LAYERS}},
    "frozen": {"memory": _LAYERS},
}
_CHAINS: IncEx = {**_OWN, "members": {"__all__": _OWN}}


def without_layers(manifest: Manifest) -> str:
    return manifest.model_dump_json(exclude=_CHAINS)


def layers_of(manifest: Manifest) -> list[Run]:
    return [chain.layers for chain in manifest.chains]


def with_layers(text: str, chains: Sequence[Run]) -> Manifest:
    manifest, layers = Manifest.model_validate_json(text), iter(chains)
    if len(chains) != len(manifest.chains):
        raise CorruptData(
            f"the catalog has lost the layers of snapshot {manifest.id}", hint="run `aenv fsck`"
        )
    return manifest.map_chains(lambda chain: chain.model_copy(update={"layers": next(layers)}))
