"""Many nodes as one service: membership, placement and ownership on etcd, and snapshots in a shared store."""

from aenv_cli.cluster.cluster import Cluster

__all__ = ["Cluster"]
