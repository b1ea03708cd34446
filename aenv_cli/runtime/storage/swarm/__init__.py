"""Blocks from peers: the storage processes of a cluster's nodes ask each other before the store.

docs/peers.md describes it.
"""
