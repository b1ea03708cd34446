from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.commands.asking import ask
from aenv_cli.commands.output import say, warn
from aenv_cli.config import Home, Settings
from aenv_cli.credentials import Credentials, credentials_file


def auth(
    url: Annotated[str, Argument(metavar="[URL]", help="The server; asked for if absent.")] = "",
    clear: Annotated[
        bool, Option("--clear", help="Forget the server, and use this host's node again.")
    ] = False,
) -> None:
    """Save a remote server's URL and API key, for all later commands.

    The key is asked for, or read from standard input, and is tried before it is saved with mode 0600.
    AENV_URL and AENV_API_KEY take precedence over what is saved.

    $ aenv auth
    $ aenv auth https://sandboxes.example.com:8443 < key.txt
    """
    home, key = Home.from_env(), ""
    if clear:
        url = ""
    else:
        url = (url or ask("Server URL", default="http://localhost:8000")).strip().rstrip("/")
        url, key = url if "://" in url else f"http://{url}", ask("API key", secret=True).strip()
        with Client(url, api_key=key) as client:
            client.status()
    with Credentials.editing(home) as saved:
        saved.url, saved.api_key = url, key
    say(f"Commands now go to {url or 'the node on this host'}. Saved in {credentials_file(home)}.")
    if (setting := Settings.load(home).url.rstrip("/")) not in ("", url):
        warn([f"AENV_URL or config.toml names {setting}, which takes precedence"])
