"""Which stages a build needs, and where each of them starts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from aenv_cli.architectures import HOST, Architecture, parse_platform
from aenv_cli.dockerfile.inputs import check_can_be_built, origins_of
from aenv_cli.dockerfile.syntax import Dockerfile, Instruction, blaming, flags_of, parse_trigger
from aenv_cli.dockerfile.words import check_variable, expand
from aenv_cli.errors import InvalidInput

# An earlier stage by its number, or an image.
Origin = int | str
# The stages that are needed, in the order of building, each with its base's triggers and its own lines.
Needed = dict[int, list[Instruction]]
TriggersOf = Callable[[str, Architecture], Awaitable[Sequence[str]]]


class Outline:
    """`image` takes the place of the image that the target descends from."""

    def __init__(
        self,
        file: Dockerfile,
        given: Mapping[str, str],
        target: str = "",
        image: str = "",
        architecture: Architecture = HOST,
    ) -> None:
        self._architecture = architecture
        self.file = file
        self.given = given
        self.target = self._find_target(target)
        predefined = {
            **_platform_arguments("BUILD", HOST),
            **_platform_arguments("TARGET", architecture),
            "TARGETSTAGE": target or file.stages[-1].name or "default",
        }
        self._globals = {name: given.get(name, value) for name, value in predefined.items()}
        for instruction in file.arguments:
            with blaming(instruction):
                self.declare(instruction, self._globals)
        self._replaced: dict[int, str] = {}
        if image:
            root = self.target
            while isinstance(base := self.base(root), int):
                root = base
            self._replaced[root] = image

    def _find_target(self, target: str) -> int:
        numbers = {stage.name: number for number, stage in enumerate(self.file.stages) if stage.name}
        if target and target.lower() not in numbers:
            hint = f"its stages are {', '.join(numbers)}" if numbers else "name one with FROM IMAGE AS NAME"
            raise InvalidInput(f"the Dockerfile has no stage {target!r}", hint=hint)
        return numbers[target.lower()] if target else len(self.file.stages) - 1

    def declare(self, instruction: Instruction, variables: dict[str, str]) -> None:
        """Follow an ARG. If it has a value from anywhere, that replaces what an ENV has set."""
        for word in instruction.args:
            name, equals, default = word.partition("=")
            check_variable(name)
            if name in self.given:
                variables[name] = self.given[name]
            elif equals:
                variables[name] = expand(default, variables, self.file.escape)
            elif name in self._globals:
                variables[name] = self._globals[name]

    def base(self, index: int) -> Origin:
        start = self.file.stages[index].start
        with blaming(start):
            return self._replaced.get(index) or self.origin(start.args[0], index, is_base=True)

    def origin(self, word: str, index: int, *, is_base: bool = False) -> Origin:
        """Find what a word of stage `index` names. Of several stages with one name the latest counts."""
        if not (reference := expand(word, self._globals, self.file.escape)):
            raise InvalidInput(f"{word!r} names nothing", hint="give its ARG a value, before the first FROM")
        named = [
            number
            for number, stage in enumerate(self.file.stages)
            if reference.lower() == stage.name or (not is_base and reference == str(number))
        ]
        if earlier := [number for number in named if number < index]:
            return earlier[-1]
        if not is_base and (named or reference.isdecimal()):
            raise InvalidInput(f"stage {reference} does not come before this one")
        return reference

    def needed(self, triggers: Mapping[int, Sequence[str]]) -> Needed:
        """`triggers` holds those of the stages' base images. What cannot be built is refused."""
        wanted, needed = {self.target}, {}
        for index in range(self.target, -1, -1):
            if index in wanted:
                self.architecture_of(index)
                wanted.update([base] if isinstance(base := self.base(index), int) else [])
                needed[index] = self._instructions(index, triggers.get(index, ()))
                for instruction in needed[index]:
                    check_can_be_built(instruction)
                    words = origins_of(instruction)
                    with blaming(instruction):
                        origins = [self.origin(word, index) for word in words]
                    wanted.update(origin for origin in origins if isinstance(origin, int))
        return dict(reversed(needed.items()))

    async def resolve(self, triggers_of: TriggersOf) -> Needed:
        """Ask for the triggers of each needed stage's image. They may copy from yet other stages."""
        triggers: dict[int, Sequence[str]] = {}
        while unknown := (needed := self.needed(triggers)).keys() - triggers.keys():
            for index in sorted(unknown):
                base, architecture = self.base(index), self.architecture_of(index)
                with blaming(self.file.stages[index].start):
                    triggers[index] = await triggers_of(base, architecture) if isinstance(base, str) else ()
        return needed

    def _instructions(self, index: int, triggers: Sequence[str]) -> list[Instruction]:
        stage = self.file.stages[index]
        if isinstance(base := self.base(index), int):
            triggers = [one.args[0] for one in self.file.stages[base].instructions if one.name == "ONBUILD"]
        return [*(parse_trigger(trigger, stage.start) for trigger in triggers), *stage.instructions]

    def architecture_of(self, index: int) -> Architecture:
        """As in Docker, a stage that goes on from another has that one's, whatever its FROM says."""
        start = self.file.stages[index].start
        with blaming(start):
            asked = parse_platform(expand(flags_of(start).get("platform", ""), self._globals))
        base = self.base(index)
        return self.architecture_of(base) if isinstance(base, int) else asked or self._architecture


def _platform_arguments(side: str, architecture: Architecture) -> dict[str, str]:
    values = {"PLATFORM": architecture.platform, "OS": "linux", "ARCH": architecture.value}
    return {side + name: value for name, value in (values | {"OSVERSION": "", "VARIANT": ""}).items()}
