"""A sandbox's parameters for the operator's extension, and its arguments for the guest's kernel."""

from pydantic import JsonValue

from aenv_cli.config import Settings
from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.extension import Params
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.tasks import uninterruptible


def checked_boot_args(text: str, settings: Settings) -> str:
    for word in text.split():
        if '"' in word or not word.startswith(settings.boot_args_prefixes):
            raise InvalidInput(
                f"the kernel argument {word!r} is not allowed",
                hint="it must have no quotes, and begin with one of the node's boot_args_prefixes",
            )
    return " ".join(text.split())


class ExtensionParams:
    def __init__(self, records: SandboxRecords, supervisor: Supervisor) -> None:
        self._records = records
        self._supervisor = supervisor

    @uninterruptible
    async def patch(self, reference: str, patch: JsonValue) -> Params:
        """The extension says what a patch means, and answers with all the parameters."""
        async with self._supervisor.locked(reference) as sandbox:
            hooks = (await self._supervisor.services()).require_extension().hooks
            if sandbox.status != "running":
                raise not_running(sandbox)
            params = (await hooks.ask("patch-params", {"sandboxId": sandbox.id, "patch": patch})).params or {}
            options = sandbox.options.model_copy(update={"extension_params": params})
            self._records.commit(sandbox.but(options=options), "the extension's parameters changed")
            return params
