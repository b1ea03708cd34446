"""The event that a change of a sandbox's record stands for."""

from aenv_cli.runtime.history.events import Events
from aenv_cli.runtime.records import MainProcess, Sandbox


def publish_change(events: Events, before: Sandbox | None, after: Sandbox, message: str) -> None:
    if before is None:
        events.publish("created", after, **({"forked_from": after.forked_from} if after.forked_from else {}))
    if kind := _kind(before, after):
        cause = after.cause_of_crash if kind == "crashed" else ""
        events.publish(kind, after, cause=cause, message=message)
    if after.main:
        _publish_main(events, before.main if before else None, after, after.main)


def _publish_main(events: Events, old: MainProcess | None, sandbox: Sandbox, new: MainProcess) -> None:
    was_running = old is not None and old.status == "running"
    if new.status != "running":
        if was_running:
            cause = "out_of_memory" if new.oom_killed else ""
            events.publish("main_exited", sandbox, cause=cause, status=str(new.exit_code))
    elif not (old and was_running and old.runs == new.runs):
        events.publish("main_started", sandbox)
    elif old.health and new.health and old.health.status != new.health.status:
        events.publish("health", sandbox, status=new.health.status)


def _kind(before: Sandbox | None, after: Sandbox) -> str:
    if after.state == "crashed":
        return "" if before and before.state == "crashed" else "crashed"
    if after.is_stopped or (before and before.is_stopped):  # Its main process has events of its own.
        return ""
    if before is None:
        return "started" if after.is_live else ""
    if after.machine and after.machine != before.machine:
        # A resume restores what the sandbox had, or a hidden form of that which boots.
        if before.machine or after.snapshot_id == after.parent_id != before.snapshot_id:
            return "rolled_back"
        return "woken" if before.idle else "resumed"
    if after.idle and not before.idle:
        return "idled"
    return "paused" if before.is_live and not after.is_live else ""
