"""E2B's envd protocol, served on the host over the link to the guest's agent."""

from aenv_cli.server.envd.app import ENVD_PORT, Envd, envd_error

__all__ = ["ENVD_PORT", "Envd", "envd_error"]
