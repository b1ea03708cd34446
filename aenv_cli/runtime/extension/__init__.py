"""The operator's extension: an HTTP service that hears of each sandbox's machine, by AgentENV's hooks."""

from aenv_cli.runtime.extension.hooks import Hooks, Params, check_params
from aenv_cli.runtime.extension.instances import Extension, Launch

__all__ = ["Extension", "Hooks", "Launch", "Params", "check_params"]
