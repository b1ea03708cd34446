"""The parts of a node that a cluster replaces, so that all its members see the same records."""

from dataclasses import dataclass
from typing import Self

from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks import CatalogDirectory, NetworkDirectory, PlaceCopies, place_here
from aenv_cli.runtime.secrets import CatalogSecretStore, SecretStore
from aenv_cli.runtime.tenancy import CatalogStore, ProjectStore
from aenv_cli.runtime.volumes import Directory, LocalDirectory


@dataclass(frozen=True)
class Backends:
    projects: ProjectStore
    secrets: SecretStore
    volumes: Directory
    networks: NetworkDirectory
    place_network_copies: PlaceCopies

    @classmethod
    def local(cls, core: Core) -> Self:
        """Keep everything in the home."""
        return cls(
            projects=CatalogStore(core.catalog),
            secrets=CatalogSecretStore(core.catalog, core.home.root / "secret_key"),
            volumes=LocalDirectory(core),
            networks=CatalogDirectory(core),
            place_network_copies=place_here,
        )
