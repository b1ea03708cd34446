from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import for_each


def pause(sandboxes: options.SandboxArguments, sync: options.Sync = False) -> int:
    """Save sandboxes and end their machines.

    A paused sandbox holds no process and no memory. Repeating a pause is no error.

    $ aenv pause web
    $ aenv pause --sync $(aenv ls -q --state running)
    """
    with Client() as client:
        return for_each(sandboxes, lambda sandbox: client.sandbox(sandbox).pause(sync=sync))
