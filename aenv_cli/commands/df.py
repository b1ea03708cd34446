from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import print_json, size, table, wants_json


def df(output: options.Output = None) -> None:
    """Show what takes space in the node's home.

    Each byte counts once: a layer that several kinds share counts for the first of them.

    $ aenv df
    """
    with Client() as client:
        rows = client.disk_usage()
    if wants_json(output):
        print_json(rows)
    else:
        cells = [[row["what"], row["count"], size(row["bytes"])] for row in rows]
        print(
            table(["WHAT", "COUNT", "SIZE"], [*cells, ["total", "", size(sum(row["bytes"] for row in rows))]])
        )
