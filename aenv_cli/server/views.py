"""Sandboxes and snapshots in E2B's shapes, with a few fields of our own."""

from datetime import UTC, datetime
from typing import Annotated, Literal, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue
from pydantic.alias_generators import to_camel

from aenv_cli.runtime.network.proxy_rules import ProxyRules
from aenv_cli.runtime.projects import qualified, shown
from aenv_cli.runtime.records import Sandbox, SandboxOptions, Snapshot

ENVD_VERSION = "0.6.13"
# E2B has no way to say that a sandbox never times out.
NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def _wire_name(field: str) -> str:
    name = to_camel(field)
    return name[:-2] + name[-2:].upper() if name.endswith(("Id", "Mb")) else name


class Wire(BaseModel):
    """A JSON body. `sandbox_id` is `sandboxID` on the wire, and `memory_mb` is `memoryMB`."""

    model_config = ConfigDict(alias_generator=_wire_name, populate_by_name=True)


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("the text holds a NUL character")
    text.encode()  # Refuses half of a surrogate pair.
    return text


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not name or "=" in name:
            raise ValueError(f"{name!r} cannot name a variable")
    return env


Text = Annotated[str, AfterValidator(_storable)]
Variables = Annotated[dict[Text, Text], AfterValidator(_variables)]


class Connection(Wire):
    template_id: str
    sandbox_id: str
    client_id: str
    envd_version: str
    alias: str | None = None
    envd_access_token: str | None = None
    traffic_access_token: str | None = None
    domain: str | None = None
    warnings: list[str] | None = None


class Lifecycle(Wire):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class NamedMount(Wire):
    name: Text
    path: Text


class Listed(Wire):
    template_id: str
    sandbox_id: str
    client_id: str
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    state: Literal["running", "paused", "crashed"]
    envd_version: str
    paused_retention_seconds: int | None
    expires_at: datetime | None
    metadata: dict[str, str]
    alias: str | None = None
    name: str | None = None
    created_at: datetime | None = None
    parent_id: str | None = None
    forked_from: str | None = None
    project: str | None = None
    crash_reason: str | None = None
    volume_mounts: list[NamedMount] | None = None
    # In a cluster: where it is, and that it went back to a snapshot when a node failed.
    node_id: str | None = None
    recovery: str | None = None
    # Whether a paused one would survive a power cut, and in a cluster the loss of its node.
    durable: bool | None = None


class Detail(Listed):
    envd_access_token: str | None = None
    domain: str | None = None
    allow_internet_access: bool | None = None
    network: JsonValue = None
    lifecycle: Lifecycle | None = None
    pause_mode: Literal["full", "filesystem"] | None = None
    warnings: list[str] | None = None


class SnapshotInfo(Wire):
    snapshot_id: str
    platform: str
    names: list[str]
    kind: str
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    created_at: datetime
    updated_at: datetime
    size_bytes: int
    durable: bool
    has_memory: bool
    # How many sandboxes it holds, if it is a network's.
    members: int | None = None
    sandbox_id: str | None = None
    parent_id: str | None = None
    project: str | None = None
    image: str | None = None
    labels: dict[str, str] | None = None
    expires_at: datetime | None = None


def _present(**fields: object) -> dict[str, object]:
    """Keep the fields that have a value. Routes leave the others out of the JSON."""
    return {key: value for key, value in fields.items() if value not in (None, "", [])}


def connection_of(sandbox: Sandbox, domain: str) -> Connection:
    optional = _present(
        alias=sandbox.template_name,
        envd_access_token=sandbox.access_token,
        traffic_access_token=sandbox.traffic_token,
        domain=domain,
        warnings=list(sandbox.warnings),
    )
    identity = {"template_id": sandbox.shown_template_id, "sandbox_id": sandbox.id}
    return Connection.model_validate(
        {**identity, "client_id": "aenv", "envd_version": ENVD_VERSION, **optional}
    )


def e2b_state(sandbox: Sandbox) -> Literal["running", "paused"]:
    """E2B's clients know two states. To them an idle sandbox runs, and a crashed one is paused."""
    return "running" if sandbox.is_live else "paused"


