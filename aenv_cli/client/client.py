"""The entry to the Python API."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.builds import Builds
from aenv_cli.client.connection import Connection, Query
from aenv_cli.client.driver import awaitable, blocking, driver
from aenv_cli.client.experiments import Purged, Selector, StoredSnapshot, has_labels, patch_between, purge
from aenv_cli.client.history import Events, History
from aenv_cli.client.main_process import Main, request_for
from aenv_cli.client.models import (
    Change,
    Checked,
    Json,
    Port,
    Progress,
    Pushed,
    SandboxInfo,
    Snapshot,
    State,
    reference_of,
)
from aenv_cli.client.nodes import Nodes
from aenv_cli.client.sandbox import Sandbox, changes_between
from aenv_cli.config import Home, Settings
from aenv_cli.credentials import Credentials
from aenv_cli.errors import InvalidInput

if TYPE_CHECKING:
    from aenv_cli.client.networks import Networks
    from aenv_cli.client.volumes import Mounts, Volumes

if TYPE_CHECKING:
    from aenv_cli.client.projects import Keys, Projects
    from aenv_cli.client.secrets import Secrets


class Client:
    """Talks to `url`, else to the server of AENV_URL or `aenv auth`, else to the home's own node.

    That node is started on first use, and `url=""` always chooses it. Threads may share a client.
    """

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, home: str | PathLike[str] | None = None
    ) -> None:
        place = Home.from_env() if home is None else Home.at(Path(home))
        settings, saved = Settings.load(place), Credentials.load(place)
        if url is None:
            url = settings.url or saved.url
        if api_key is None:
            # A saved key goes to its own server only.
            api_key = settings.api_key or (saved.api_key if url.rstrip("/") == saved.url else "")
        self.connection = Connection(place, settings, url, api_key)
        self.nodes = Nodes(self.connection)
        self.builds = Builds(self.connection)

    @property
    def volumes(self) -> "Volumes":
        from aenv_cli.client.volumes import Volumes  # Most commands have no use for it.

        return Volumes(self.connection)

    @property
    def networks(self) -> "Networks":
        from aenv_cli.client.networks import Networks

        return Networks(self.connection)

    @property
    def secrets(self) -> "Secrets":
        from aenv_cli.client.secrets import Secrets

        return Secrets(self.connection)

    @property
    def keys(self) -> "Keys":
        from aenv_cli.client.projects import Keys

        return Keys(self.connection)

    @property
    def projects(self) -> "Projects":
        from aenv_cli.client.projects import Projects

        return Projects(self.connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    @blocking
    async def status(self) -> Json:
        """Return the node's version and how many sandboxes it has."""
        status: Json = await self.connection.acall("GET", "/node")
        return status

    @blocking
    async def start(
        self,
        target: Snapshot | str = "",
        *,
        name: str = "",
        timeout: int = 300,
        on_timeout: Literal["pause", "kill"] = "pause",
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        cpus: int = 0,
        memory_mb: int = 0,
        disk_mb: int = 0,
        init: str = "",
        platform: str = "",
        cold: bool = False,
        idle_pause: int | None = None,
        ports: Sequence[Port] = (),
        volumes: "Mounts" = (),
        secure: bool = False,
        internet: bool | None = None,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        headers: Mapping[str, Mapping[str, str]] | None = None,
        record: bool = False,
        main: Main | str | Sequence[str] | None = None,
        network: str | Sequence[str] = (),
        aliases: str | Sequence[str] = (),
        extension_params: Json | None = None,
        progress: Progress | None = None,
    ) -> Sandbox:
        """Start from a template, a snapshot or an image, which is pulled if it is absent.

        A snapshot brings its sandbox's variables, and its egress rules unless `internet`, `allow` or `deny`
        is given. With `record`, each command is followed by a snapshot, which SANDBOX@STEP names.
        `headers` has, for each domain, what is added to requests there, with secrets filled in.
        `main` is a process whose end stops the sandbox.
        On each private `network`, its peers reach it by its name and its `aliases`.
        `volumes` maps paths to volumes, or lists mounts, which may be written as for `--volume`.
        """
        target = absolute_source(reference_of(target))
        body = {
            "target": target,
            "name": name,
            "timeout": timeout,
            "onTimeout": on_timeout,
            "envVars": dict(env or {}),
            "metadata": dict(labels or {}),
            **_size(cpus, memory_mb, disk_mb, init, platform),
            "cold": cold,
            "idlePause": idle_pause,
            "ports": [
                {"address": one.address, "hostPort": one.host, "guestPort": one.guest} for one in ports
            ],
            "secure": secure,
            **({} if internet is None else {"internet": internet}),
            "allowOut": list(allow),
            "denyOut": list(deny),
            **({"record": True} if record else {}),  # An older node refuses these fields.
            **({"headers": {domain: dict(added) for domain, added in headers.items()}} if headers else {}),
            **({} if extension_params is None else {"extensionParams": extension_params}),
            **({} if main is None else {"main": request_for(main)}),
            **_joining(network, aliases),
            "access": lend(self.connection, target),
        }
        if volumes:
            from aenv_cli.client.volumes import mounts_on_the_wire

            body["mounts"] = mounts_on_the_wire(volumes)
        return Sandbox(self.connection, await self.connection.aoperate("/sandboxes", None, body, progress))

    def sandbox(self, reference: str) -> Sandbox:
        """Return a handle by name, ID or prefix. The node is not asked until the handle is used."""
        return Sandbox(self.connection, reference)

    @blocking
    async def sandboxes(
        self, *, state: State | None = None, labels: Mapping[str, str | None] | None = None
    ) -> list[SandboxInfo]:
        """List them, newest first. A label whose value is None matches any value."""
        wanted = [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]
        rows = await self.connection.arows("/sandboxes", {"state": state, "label": wanted})
        return sorted(map(SandboxInfo.parse, rows), key=lambda info: info.created_at, reverse=True)

    @blocking
    async def pull(
        self,
        source: str,
        *,
        name: str = "",
        cpus: int = 0,
        memory_mb: int = 0,
        disk_mb: int = 0,
        init: str = "",
        platform: str = "",
        start_cmd: str = "",
        ready_cmd: str = "",
        probe: int = 0,
        timeout: int = 600,
        eager: bool = False,
        progress: Progress | None = None,
    ) -> Snapshot:
        """Make a template of an image, or fetch a pushed snapshot."""
        body = {
            "source": absolute_source(source),
            "name": name,
            **_size(cpus, memory_mb, disk_mb, init, platform),
            "startCmd": start_cmd,
            "readyCmd": ready_cmd,
            "probe": probe,
            "timeout": timeout,
            "eager": eager,
            "access": lend(self.connection, source),
        }
        return Snapshot.parse(await self.connection.aoperate("/snapshots/pull", None, body, progress))

    @blocking
    async def push(
        self,
        snapshot: Snapshot | str,
        destination: str,
        *,
        prefetch: bool = True,
        prefetch_cmd: str = "",
        progress: Progress | None = None,
    ) -> Pushed:
        """Send a snapshot to a store, or its disk to a registry.

        A host that starts it fetches ahead what a start and `prefetch_cmd` read in a throw-away clone.
        """
        body = {
            "destination": destination,
            "prefetch": prefetch,
            "prefetchCmd": prefetch_cmd,
            "access": lend(self.connection, destination),
        }
        query = {"snapshot": reference_of(snapshot)}
        sent = await self.connection.aoperate("/snapshot/push", query, body, progress)
        return Pushed(sent["layersUploaded"], sent["layersSkipped"], sent["bytesUploaded"])

    @blocking
    async def snapshot(self, reference: str) -> Snapshot:
        """Find a snapshot or a template by name, ID or prefix."""
        return Snapshot.parse(await self.connection.acall("GET", "/snapshot", {"snapshot": reference}))

    @blocking
    async def snapshots(
        self, kind: Literal["template", "snapshot"] | None = None, *, labels: Selector | None = None
    ) -> list[Snapshot]:
        """List snapshots and templates, newest first. A label whose value is None matches any value."""
        rows = await self.connection.acall("GET", "/snapshots", {"kind": kind})
        return [one for one in map(Snapshot.parse, rows) if has_labels(one.labels, labels)]

    @blocking
    async def stored_snapshots(self, url: str, *, labels: Selector | None = None) -> list[StoredSnapshot]:
        """List what has been pushed to a store, the last first."""
        rows = await self.connection.acall("POST", "/store/list", None, self._in_store(url))
        return [one for one in map(StoredSnapshot.parse, rows) if has_labels(one.labels, labels)]

    @blocking
    async def purge(self, labels: Selector, *, dry_run: bool = False) -> Purged:
        """Remove the sandboxes and the snapshots that have all these labels, of which there must be one."""
        return await purge(self.connection, labels, dry_run)

    @blocking
    async def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """Remove a snapshot, a template, or by its URL a pushed snapshot. What came from it stays."""
        reference = reference_of(snapshot)
        if reference.lower().startswith(("s3://", "file://")):
            await self.connection.acall("POST", "/store/remove", None, self._in_store(reference))
        else:
            await self.connection.acall("DELETE", "/snapshot", {"snapshot": reference})

    @blocking
    async def diff(self, old: Sandbox | Snapshot | str, new: Sandbox | Snapshot | str) -> list[Change]:
        """List the files that differ. A paused sandbox is not woken. An empty `old` is `new`'s parent."""
        old, new = (one if isinstance(one, str) else one.id for one in (old, new))
        return await awaitable(changes_between)(self.connection, old, new)

    @blocking
    async def patch(
        self,
        old: Sandbox | Snapshot | str,
        new: Sandbox | Snapshot | str,
        *,
        folder: str = "/",
        exclude: Sequence[str] = (),
    ) -> bytes:
        """Return what `diff` lists in `folder` as a patch, for `git apply` in a copy of that folder."""
        old, new = (one if isinstance(one, str) else one.id for one in (old, new))
        return await patch_between(self.connection, old, new, folder, exclude)

    @blocking
    async def inspect(self, reference: str) -> Json:
        """Return all that the node knows of a sandbox, a snapshot or a template."""
        facts: Json = await self.connection.acall("GET", "/inspect", {"reference": reference})
        return facts

    @blocking
    async def history(self, sandbox: str) -> History:
        """List the commands that ran in a sandbox. It may have been removed since."""
        return History.parse(await self.connection.acall("GET", "/sandbox/history", {"sandbox": sandbox}))

    @blocking
    async def clear_history(self, sandbox: str) -> None:
        """Forget a sandbox's commands now, and remove the snapshots of its steps."""
        await self.connection.acall("DELETE", "/sandbox/history", {"sandbox": sandbox})

    @blocking
    async def events(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        sandboxes: Sequence[str] = (),
        kinds: Sequence[str] = (),
        labels: Mapping[str, str | None] | None = None,
    ) -> Events:
        """Open a stream of what happens to sandboxes from now on, or from `since`. It ends at `until`."""
        query: Query = {
            "since": since.astimezone().isoformat() if since else None,
            "until": until.astimezone().isoformat() if until else None,
            "sandbox": list(sandboxes),
            "kind": list(kinds),
            "label": [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()],
        }
        return Events(await self.connection.astream("GET", "/events", query))

    @blocking
    async def stats(self, sandboxes: Sequence[str] = ()) -> list[Json]:
        """Return what these sandboxes, or all that run, use of their CPUs, memory and disk."""
        return list(await self.connection.acall("GET", "/stats", {"sandbox": list(sandboxes)}))

    @blocking
    async def disk_usage(self) -> list[Json]:
        """Return `what` takes space in the node's home, its `count` and its `bytes`."""
        return list(await self.connection.acall("GET", "/space"))

    @blocking
    async def collect(self, *, cached_too: bool = False) -> int:
        """Free what nothing in the home refers to, and return the bytes."""
        freed = await self.connection.aoperate("/space/collect", None, {"cachedToo": cached_too})
        return int(freed["bytes"])

    @blocking
    async def fsck(self, *, deep: bool = False) -> Checked:
        """Verify the home, and fetch again what a store has. `deep` reads every byte."""
        return Checked.parse(await self.connection.aoperate("/fsck", None, {"deep": deep}, None))

    @blocking
    async def collect_store(self, url: str, *, dry_run: bool = False) -> tuple[int, int]:
        """Free what nothing in a store refers to, and return the objects and the bytes."""
        body = self._in_store(url) | {"dryRun": dry_run}
        freed = await self.connection.aoperate("/store/collect", None, body)
        return freed["objects"], freed["bytes"]

    def _in_store(self, url: str) -> Json:
        return {"url": url, "access": lend(self.connection, url)}

    @blocking
    async def login(self, registry: str, username: str, password: str) -> str:
        """Try a login, save it for later pulls and pushes, and return the registry's host."""
        login = {"username": username, "password": password}
        body = {"registry": registry, "login": login, "access": lend(self.connection)}
        host: str = (await self.connection.acall("POST", "/logins/check", None, body))["host"]
        await driver().offload(self._replace_login, host, login)
        return host

    @blocking
    async def logout(self, registry: str) -> bool:
        """Forget a login. Return False if there was none."""
        host = (await self.connection.acall("POST", "/logins/check", None, {"registry": registry}))["host"]
        return await driver().offload(self._replace_login, host, None)

    def _replace_login(self, host: str, login: dict[str, str] | None) -> bool:
        with Credentials.editing(self.connection.home) as saved:
            had_one = saved.logins.pop(host, None) is not None
            if login:
                saved.logins[host] = login
        return had_one


def _size(cpus: int, memory_mb: int, disk_mb: int, init: str, platform: str) -> Json:
    size = {"cpuCount": cpus, "memoryMB": memory_mb, "diskSizeMB": disk_mb, "init": init}
    return size | ({"platform": platform} if platform else {})  # An older node refuses the field.


def _joining(networks: str | Sequence[str], aliases: str | Sequence[str]) -> Json:
    networks, aliases = ([one] if one and isinstance(one, str) else list(one) for one in (networks, aliases))
    if aliases and not networks:
        raise InvalidInput(
            "an alias needs a private network", hint="name one that `aenv network create` has made"
        )
    return {"networks": [{"network": one, "aliases": aliases} for one in networks]} if networks else {}
