"""Sandboxes' metrics and logs."""

from aenv_cli.server.context import api_router

router = api_router("telemetry")
