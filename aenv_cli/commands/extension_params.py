import json
from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.commands import options


def extension_params(
    sandbox: Annotated[str, Argument(metavar="SANDBOX", help="Its name, its ID or a prefix of that.")],
    patch: Annotated[
        str | None, Option(metavar="JSON", help="First pass this object to the extension, which applies it.")
    ] = None,
) -> None:
    """Show or change a sandbox's parameters for the node's extension.

    $ aenv extension-params web
    $ aenv extension-params web --patch '{"vpn": {"network": "team-a"}}'
    """
    change = options.json_object(patch, "--patch")
    with Client() as client:
        handle = client.sandbox(sandbox)
        params = handle.extension_params() if change is None else handle.patch_extension_params(change)
    print(json.dumps(params, indent=2))
