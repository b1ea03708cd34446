"""Sandboxes and snapshots on one host."""
