"""Starting a main process in a new machine, or finding the one that its snapshot holds."""

from dataclasses import replace

from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.agent import BadWorkingDirectory
from aenv_cli.runtime.containers.logs import Logs
from aenv_cli.runtime.containers.saved import running_in, with_main
from aenv_cli.runtime.containers.setup import prepare
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.records import Health, MainProcess, Sandbox, new_id, now
from aenv_cli.runtime.sandbox.main_process import guest_of
from aenv_cli.runtime.sandbox.records import SandboxRecords

MAIN_TAG = "main"


class MainLauncher:
    def __init__(self, records: SandboxRecords, logs: Logs) -> None:
        self._records = records
        self._logs = logs

    def saved(self, sandbox: Sandbox, manifest: Manifest) -> Manifest:
        return with_main(manifest, sandbox.main, self._logs.of(sandbox.id)) if sandbox.main else manifest

    async def launched(self, sandbox: Sandbox, instance: Instance, *, run: bool) -> Sandbox:
        if restored := running_in(instance.manifest):
            sandbox = sandbox.but(main=_going_on(sandbox, instance.manifest, restored))
            if sandbox.hostname != instance.hostname:
                await instance.rename(sandbox.hostname)
            return sandbox
        if sandbox.main and self._records.get(sandbox.id):
            self._logs.of(sandbox.id)  # They may be only in the snapshot that it is leaving.
        return await self.spawn(sandbox, instance) if sandbox.main and run else sandbox

    async def spawn(self, sandbox: Sandbox, instance: Instance) -> Sandbox:
        assert sandbox.main
        spec, guest = sandbox.main.spec, await guest_of(sandbox, instance)
        await prepare(guest, spec)
        env = {"TERM": "xterm", **guest.env} if spec.tty else {}
        command = guest.command(
            spec.argv, env=env, stdin=spec.stdin, pty=spec.terminal_size if spec.tty else None, tag=MAIN_TAG
        )
        command = replace(command, id=new_id(), lossless=True)
        try:
            process = await guest.agent.spawn(command)
        except BadWorkingDirectory:
            await guest.agent.files.mkdir(command.cwd, parents=True)
            process = await guest.agent.spawn(command)
        process.detach()
        started = MainProcess(
            spec=spec,
            status="running",
            runs=sandbox.main.runs + 1,
            restarts=sandbox.main.restarts,
            rewinds=sandbox.main.rewinds,
            pid=process.pid,
            command_id=process.id,
            started_at=now(),
            finished_at=sandbox.main.finished_at,
            health=Health() if spec.health else None,
        )
        return sandbox.but(main=started)


def _going_on(sandbox: Sandbox, manifest: Manifest, restored: MainProcess) -> MainProcess:
    """A resume keeps the record and the logs. Any other restore takes them from the snapshot."""
    own = sandbox.main
    is_resume = (sandbox.status == "paused" or sandbox.idle) and sandbox.snapshot_id == manifest.id
    if own and is_resume and (own.status, own.runs) == ("running", restored.runs):
        return own
    # Like a timeout, removal at the exit is chosen for a sandbox, and no snapshot brings it.
    spec = restored.spec.model_copy(update={"auto_remove": bool(own and own.spec.auto_remove)})
    return restored.but(spec=spec, rewinds=own.rewinds + 1 if own else 0)