def listed_fields(sandbox: Sandbox, show_crashed: bool = False) -> dict[str, object]:
    return {
        "template_id": sandbox.shown_template_id,
        "sandbox_id": sandbox.id,
        "client_id": "aenv",
        "started_at": sandbox.started_at,
        "end_at": sandbox.end_at or NEVER,
        "cpu_count": sandbox.cpus,
        "memory_mb": sandbox.memory_mb,
        "disk_size_mb": sandbox.disk_mb,
        "state": sandbox.state if show_crashed else e2b_state(sandbox),
        "envd_version": ENVD_VERSION,
        "paused_retention_seconds": sandbox.options.paused_retention,
        "expires_at": None if sandbox.is_live else sandbox.due_at,
        "metadata": sandbox.options.metadata,
        "created_at": sandbox.created_at,
    } | _present(
        alias=sandbox.template_name,
        name=shown(qualified(sandbox.options.name, sandbox.project)),
        project=sandbox.project,
        parent_id=sandbox.parent_id,
        forked_from=sandbox.forked_from,
        crash_reason=sandbox.crash_reason,
        volume_mounts=[
            {"name": one.volume, "path": one.path} for one in sandbox.options.mounts if one.volume
        ],
        node_id=sandbox.node,
        recovery=sandbox.recovery,
        durable=sandbox.stored_id == sandbox.snapshot_id
        if sandbox.node and sandbox.state == "paused"
        else None,
    )


def listed_of(sandbox: Sandbox, *, show_crashed: bool = False) -> Listed:
    return Listed.model_validate(listed_fields(sandbox, show_crashed))


def _network_of(options: SandboxOptions) -> JsonValue:
    """The settings as the caller spelt them, with the rules that it inherited if it gave none."""
    given, rules = options.extra.get("network"), options.egress_in_force
    settings = given if isinstance(given, dict) else {}
    has_rules = "allowOut" in settings or "denyOut" in settings
    added = _proxy_settings(rules.proxy) if rules.proxy else {}
    if (rules.allow or rules.deny) and not has_rules and options.extra.get("allowInternetAccess") is None:
        added |= {"allowOut": [*rules.allow], "denyOut": [*rules.deny]}
    return settings | added if added else given


def _proxy_settings(proxy: ProxyRules) -> dict[str, JsonValue]:
    """As in E2B, a password and a header with a randomized placeholder are left out."""
    settings: dict[str, JsonValue] = {}
    if proxy.domains:
        settings["rules"] = {
            rule.domain: [
                {
                    "transform": {
                        "headers": {one.name: one.value for one in rule.headers if not one.is_conditional}
                    }
                }
            ]
            for rule in proxy.domains
        }
    if socks := proxy.socks:
        tls = {"enabled": True, "serverName": socks.server_name, "caCert": socks.ca_cert}
        parts = {
            "address": f"{socks.host}:{socks.port}",
            "username": socks.username,
            "tls": socks.tls and {name: value for name, value in tls.items() if value},
        }
        settings["egressProxy"] = cast(JsonValue, {name: value for name, value in parts.items() if value})
    return settings


def detail_of(sandbox: Sandbox, last: Snapshot, domain: str, *, show_crashed: bool = False) -> Detail:
    return Detail.model_validate(detail_fields(sandbox, last, domain, show_crashed))


def detail_fields(
    sandbox: Sandbox, last: Snapshot | None, domain: str, show_crashed: bool = False
) -> dict[str, object]:
    """`last` is the snapshot that the sandbox would resume from. Only a paused one needs it."""
    options = sandbox.options
    lifecycle = Lifecycle(
        on_timeout="kill" if options.on_timeout == "kill" else "pause", auto_resume=options.auto_resume
    )
    paused: dict[str, object] = {}
    if last and sandbox.state == "paused" and (show_crashed or not sandbox.idle):
        paused = {"pause_mode": "full" if last.manifest.frozen else "filesystem"}
        paused |= {} if sandbox.node else {"durable": last.durable}
    optional = _present(
        envd_access_token=sandbox.access_token,
        domain=domain,
        allow_internet_access=options.extra.get("allowInternetAccess"),
        network=_network_of(options),
        lifecycle=lifecycle,
        warnings=list(sandbox.warnings),
        **paused,
    )
    return listed_fields(sandbox, show_crashed) | optional


def info_of(snapshot: Snapshot) -> SnapshotInfo:
    manifest = snapshot.manifest
    required = {
        "snapshot_id": snapshot.id,
        "platform": manifest.architecture.platform,
        "names": list(snapshot.names),
        "kind": snapshot.kind,
        "cpu_count": manifest.cpus,
        "memory_mb": manifest.memory_mb,
        "disk_size_mb": manifest.disk.size >> 20,
        "created_at": manifest.created,
        "updated_at": manifest.created,
        "size_bytes": snapshot.size,
        "durable": snapshot.durable,
        "has_memory": any(one.frozen for one in (manifest, *manifest.members)),
    }
    optional = _present(
        sandbox_id=snapshot.sandbox_id,
        members=len(manifest.members) or None,
        project=snapshot.project,
        parent_id=manifest.parent,
        image=manifest.image,
        labels=manifest.labels or None,
        expires_at=manifest.expires_at,
    )
    return SnapshotInfo.model_validate(required | optional)
