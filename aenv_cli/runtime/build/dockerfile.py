"""Carrying out a Dockerfile. Only the stages that the target needs are built."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace

from e2b_dockerfile_utils import chomp_heredoc_content, parse_heredoc

from aenv_cli.dockerfile import Instruction, StageText, at_line, flags_of, parse_dockerfile
from aenv_cli.errors import AenvError, InvalidInput, error_class
from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.agent import Agent
from aenv_cli.runtime.build import context
from aenv_cli.runtime.build.copying import Source
from aenv_cli.runtime.build.stage import CommandFailed, Stage
from aenv_cli.runtime.build.steps import (
    LateSources,
    check_variable,
    copy,
    enter_folder,
    expand,
    expand_text,
    parse_mode,
    title_of,
)
from aenv_cli.runtime.build.trees import GuestTree
from aenv_cli.runtime.build.workshop import Workshop
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates import Readiness, Shape

_PLATFORM = "linux/amd64"
_PLATFORM_ARGUMENTS = {
    side + name: value
    for side in ("BUILD", "TARGET")
    for name, value in {"PLATFORM": _PLATFORM, "OS": "linux", "ARCH": "amd64", "VARIANT": ""}.items()
}
# RUN gets these from --build-arg without an ARG.
_PROXY_ARGUMENTS = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy")
# In the guest's memory, so not in the template.
_SCRIPT = "/dev/shm/aenv-script"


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

    def __post_init__(self) -> None:
        names = [stage.name for stage in parse_dockerfile(self.text).stages if stage.name]
        if self.target and self.target.lower() not in names:
            hint = f"its stages are {', '.join(names)}" if names else "name one with FROM IMAGE AS NAME"
            raise InvalidInput(f"the Dockerfile has no stage {self.target!r}", hint=hint)

    async def carry_out(self, workshop: Workshop) -> Snapshot:
        built = await _Stages(self, workshop).build_target()
        if self.start_cmd or self.ready_cmd:
            commands = {"start_cmd": self.start_cmd or built.start_cmd, "ready_cmd": self.ready_cmd}
            built = built.model_copy(update=commands)
        return await workshop.finish(built, self.readiness, force=self.force)


@contextmanager
def _blaming(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        raise error_class(error.code)(at_line(instruction, error.message), hint=error.hint) from None


class _Stages:
    def __init__(self, plan: DockerfilePlan, workshop: Workshop) -> None:
        self.plan = plan
        self.workshop = workshop
        self.file = parse_dockerfile(plan.text)
        self.global_arguments = dict(_PLATFORM_ARGUMENTS)
        for instruction in self.file.arguments:
            with _blaming(instruction):
                self.declare(instruction, self.global_arguments, self.global_arguments)
        names = [stage.name for stage in self.file.stages]
        self._target = names.index(plan.target.lower()) if plan.target else len(names) - 1
        # Each stage's result, and the arguments that it passes on.
        self._built: dict[int, tuple[Manifest, dict[str, str]]] = {}

    def declare(self, instruction: Instruction, known: Mapping[str, str], arguments: dict[str, str]) -> None:
        for word in instruction.args:
            name, equals, default = word.partition("=")
            check_variable(name)
            if name in self.plan.arguments:
                arguments[name] = self.plan.arguments[name]
            elif equals:
                arguments[name] = expand(default, {**arguments, **known}, self.file.escape)
            elif name in self.global_arguments:
                arguments[name] = self.global_arguments[name]

    def _origin(self, instruction: Instruction, index: int) -> int | str:
        """Return the earlier stage, or else the image, that a FROM or a COPY --from names."""
        is_copy = instruction.name == "COPY"
        with _blaming(instruction):
            word = flags_of(instruction)["from"] if is_copy else instruction.args[0]
            if not (reference := expand(word, self.global_arguments, self.file.escape)):
                raise InvalidInput(
                    f"{word!r} names nothing", hint="give its ARG a value, before the first FROM"
                )
            for number, stage in enumerate(self.file.stages):
                if reference.lower() == stage.name or (is_copy and reference == str(number)):
                    if number < index:
                        return number
                    if is_copy:
                        raise InvalidInput(f"stage {reference} does not come before this one")
            return reference

    def _copies_from_others(self, index: int) -> list[Instruction]:
        return [one for one in self.file.stages[index].instructions if "from" in flags_of(one)]

    async def build_target(self) -> Manifest:
        needed, root = {self._target}, self._target
        for index in range(self._target, -1, -1):
            if index in needed:
                start = self.file.stages[index].start
                origins = [self._origin(one, index) for one in (start, *self._copies_from_others(index))]
                needed.update(origin for origin in origins if isinstance(origin, int))
                if index == root and isinstance(origins[0], int):
                    root = origins[0]
        for index in sorted(needed):
            await self._build(index, self.plan.image if index == root else "")
        return self._built[self._target][0]

    async def _build(self, index: int, image: str) -> None:
        text = self.file.stages[index]
        origin = image or self._origin(text.start, index)
        self.workshop.log.say(
            f"{_counter(text, 0)}FROM {origin if isinstance(origin, str) else text.start.args[0]}"
        )
        with _blaming(text.start):
            platform = expand(flags_of(text.start).get("platform", _PLATFORM), self.global_arguments)
            if not f"{platform.lower()}/".startswith((f"{_PLATFORM}/", "linux/x86_64/", "amd64/")):
                raise InvalidInput(f"sandboxes run {_PLATFORM}, not {platform}")
            start, arguments = await self._start(origin)
        async with self.workshop.stage(start, force=self.plan.force) as stage:
            reader = _Reader(self, index, stage, dict(arguments))
            for number, instruction in enumerate(text.instructions, 1):
                self.workshop.log.step = str(instruction.start_line)
                with _blaming(instruction):
                    await reader.follow(instruction, _counter(text, number) + title_of(instruction.original))
        self._built[index] = stage.manifest, reader.arguments

    async def _start(self, origin: int | str) -> tuple[Manifest, dict[str, str]]:
        if isinstance(origin, int):
            return self._built[origin]
        return await self.workshop.base(origin, self.plan.shape), {}

    async def files_of(self, instruction: Instruction, index: int, patterns: Sequence[str]) -> LateSources:
        other, _ = await self._start(self._origin(instruction, index))

        @asynccontextmanager
        async def opened() -> AsyncIterator[list[Source]]:
            async with self.workshop.stage(other) as stage:
                tree = GuestTree((await stage.agent()).files)
                yield await context.pick(tree, patterns, flags_of(instruction)["from"])

        return LateSources([other.disk.model_dump(), patterns], opened)


def _counter(stage: StageText, number: int) -> str:
    return f"[{stage.name}{' ' if stage.name else ''}{number + 1}/{len(stage.instructions) + 1}] "


@dataclass
class _Reader:
    """Follows the instructions of one stage."""

    stages: _Stages
    index: int
    stage: Stage
    arguments: dict[str, str]
    has_own_cmd: bool = False

    @property
    def _variables(self) -> Mapping[str, str]:
        return self.stage.command([], args=self.arguments).env

    def _expand(self, word: str) -> str:
        return expand(word, self._variables, self.stages.file.escape)

    def _argv(self, instruction: Instruction, script: str = "") -> tuple[str, ...]:
        if instruction.json:
            return tuple(instruction.args)
        return (*(self.stage.config.shell or ("/bin/sh", "-c")), script or " ".join(instruction.args))

    async def follow(self, instruction: Instruction, title: str) -> None:
        match instruction.name:
            case "RUN":
                await self._run(instruction, title)
            case "COPY" | "ADD":
                await self._copy(instruction, title)
            case "WORKDIR":
                await enter_folder(self.stage, title, self._expand(instruction.args[0]))
            case _:
                self.stages.workshop.log.say(title)
                self.stage.configure(**self._settings(instruction))

    def _settings(self, instruction: Instruction) -> dict[str, object]:
        config, args = self.stage.config, instruction.args
        match instruction.name:
            case "ARG":
                self.stages.declare(instruction, self._variables, self.arguments)
                return {}
            case "ENV":
                return {"env": config.env | self._pairs(args)}
            case "LABEL":
                return {"labels": config.labels | self._pairs(args)}
            case "MAINTAINER":
                return {"labels": config.labels | {"maintainer": args[0]}}
            case "USER":
                return {"user": self._expand(args[0])}
            case "SHELL":
                return {"shell": tuple(args)}
            case "CMD":
                self.has_own_cmd = True
                return {"cmd": self._argv(instruction)}
            case "ENTRYPOINT":
                return {"entrypoint": self._argv(instruction), "cmd": config.cmd if self.has_own_cmd else ()}
            case "EXPOSE":
                ports = [port.lower() for word in args for port in self._expand(word).split()]
                named = [port if "/" in port else f"{port}/tcp" for port in ports]
                return {"exposed_ports": tuple(dict.fromkeys((*config.exposed_ports, *named)))}
            case "VOLUME":
                return {"volumes": tuple(dict.fromkeys((*config.volumes, *map(self._expand, args))))}
            case "STOPSIGNAL":
                return {"stop_signal": self._expand(args[0])}
            case "HEALTHCHECK":
                kind = "NONE" if len(args) == 1 else "CMD" if instruction.json else "CMD-SHELL"
                return {"healthcheck": (kind, *args[1:])}
        raise InvalidInput(f"aenv does not offer {instruction.name}")

    def _pairs(self, triples: Sequence[str]) -> dict[str, str]:
        pairs = dict(zip(map(self._expand, triples[::3]), map(self._expand, triples[1::3]), strict=True))
        for name in pairs:
            check_variable(name)
        return pairs

    async def _run(self, instruction: Instruction, title: str) -> None:
        script, program = _script_of(instruction), ""
        if script.startswith("#!"):
            script, program = _SCRIPT, script
        proxies = {
            name: value
            for name, value in self.stages.plan.arguments.items()
            if name.lower() in _PROXY_ARGUMENTS
        }
        command = self.stage.command(self._argv(instruction, script), args=self.arguments)

        async def action(agent: Agent) -> None:
            if program:
                await agent.files.write(_SCRIPT, program.encode(), mode=0o755)
            try:
                await self.stage.run(agent, replace(command, env={**proxies, **command.env}))
            except CommandFailed as error:
                raise CommandFailed(f"{title_of(instruction.original)}: {error}", hint=error.hint) from None

        await self.stage.change(
            title, ["run", command.argv, command.env, command.cwd, command.user, program], action
        )

    async def _copy(self, instruction: Instruction, title: str) -> None:
        workshop, flags = (
            self.stages.workshop,
            {key: self._expand(text) for key, text in flags_of(instruction).items()},
        )
        *words, destination = instruction.args
        patterns = [
            self._expand(word) for word in words if not (instruction.heredocs and parse_heredoc(word))
        ]
        owner = flags.get("chown", "")
        sources: LateSources | list[Source]
        if "from" in flags:
            if instruction.heredocs:
                raise InvalidInput("a here-document cannot come --from another stage")
            sources = await self.stages.files_of(instruction, self.index, patterns)
        else:
            sources = []
            for document in instruction.heredocs:
                text = chomp_heredoc_content(document.content) if document.chomp else document.content
                text = expand_text(text, self._variables) if document.expand else text
                sources.append(await context.written(workshop, document.name, text))
            if instruction.name == "ADD":
                sources += await context.added(
                    workshop, self.stages.plan.context, patterns, flags.get("checksum", "")
                )
            else:
                sources += await context.copied(workshop, self.stages.plan.context, patterns)
        mode = parse_mode(flags.get("chmod", ""))
        await copy(
            self.stage, workshop.log, title, sources, self._expand(destination), owner=owner, mode=mode
        )


def _script_of(instruction: Instruction) -> str:
    """A lone here-document is the script itself. Others are left for the shell to read."""
    line, documents = " ".join(instruction.args), instruction.heredocs
    if len(documents) == 1 and parse_heredoc(line.strip()):
        return (
            chomp_heredoc_content(documents[0].content) if documents[0].chomp else documents[0].content or ":"
        )
    return "".join([line, *(f"\n{document.content}{document.name}" for document in documents)])
