"""The one moment at which several machines are captured."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from aenv_cli.errors import AenvError

# Puts a capture into the catalog, and returns what is left to do once the transaction has ended.
Commit = Callable[[], Callable[[], None]]


class CalledOff(AenvError):
    """The capture of another machine has failed."""


class Moment:
    """Each machine's capture waits at `meet` for the others, and all are committed in one `transaction`."""

    def __init__(
        self, machines: int = 1, transaction: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._machines = machines
        self._transaction = transaction
        self._waiting: list[asyncio.Future[None]] = []
        self._commits: list[Commit] = []
        self._is_off = False

    async def meet(self) -> None:
        self._waiting.append(arrival := asyncio.get_running_loop().create_future())
        # One whose wait was cancelled is about to thaw.
        if self._is_off or any(one.cancelled() for one in self._waiting):
            self.call_off()
        elif len(self._waiting) == self._machines:
            self._commit_all()
            while self._waiting:
                self._waiting.pop().set_result(None)
        await arrival

    async def commit(self, commit: Commit) -> None:
        self._commits.append(commit)
        await self.meet()

    def _commit_all(self) -> None:
        if not self._commits:
            return
        try:
            with self._transaction():
                afterwards = [commit() for commit in self._commits]
        except BaseException:
            self._waiting.pop()  # The last to arrive reports the cause.
            raise
        for finish in afterwards:
            finish()

    def call_off(self) -> None:
        """Fail the captures that wait, and those that are still to arrive."""
        self._is_off = True
        while self._waiting:
            if not (arrival := self._waiting.pop()).cancelled():
                arrival.set_exception(CalledOff("the capture of another member has failed"))
