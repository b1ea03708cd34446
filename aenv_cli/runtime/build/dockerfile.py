"""Carrying out a Dockerfile. Only the stages that the target needs are built."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

from e2b_dockerfile_utils import chomp_heredoc_content

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.dockerfile import Instruction, blaming, flags_of, is_on, parse_dockerfile, values_of
from aenv_cli.dockerfile.inputs import context_paths, file_sources
from aenv_cli.dockerfile.outline import Needed, Outline, TriggersOf
from aenv_cli.dockerfile.words import expand, title_of
from aenv_cli.errors import Conflict
from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.build import context
from aenv_cli.runtime.build.copying import Source
from aenv_cli.runtime.build.machine import BuildMachine
from aenv_cli.runtime.build.modes import Chmod
from aenv_cli.runtime.build.run import Run
from aenv_cli.runtime.build.scope import Scope
from aenv_cli.runtime.build.secrets import Secrets
from aenv_cli.runtime.build.stage import Stage
from aenv_cli.runtime.build.steps import Sources, copy, enter_folder
from aenv_cli.runtime.build.trees import GuestTree, boot_traces
from aenv_cli.runtime.build.workshop import Workshop
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates import Readiness, Shape

# Turns an image's name in a Dockerfile into the template or the source to take for it.
Locate = Callable[[str, Architecture], Awaitable[str]]


@dataclass(frozen=True)
class DockerfilePlan:
    text: str
    # The key of the uploaded context; empty if nothing is copied from it.
    context: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str = ""
    # Takes the place of the image that the target descends from.
    image: str = ""
    shape: Shape = field(default_factory=Shape)
    force: bool = False
    start_cmd: str = ""
    ready_cmd: str = ""
    readiness: Readiness = field(default_factory=Readiness)
    secrets: Secrets = field(default_factory=Secrets)
    # What the context holds for ONBUILD triggers, beside all that the Dockerfile itself names.
    trigger_paths: tuple[str, ...] = ()
    # Added to the image's own.
    labels: Mapping[str, str] = field(default_factory=dict)
    # Whether any RUN has a network.
    online: bool = True
    locate: Locate | None = None

    def __post_init__(self) -> None:
        self.outline.needed({})  # Refuses what it can before the build is begun.

    @cached_property
    def outline(self) -> Outline:
        file, architecture = parse_dockerfile(self.text), self.shape.architecture or HOST
        return Outline(file, self.arguments, self.target, self.image, architecture)

    @property
    def _sent_paths(self) -> set[str]:
        file = self.outline.file
        own = context_paths(chain(*(stage.instructions for stage in file.stages)), file.escape)
        return {*own, *self.trigger_paths}

    def _unsent_paths(self, needed: Needed) -> list[str]:
        wanted, sent = context_paths(chain(*needed.values()), self.outline.file.escape), self._sent_paths
        return [] if "/" in sent else sorted(wanted - sent)

    async def paths_to_send(self, triggers_of: TriggersOf) -> list[str]:
        """Return what ONBUILD triggers read of the context, and the client could not know to send."""
        if "/" in self._sent_paths:
            return []
        return self._unsent_paths(await self.outline.resolve(triggers_of))

    async def carry_out(self, workshop: Workshop) -> Snapshot:
        stages = _Stages(self, workshop)
        needed = await self.outline.resolve(stages.triggers_of)
        if unsent := self._unsent_paths(needed):
            raise Conflict(
                f"an ONBUILD trigger reads {unsent[0]} of the context, which was not sent",
                hint="build again with an up-to-date client, or `aenv pull --name` the base image first",
            )
        for index, instructions in needed.items():
            await stages.build(index, instructions)
        built = stages.built[self.outline.target]
        config = built.config.model_copy(update={"labels": {**built.config.labels, **self.labels}})
        built = built.model_copy(update={"config": config})
        if self.start_cmd or self.ready_cmd:
            commands = {"start_cmd": self.start_cmd or built.start_cmd, "ready_cmd": self.ready_cmd}
            built = built.model_copy(update=commands)
        return await workshop.finish(built, self.readiness, force=self.force)


class _Stages:
    def __init__(self, plan: DockerfilePlan, workshop: Workshop) -> None:
        self._plan = plan
        self._outline = plan.outline
        self._workshop = workshop
        self.built: dict[int, Manifest] = {}
        # A tag that moves meanwhile stays what it first was.
        self._images: dict[tuple[str, Architecture], Manifest] = {}
        self._variables: dict[int | str, Mapping[str, str]] = {}

    async def _image(self, name: str, architecture: Architecture) -> Manifest:
        if (name, architecture) not in self._images:
            source = await self._plan.locate(name, architecture) if self._plan.locate else name
            shape = replace(self._plan.shape, architecture=architecture)
            self._images[name, architecture] = await self._workshop.base(source, shape)
        return self._images[name, architecture]

    async def triggers_of(self, image: str, architecture: Architecture) -> Sequence[str]:
        return (await self._image(image, architecture)).config.on_build

    async def _manifest_of(self, index: int, origin: int | str) -> Manifest:
        if isinstance(origin, int):
            return self.built[origin]
        return await self._image(origin, self._outline.architecture_of(index))

    async def _named(self, index: int, word: str) -> Manifest:
        return await self._manifest_of(index, self._outline.origin(word, index))

    async def build(self, index: int, instructions: Sequence[Instruction]) -> None:
        log, text, base = self._workshop.log, self._outline.file.stages[index], self._outline.base(index)

        total = len(instructions) + 1
        log.say(
            log.title(text.name, 1, total, f"FROM {base if isinstance(base, str) else text.start.args[0]}")
        )
        async with self._workshop.stage(
            await self._manifest_of(index, base), force=self._plan.force
        ) as stage:
            stage.configure(on_build=())  # They are among the instructions, and go no further.
            scope = Scope(self._outline, stage.config, self._variables.get(base, {}))
            for number, instruction in enumerate(instructions, 2):
                log.step = str(instruction.start_line)
                with blaming(instruction):
                    title = log.title(text.name, number, total, title_of(instruction.original))
                    await self._follow(index, stage, scope, instruction, title)
        self.built[index], self._variables[index] = stage.manifest, scope.variables

    async def _follow(
        self, index: int, stage: Stage, scope: Scope, instruction: Instruction, title: str
    ) -> None:
        match instruction.name:
            case "RUN":
                run = Run(self._workshop, self._plan.context, self._plan.secrets, partial(self._named, index))
                await run.do(stage, scope, instruction, title, online=self._plan.online)
            case "COPY" | "ADD":
                owner, mode = (
                    scope.expand(flags_of(instruction).get(flag, "")) for flag in ("chown", "chmod")
                )
                chmod, sources = Chmod(mode), await self._sources(index, scope, instruction)
                await copy(stage, title, sources, scope.expand(instruction.args[-1]), owner, chmod)
            case "WORKDIR":
                await enter_folder(stage, title, scope.expand(instruction.args[0]))
            case _:
                stage.log.say(title)
                stage.configure(**scope.settings(instruction, stage.config))

    async def _sources(self, index: int, scope: Scope, instruction: Instruction) -> Sources:
        workshop, upload, flags = self._workshop, self._plan.context, flags_of(instruction)
        selection = context.Selection(
            patterns=tuple(map(scope.expand, file_sources(instruction))),
            excluded=tuple(values_of(instruction, "exclude")),
            parents=bool(is_on(instruction, "parents")),
        )
        documents = []
        for document in instruction.heredocs:
            text = chomp_heredoc_content(document.content) if document.chomp else document.content
            text = expand(text, scope.variables, keep_quotes=True) if document.expand else text
            documents.append(await context.written(workshop, document.name, text))
        if word := flags.get("from"):
            return _sources_on_disk(await self._named(index, word), word, selection, documents)
        if instruction.name == "ADD":
            checksum, unpack = scope.expand(flags.get("checksum", "")), is_on(instruction, "unpack")
            found = await context.added(workshop, upload, selection, checksum=checksum, unpack=unpack)
        else:
            found = await context.copied(workshop, upload, selection)
        return Sources.of([*found, *documents])


def _sources_on_disk(
    origin: Manifest, place: str, selection: context.Selection, documents: Sequence[Source]
) -> Sources:
    """The disk of the other stage or image is a drive of the machine that copies, and does not boot."""
    name = f"copy {origin.disk.layers[-1]}"

    @asynccontextmanager
    async def opened(machine: BuildMachine) -> AsyncIterator[list[Source]]:
        async with machine.staged(name) as drive:
            hidden = await boot_traces(drive, from_scratch=not origin.image)
            yield [
                *await selection.pick(GuestTree(machine.agent.files, drive.root, hidden), place),
                *documents,
            ]

    facts = [origin.disk.model_dump(), astuple(selection), Sources.of(documents).facts]
    return Sources(facts, opened, {name: origin.disk})
