"""Reading a Dockerfile into stages. The client does it to learn what to send, and the node to build."""

import re
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, parse_dockerfile_ast

from aenv_cli.errors import InvalidInput

Instruction = DockerfileInstruction

INSTRUCTION_LIMIT = 1000
_FLAGS = {
    "FROM": ("platform",),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "checksum", "link"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_LEAST_ARGUMENTS = {"COPY": 2, "ADD": 2, "CMD": 0, "ENTRYPOINT": 0}
_HINT = "docs/templates.md lists the instructions and flags that aenv reads"


@dataclass
class StageText:
    start: Instruction
    # In lower case; empty if it has none.
    name: str
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    escape: str
    # Those before the first FROM.
    arguments: list[Instruction]
    stages: list[StageText]


def flags_of(instruction: Instruction) -> dict[str, str]:
    parts = (flag.removeprefix("--").partition("=") for flag in instruction.flags)
    return {name.lower(): value for name, _, value in parts}


def at_line(instruction: Instruction, message: str) -> str:
    return f"Dockerfile line {instruction.start_line}: {message}"


def parse_dockerfile(text: str) -> Dockerfile:
    """Refuse all that cannot be built, before any step runs."""
    if "\0" in text:
        raise InvalidInput("the Dockerfile holds a NUL character", hint="check that it is the right file")
    try:
        tree = parse_dockerfile_ast(text.replace("\r\n", "\n"))
    except DockerfileSyntaxError as error:
        raise InvalidInput(str(error).replace(" parse error on", "", 1)[:300], hint=_HINT) from None
    if len(tree.instructions) > INSTRUCTION_LIMIT:
        raise InvalidInput(f"the Dockerfile has more than the limit of {INSTRUCTION_LIMIT} instructions")
    parsed = Dockerfile(tree.escape_token, [], [])
    for instruction in tree.instructions:
        if problem := _problem(instruction, parsed):
            raise InvalidInput(at_line(instruction, problem), hint=_HINT)
        if instruction.name == "FROM":
            parsed.stages.append(StageText(instruction, "".join(instruction.args[2:]).lower()))
        else:
            (parsed.stages[-1].instructions if parsed.stages else parsed.arguments).append(instruction)
    if not parsed.stages:
        raise InvalidInput("the Dockerfile has no FROM", hint="begin it with FROM IMAGE")
    return parsed


def _problem(instruction: Instruction, before: Dockerfile) -> str:
    name, args = instruction.name, instruction.args
    if name == "ONBUILD":
        return "aenv does not offer ONBUILD"
    for flag in flags_of(instruction):
        if flag not in _FLAGS.get(name, ()):
            return f"aenv does not offer {name} --{flag}"
    if len(args) < (least := _LEAST_ARGUMENTS.get(name, 1)):
        return f"{name} needs {'an argument' if least == 1 else 'a source and a destination'}"
    if any("\0" in word for word in args):
        return f"{name} holds a NUL character"
    if not before.stages and name not in ("FROM", "ARG"):
        return f"{name} comes before any FROM"
    if name == "SHELL" and not instruction.json:
        return 'SHELL takes a JSON list, such as ["/bin/bash", "-c"]'
    if name == "HEALTHCHECK" and (args[0].upper(), len(args) > 1) not in (("NONE", False), ("CMD", True)):
        return "HEALTHCHECK takes NONE, or CMD and a command"
    if name == "FROM" and len(args) > 1:
        if len(args) != 3 or args[1].upper() != "AS" or not re.fullmatch(r"[A-Za-z][\w.-]*", args[2]):
            return "write FROM IMAGE [AS NAME]"
        if any(stage.name == args[2].lower() for stage in before.stages):
            return f"another stage is named {args[2]} too"
    return ""
