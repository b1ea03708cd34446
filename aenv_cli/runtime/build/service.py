"""Builds as callers see them: asked for, run in the background, shared, watched and cancelled."""

import asyncio
import logging
import os
import uuid
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Protocol

from aenv_cli.errors import AenvError, Conflict, LimitExceeded, NotFound
from aenv_cli.registry.access import Access
from aenv_cli.runtime.build.dockerfile import DockerfilePlan
from aenv_cli.runtime.build.log import BuildLog, StoredLog
from aenv_cli.runtime.build.names import DEFAULT_TAG, check_tags, split_tag, tagged
from aenv_cli.runtime.build.workshop import Supplies, Workshop
from aenv_cli.runtime.catalog.builds import Build, LogLine
from aenv_cli.runtime.projects import current_caller
from aenv_cli.runtime.records import Snapshot, new_id, now
from aenv_cli.runtime.tasks import in_background, step
from aenv_cli.runtime.templates import Recipe, Shape

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 5

BUILD_SECONDS = 4 * 3600
# Others wait their turn.
BUILDS_AT_ONCE = max(4, os.cpu_count() or 0)
RECORDS_KEPT = timedelta(days=7)


class Plan(Protocol):
    """Plans that have the same `repr` do the same."""

    async def carry_out(self, workshop: Workshop) -> Snapshot: ...


@dataclass(frozen=True)
class PullPlan:
    """A pull that goes on without its caller."""

    recipe: Recipe

    async def carry_out(self, workshop: Workshop) -> Snapshot:
        return await workshop.templates.pull(self.recipe, "", workshop.access, workshop.log.progress)


@dataclass
class _Run:
    """One piece of work, and the builds that wait for it."""

    log: StoredLog
    builds: list[str] = field(default_factory=list)
    task: "asyncio.Task[object]" = field(init=False)


