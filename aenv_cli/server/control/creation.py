"""Creating sandboxes, from templates, snapshots and images."""

from pathlib import PurePosixPath
from typing import Annotated

from fastapi import Header, Request, Response
from pydantic import AliasChoices, Field, JsonValue

from aenv_cli.errors import InvalidInput, Unsupported
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import Sandbox, SandboxOptions
from aenv_cli.runtime.sandbox.extension_params import checked_boot_args
from aenv_cli.runtime.templates import DriveRequest, Shape
from aenv_cli.server.context import NodeDep, access_for, api_router, service_of
from aenv_cli.server.control.extension import CheckedParams
from aenv_cli.server.control.network import NetworkConfig
from aenv_cli.server.control.volumes import VolumeMounts, check_known, mounts_of
from aenv_cli.server.dispatch import (
    NEW_SANDBOX,
)
from aenv_cli.server.views import Connection, Text, Variables, Wire, connection_of

router = api_router("sandboxes", dispatch=NEW_SANDBOX)

Seconds = Annotated[int, Field(ge=0, lt=1 << 31)]
Retention = Annotated[int, Field(ge=3600, le=100 * 365 * 86400 + 25 * 86400)]
_GUEST_MOUNTS = ("proc", "sys", "dev", "run")
# What the SDKs start when they are given `mcp` and no template. They run the gateway in it themselves.
_MCP_TEMPLATE = "mcp-gateway"


def lifetime(timeout: int) -> int:
    """To E2B 0 means a sandbox that has already expired, and to most who send it one that never does."""
    if not timeout:
        raise Unsupported(
            "aenv does not start a sandbox with a timeout of 0, which would end it at once",
            hint=f"give its lifetime in seconds, up to {(1 << 31) - 1}",
        )
    return timeout


class AutoResume(Wire):
    enabled: bool = False


class NewSandboxBase(Wire):
    timeout: Seconds | None = None
    metadata: dict[Text, Text] | None = None
    env_vars: Variables | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    secure: bool | None = Field(None, description="Ignored: every sandbox gets an access token.")
    allow_internet_access: bool | None = Field(
        None, validation_alias=AliasChoices("allow_internet_access", "allowInternetAccess")
    )
    network: NetworkConfig | None = None
    volume_mounts: VolumeMounts | None = None
    iam: dict[str, JsonValue] | None = None
    cpu_count: int | None = None
    memory_mb: int | None = None
    disk_size_mb: int | None = None
    paused_retention_seconds: Retention | None = None
    custom_extension_params: CheckedParams | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.cpu_count or 0, self.memory_mb or 0, self.disk_size_mb or 0)

    async def options(self, node: Node, *, timeout: int, auto_pause: bool = False) -> SandboxOptions:
        """The keyword arguments are the route's defaults."""
        auto_pause = auto_pause if self.auto_pause is None else self.auto_pause
        auto_resume = bool(self.auto_resume and self.auto_resume.enabled)
        disk_only = self.auto_pause_memory is False
        network = self.network or NetworkConfig()
        if disk_only and (auto_resume or not auto_pause):
            raise InvalidInput("autoPauseMemory: false needs autoPause, and rules out autoResume")
        if self.iam:
            raise Unsupported(
                "aenv does not offer workload identities (iam)", hint="add a secret with network.rules"
            )
        shown = self.network.shown() if self.network else None
        egress = await network.parse(node, current_project(), self.allow_internet_access)
        options = SandboxOptions(
            timeout=timeout if self.timeout is None else lifetime(self.timeout),
            on_timeout="pause-disk" if disk_only else "pause" if auto_pause else "kill",
            auto_resume=auto_resume,
            idle_pause=node.settings.idle_pause,
            paused_retention=self.paused_retention_seconds,
            metadata=self.metadata or {},
            env=self.env_vars or {},
            mounts=mounts_of(self.volume_mounts),
            secure=True,
            private_ports=not network.allow_public_traffic,
            extra={"network": shown, "allowInternetAccess": self.allow_internet_access},
        )
        if self.custom_extension_params is not None:
            options = options.model_copy(update={"extension_params": self.custom_extension_params})
        # Otherwise a snapshot's sandbox has the rules of the one that it was taken of.
        is_given = egress.has_lists or egress != EgressRules()
        return options.model_copy(update={"egress": egress}) if is_given else options


