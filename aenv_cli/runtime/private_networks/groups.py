"""The members of joined networks, held still and saved at one moment."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)

from aenv_cli.errors import NotFound
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.moment import CalledOff, Moment
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.tasks import uninterruptible


class Groups:
    """A group is the members of some networks, and of all that share a member with those.

    A member without a machine has been silent since its last snapshot, which so belongs to any later moment.
    The methods that take a group need it to be `locked`.
    """

    def __init__(self, core: Core, saver: Saver) -> None:
        self._records = core.records
        self._members = core.members
        self._supervisor = core.supervisor
        self._saver = saver

    def locked(self, network_id: str) -> AbstractAsyncContextManager[list[Sandbox]]:
        """Yield a network's group, oldest first, while nothing else changes the state of a member."""
        return self._locked(lambda: self._members.of(*self._members.joined_to([network_id])))

    def locked_with(self, sandbox_id: str) -> AbstractAsyncContextManager[list[Sandbox]]:
        """The same for a sandbox's group. One that is on no network is a group by itself."""
        return self._locked(lambda: self._members.group_of(sandbox_id) or [self._records.find(sandbox_id)])

    @asynccontextmanager
    async def _locked(self, group: Callable[[], list[Sandbox]]) -> AsyncIterator[list[Sandbox]]:
        while True:
            async with AsyncExitStack() as locks:
                ids = {one.id for one in group()}
                for sandbox_id in sorted(ids):  # In one order, so that two captures cannot block each other.
                    with suppress(NotFound):
                        sandbox = await locks.enter_async_context(self._supervisor.locked(sandbox_id))
                        await self._saver.end_machine(sandbox)
                if ids.issuperset(one.id for one in group()):
                    yield group()
                    return

    @uninterruptible
    async def checkpoint_with(self, sandbox_id: str) -> None:
        """Give the running members of a sandbox's group newer snapshots to go back to."""
        async with self.locked_with(sandbox_id) as group:
            await self.checkpoint(group)

    async def pause(self, group: list[Sandbox], event: str) -> None:
        def pause_idle_members() -> None:
            for member in group:
                if member.idle:
                    self._saver.pause_idle(member, event, memory=True)

        await self._at_one_moment(
            group,
            lambda member, moment: self._saver.pause(member, event, memory=True, moment=moment),
            pause_idle_members,
        )

    async def make_idle(self, group: list[Sandbox], event: str) -> None:
        """Pause the members without their callers noticing. The use of one wakes them all."""
        await self._at_one_moment(
            group,
            lambda member, moment: self._saver.pause(
                member.but(idle=True), event, memory=True, sync=True, moment=moment
            ),
        )

    async def checkpoint(
        self, group: list[Sandbox], *, sync: bool = False, with_it: Callable[[], object] = lambda: None
    ) -> list[Sandbox]:
        """Return the members, whose snapshots are now of one moment. `with_it` runs in their transaction."""
        saved: list[Sandbox] = []

        def finish() -> None:
            saved.extend(self._records.find(member.id) for member in group)
            with_it()

        await self._at_one_moment(
            group,
            lambda member, moment: self._saver.snapshot(member, "internal", sync=sync, moment=moment),
            finish,
        )
        return saved

    async def _at_one_moment(
        self,
        group: list[Sandbox],
        save: Callable[[Sandbox, Moment], Awaitable[object]],
        finish: Callable[[], None] = lambda: None,
    ) -> None:
        @contextmanager
        def transaction() -> Iterator[None]:
            with self._records.together():
                yield
                finish()

        async def save_member(member: Sandbox) -> None:
            try:
                await save(member, moment)
            except BaseException:
                moment.call_off()
                raise

        if not (running := [member for member in group if member.state == "running"]):
            with transaction():
                return
        moment = Moment(len(running), transaction)
        failures = filter(None, await asyncio.gather(*map(save_member, running), return_exceptions=True))
        for failure in sorted(failures, key=lambda one: isinstance(one, CalledOff)):
            raise failure
