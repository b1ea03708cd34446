"""A project as its key's holder meets it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from aenv_cli.client import Client
from tests.support.docker import SMALL_CONTAINERS
from tests.support.sdks import LiveServer, live_server
from tests.support.servers import QuietHandler, http_server


class EmptyRegistry(QuietHandler):
    """A name that is no template's is looked for in the mirror, which says at once that it has none."""

    def do_GET(self):
        self.reply(200 if self.path == "/v2/" else 404)

    do_HEAD = do_GET


@contextmanager
def serving(root: Path, env: Mapping[str, str] = {}) -> Iterator[LiveServer]:
    """A server that shares `tiny`."""
    with http_server(EmptyRegistry) as mirror:
        env = {**SMALL_CONTAINERS, "AENV_REGISTRY_MIRROR": f"http://{mirror}", **env}
        with live_server(root, env, template="tiny") as server:
            server.node.client.projects.share("tiny")
            yield server


@dataclass(frozen=True)
class Team:
    name: str
    key: str
    url: str
    client: Client
    api: httpx.Client

    @property
    def env(self) -> dict[str, str]:
        """For the command line. Its home has none of the node's logins."""
        home = str(self.client.connection.home.root)
        return {"AENV_URL": self.url, "AENV_API_KEY": self.key, "AENV_HOME": home}


@contextmanager
def holding(key: str, url: str, home: Path, name: str = "") -> Iterator[Team]:
    headers = {"X-API-Key": key}
    with (
        Client(url, api_key=key, home=home) as client,
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as api,
    ):
        yield Team(name, key, url, client, api)


@contextmanager
def new_team(operator: Client, url: str, home: Path, name: str) -> Iterator[Team]:
    """At the end its sandboxes are removed."""
    with holding(operator.keys.create("first", project=name).key, url, home, name) as team:
        yield team
    for info in operator.sandboxes():
        if info.raw.get("project") == name:
            operator.sandbox(info.id).remove()
