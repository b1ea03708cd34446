"""The layer in front of a cluster node's API, which has each request served by the node that it concerns."""

from aenv_cli.server.gateway.gateway import Gateway

__all__ = ["Gateway"]
