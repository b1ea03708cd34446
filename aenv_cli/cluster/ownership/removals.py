"""Finding a removed sandbox. etcd has forgotten it, and only its last node keeps its history."""

import asyncio
from contextlib import suppress

from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.schema import Member
from aenv_cli.errors import AenvError
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.history import Removal
from aenv_cli.runtime.projects import current_project, within
from aenv_cli.runtime.records import Sandbox, is_id

_ASK_SECONDS = 2


class AskRemoval(Record):
    reference: str
    project: str = ""


class Remembered(Record):
    removal: Removal | None = None


class Removals:
    def __init__(self, core: Core, members: Members, peers: Peers) -> None:
        self._core = core
        self._members = members
        self._peers = peers

    def answer(self, question: AskRemoval) -> Remembered:
        with within(question.project):
            return Remembered(removal=self._core.records.removal(question.reference))

    def note_given_up(self, lost: Sandbox) -> None:
        """Remember the removal of a sandbox that was lost with its node."""
        self._core.history.add_removal(Removal.of(lost, "removed"))

    async def find(self, reference: str) -> tuple[Removal | None, Member | None]:
        """Return the latest removal that a reference fits, and its node unless that is this one."""
        own = self._core.records.removal(reference)
        if own and is_id(reference):
            return own, None
        others = [one for one in self._members.alive if one.id != self._core.node_id]
        answers = await asyncio.gather(*(self._ask(one, reference) for one in others))
        found = [(one, node) for one, node in zip([own, *answers], [None, *others], strict=True) if one]
        return max(found, key=lambda pair: pair[0].time) if found else (None, None)

    async def _ask(self, member: Member, reference: str) -> Removal | None:
        with suppress(AenvError):  # It is away, or too old to keep histories.
            question = AskRemoval(reference=reference, project=current_project())
            return (await self._peers.call(member, "removal", question, Remembered, _ASK_SECONDS)).removal
        return None
