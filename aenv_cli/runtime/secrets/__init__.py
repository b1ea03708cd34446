"""Secrets: values that the egress proxy puts into requests, and that no guest or caller gets to see."""

from aenv_cli.runtime.secrets.service import Secrets
from aenv_cli.runtime.secrets.store import KEY_BYTES, CatalogSecretStore, Secret, SecretStore, checked_key

__all__ = ["KEY_BYTES", "CatalogSecretStore", "Secret", "SecretStore", "Secrets", "checked_key"]
