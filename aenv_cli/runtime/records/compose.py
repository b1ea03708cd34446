"""The labels by which Docker Compose knows its own containers, networks and volumes."""

from collections.abc import Mapping

_PREFIX = "com.docker.compose."
COMPOSE_PROJECT = f"{_PREFIX}project"
# On a container that is about to take another's place.
COMPOSE_REPLACES = f"{_PREFIX}replace"


def without_compose_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if not key.startswith(_PREFIX)}
