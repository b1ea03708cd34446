"""Noticing that a clone has died, and saying whose fault that is. No supervisor does it for a clone."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aenv_cli.errors import AenvError, Conflict, GuestUnresponsive, RemoteError
from aenv_cli.runtime.agent import Agent
from aenv_cli.runtime.machine.instance import ANSWER_TIMEOUT, Instance
from aenv_cli.runtime.machine.outages import describe_failure
from aenv_cli.runtime.sandbox.crashes import Crash
from aenv_cli.runtime.sandbox.interruptions import blame_the_host_if_due
from aenv_cli.runtime.vmm.console import last_words

_PING_INTERVAL = 30
# A guest whose console says that it has halted, and that is silent for this long, has.
_HALT_SECONDS = 3
# The link to a VMM that dies can break a moment before its exit is known.
_EXIT_SECONDS = 1


@asynccontextmanager
async def watched(instance: Instance) -> AsyncIterator[None]:
    """The block fails if a store has failed one of the guest's reads: its result would not be the agent's."""
    watch = asyncio.create_task(_close_once_silent(instance, await instance.agent()))
    try:
        yield
    except AenvError as error:
        if crash := await _crash_behind(error, instance, has_halted=watch.done() and watch.result()):
            raise Conflict(
                f"the grader's clone has crashed: {crash.reason}",
                hint="the sandbox itself is unharmed",
                cause=crash.cause,
            ) from None
        await blame_the_host_if_due(error, instance)
        raise
    finally:
        watch.cancel()
    if failure := await instance.stores.last_failure(math.inf):
        raise RemoteError(
            f"cannot grade: {describe_failure(failure)}", hint=failure.hint, cause="store_unavailable"
        )


@asynccontextmanager
async def with_still_folders(instance: Instance) -> AsyncIterator[None]:
    """The block fails if the guest uses a shared file that changes meanwhile: the sandbox still has it."""
    if instance.folders:
        await instance.folders.watch()
    yield
    if instance.folders and (path := instance.folders.changed):
        raise Conflict(
            f"cannot grade: a shared folder changed while the grader was using {path[:200]!r}",
            hint="pause the sandboxes that write to that folder, and grade again",
            cause="folder_changed",
        )


async def _close_once_silent(instance: Instance, agent: Agent) -> bool:
    """Return whether the guest has halted. It is the guest that ends a command at its timeout."""
    suspected, has_halted = asyncio.Event(), False
    instance.machine.on_halt.add(suspected.set)
    with suppress(AenvError):
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_INTERVAL):
                    await suspected.wait()
            has_halted = suspected.is_set()
            suspected.clear()
            await agent.ping(_HALT_SECONDS if has_halted else ANSWER_TIMEOUT)
    agent.close()
    return has_halted


async def _crash_behind(error: AenvError, instance: Instance, *, has_halted: bool) -> Crash | None:
    process = instance.machine.process
    if not instance.storage.alive:
        return Crash("storage_died", "the storage process died")
    if type(error) not in (GuestUnresponsive, AenvError):
        return None
    with suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):
            await process.wait()
    if not process.running:
        crash = Crash.of_exit(instance.folder, process)
    elif has_halted:
        crash = Crash("guest_power_off", f"its guest halted: {last_words(instance.folder)}")
    else:
        return None
    return crash.after(await instance.stores.last_failure())