class NewSandbox(NewSandboxBase):
    template_id: Text
    mcp: JsonValue = Field(None, description="As in E2B, the client starts the template's mcp-gateway.")


class DriveSource(Wire):
    image: Text


class AttachedDrive(Wire):
    drive_id: str = Field(pattern=r"^\w[\w.-]*$", max_length=64)
    source: DriveSource
    read_only: bool = True
    mount_path: Text = ""
    sub_path: Text = ""
    disk_size_mb: int = 0

    def request(self) -> DriveRequest:
        path, below = PurePosixPath(self.mount_path or f"/mnt/{self.drive_id}"), PurePosixPath(self.sub_path)
        if path.root != "/" or len(path.parts) < 2 or ".." in path.parts or path.parts[1] in _GUEST_MOUNTS:
            raise InvalidInput(
                f"drive {self.drive_id} cannot be mounted at {str(path)!r}",
                hint="give an absolute path without '..', outside /proc, /sys, /dev and /run",
            )
        if below.is_absolute() or ".." in below.parts:
            raise InvalidInput(f"the subPath of drive {self.drive_id} must be relative and without '..'")
        size = Shape(disk_mb=self.disk_size_mb).disk_mb
        return DriveRequest(self.drive_id, self.source.image, str(path), self.read_only, self.sub_path, size)


class NewColdSandbox(NewSandboxBase):
    image: Text = Field(min_length=1)
    attached_drives: list[AttachedDrive] | None = None
    extra_boot_args: str = Field("", pattern=r"^[ -~]*$", max_length=512)


async def _create(
    node: Node, request: Request, body: NewSandbox, options: SandboxOptions, key: str
) -> Connection:
    async def start() -> Sandbox:
        await check_known(node, options.mounts)
        shape = body.shape
        image = options.metadata.get(node.settings.image_metadata_key, "")
        if (image or body.template_id) == _MCP_TEMPLATE and not node.templates.knows(_MCP_TEMPLATE):
            raise Unsupported(
                "aenv does not come with E2B's MCP gateway",
                hint=f"build a template named {_MCP_TEMPLATE} that holds the program of that name",
            )
        template = await node.tags.resolve(
            image or body.template_id, access_for(request), is_image=bool(image)
        )
        extra = options.extra | {"templateID": node.tags.template_id_of(template)}
        return await node.sandboxes.start(
            await node.templates.warm(template, shape),
            options.model_copy(update={"extra": extra}),
            template=template,
        )

    return connection_of(await service_of(request).creations.once(key, start), node.settings.domain)


IdempotencyKey = Annotated[str, Header(alias="Idempotency-Key", max_length=255)]


@router.post("/v2/sandboxes", status_code=201)
async def create(body: NewSandbox, node: NodeDep, request: Request, key: IdempotencyKey = "") -> Connection:
    return await _create(node, request, body, await body.options(node, timeout=300), key)


@router.post("/sandboxes", status_code=201)
async def create_v1(
    body: NewSandbox, node: NodeDep, request: Request, key: IdempotencyKey = ""
) -> Connection:
    return await _create(node, request, body, await body.options(node, timeout=15), key)


@router.post("/sandboxes-cold", status_code=201)
async def create_cold(
    body: NewColdSandbox, node: NodeDep, request: Request, response: Response
) -> Connection:
    """Boot an image, or a snapshot's disk, with no template in between."""
    options = await body.options(node, timeout=15, auto_pause=True)
    options = options.model_copy(update={"boot_args": checked_boot_args(body.extra_boot_args, node.settings)})
    drives = [drive.request() for drive in body.attached_drives or ()]
    if min(len({drive.name for drive in drives}), len({drive.mount_path for drive in drives})) < len(drives):
        raise InvalidInput("each attached drive needs a driveID and a mountPath of its own")
    await check_known(node, options.mounts)
    snapshot = await node.templates.cold(body.image, body.shape, access_for(request), drives=drives)
    sandbox = await node.sandboxes.start(snapshot, options)
    response.headers["x-agentenv-sandbox-id"] = sandbox.id
    return connection_of(sandbox, node.settings.domain)