class Builds:
    def __init__(self, supplies: Supplies) -> None:
        self.uploads = supplies.uploads
        self._supplies = supplies
        self._catalog = supplies.catalog
        self._table = supplies.catalog.builds
        self.look_up, self.of_name = self._table.get, self._table.of_name
        self.that_made = self._table.that_made
        self._runs: dict[str, _Run] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._turns = asyncio.Semaphore(BUILDS_AT_ONCE)
        self._fail((build.id for build in self._table.unfinished()), _interrupted())

    def get(self, build_id: str) -> Build:
        if build := self._table.get(build_id):
            return build
        raise NotFound(f"build {build_id!r} was not found", hint="`aenv build` starts one")

    def lines(self, build: Build, offset: int, limit: int) -> list[LogLine]:
        return self._table.lines(build.log_id, offset, limit)

    async def paths_to_send(self, plan: DockerfilePlan, access: Access) -> list[str]:
        """Return what the context lacks for the ONBUILD triggers of the plan's bases. No layer is pulled."""
        return await plan.paths_to_send(partial(self._supplies.triggers_of, access))

    def reserve(self, reference: str, tags: Iterable[str] = (), shape: Shape | None = None) -> Build:
        """Record a build of `name[:tag]`. It waits until it is started, and the name until it is ready."""
        name, tag = split_tag(reference)
        tags = tuple(dict.fromkeys((*filter(None, [tag]), *tags))) or (DEFAULT_TAG,)
        check_tags(name, tags)
        earlier = self._table.of_name(name)
        build = Build(
            id=str(uuid.uuid4()),
            template_id=earlier[0].template_id if earlier else new_id(),
            name=name,
            tags=tags,
            created_at=now(),
            updated_at=now(),
            cpus=shape.cpus if shape else 0,
            memory_mb=shape.memory_mb if shape else 0,
        )
        with self._catalog.transaction():
            self._table.forget(before=now() - RECORDS_KEPT)
            self._table.put(build)
        return build

    def start(self, build_id: str, plan: Plan, access: Access) -> Build:
        """Start a build, or let it join one of the same template that does the same."""
        build = self.get(build_id)
        if build.status != "waiting":
            raise Conflict(f"build {build_id} has been started already", hint="ask for a new build")
        # Callers with other credentials must each prove that they may read the image.
        key = repr((build.template_id, plan, access.mirror, access.local_paths, access.logins))
        if (run := self._runs.get(key)) is None:
            run = self._runs[key] = _Run(StoredLog(self._catalog))
            work = self._work(key, run, plan, access, build)
            run.task = in_background(work, f"build {build.name}", caller=current_caller())
            self._tasks.add(run.task)
            run.task.add_done_callback(self._tasks.discard)
        run.builds.append(build.id)
        return self._update(build.id, status="building", log_id=run.log.id)

    async def run(self, plan: Plan, access: Access, build_log: BuildLog) -> Snapshot:
        """Make a template without a name or a record. The build ends if its caller leaves."""
        async with AsyncExitStack() as resources:
            with step("build an image"):
                snapshot = await self._carry_out(plan, access, build_log, "", resources)
            with self._catalog.transaction():
                self._reveal(snapshot.id)
        return snapshot

    def cancel(self, build_id: str, error: AenvError | None = None) -> None:
        """The work ends with the last build that waits for it."""
        if self.get(build_id).is_over:
            return
        self._fail([build_id], error or Conflict("the build was cancelled"))
        for key, run in list(self._runs.items()):
            if build_id in run.builds:
                run.builds.remove(build_id)
                if not run.builds:
                    del self._runs[key]
                    run.task.cancel()

    def forget(self, name: str) -> None:
        """Cancel a name's builds, and drop their records."""
        for build in self._table.of_name(name):
            self.cancel(build.id)
        with self._catalog.transaction():
            self._table.forget_name(name)

    async def close(self) -> None:
        for build in self._table.unfinished():
            self.cancel(build.id, _interrupted())
        if self._tasks:
            # One that waits for a store cannot be interrupted, and has been recorded as failed already.
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)

    async def _work(self, key: str, run: _Run, plan: Plan, access: Access, first: Build) -> None:
        async with AsyncExitStack() as resources:
            try:
                with step(f"build {first.name}"):
                    snapshot = await self._carry_out(plan, access, run.log, first.template_id, resources)
                    self._succeed(run, snapshot)
            except Exception as error:
                if not isinstance(error, AenvError):
                    log.exception("build %s failed unexpectedly", first.id)
                    error = AenvError(f"internal error: {error!r}", hint="the node's log has the details")
                self._fail(run.builds, error, run.log.step)
                run.log.say(error.message, "error")
            finally:
                if self._runs.get(key) is run:
                    del self._runs[key]

    async def _carry_out(
        self, plan: Plan, access: Access, build_log: BuildLog, template_id: str, resources: AsyncExitStack
    ) -> Snapshot:
        if self._turns.locked():
            build_log.say(f"Waiting: the node runs {BUILDS_AT_ONCE} builds at once")
        await resources.enter_async_context(self._turns)
        host = await self._supplies.services()
        snapshot = await _in_time(
            plan, Workshop(self._supplies, host, resources, build_log, access, template_id)
        )
        await self._supplies.snapshots.flush()
        return snapshot

    def _reveal(self, snapshot_id: str) -> None:
        if self._supplies.snapshots.get(snapshot_id).kind == "internal":
            self._catalog.snapshots.reveal(snapshot_id, "template", "")

    def _succeed(self, run: _Run, snapshot: Snapshot) -> None:
        snapshots, manifest = self._supplies.snapshots, snapshot.manifest
        with self._catalog.transaction():
            self._reveal(snapshot.id)
            for build_id in run.builds:
                size = {"cpus": manifest.cpus, "memory_mb": manifest.memory_mb}
                build = self._update(build_id, status="ready", snapshot_id=snapshot.id, **size)
                for tag in build.tags:
                    snapshots.name(snapshot.id, tagged(build.name, tag))
            run.log.say("The template is ready")

    def _fail(self, build_ids: Iterable[str], error: AenvError, failed_step: str = "") -> None:
        message = error.message.encode(errors="replace").decode()
        cause = {"error": message, "error_code": error.code, "hint": error.hint or ""}
        for build_id in build_ids:
            self._update(build_id, status="error", failed_step=failed_step, **cause)

    def _update(self, build_id: str, **changes: object) -> Build:
        build = self.get(build_id).model_copy(update={"updated_at": now(), **changes})
        with self._catalog.transaction():
            self._table.put(build)
        return build


async def _in_time(plan: Plan, workshop: Workshop) -> Snapshot:
    try:
        async with asyncio.timeout(BUILD_SECONDS) as limit:
            return await plan.carry_out(workshop)
    except TimeoutError:
        if not limit.expired():
            raise
        raise LimitExceeded(f"the build took more than the limit of {BUILD_SECONDS // 3600} hours") from None


def _interrupted() -> AenvError:
    return Conflict(
        "the node stopped before the build was done", hint="build again; finished steps are cached"
    )
