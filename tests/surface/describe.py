"""Describe aenv's public surface as subjects, each with a list of short statements.

To record a release, run this file with the Python in which that release is installed:

    RELEASE/.venv/bin/python -P tests/surface/describe.py > tests/surface/releases/VERSION.json
"""

import ast
import dataclasses
import dis
import enum
import importlib
import inspect
import json
import pkgutil
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest.mock import MagicMock

from fastapi import FastAPI

import aenv_cli

Surface = dict[str, list[str]]
Facts = Iterator[tuple[str, str]]

# A statement that begins so is a duty of the caller: it may go, but no new one may come.
DUTY = "requires "
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__next__", "__aiter__")


def _is_api(module: str) -> bool:
    """Whether a module's signatures are recorded, beside its names."""
    return module == "aenv_cli.errors" or module.startswith("aenv_cli.client.")


def public_names() -> Iterator[str]:
    """Yield MODULE:NAME for all that the client and the errors define, and for each name in an `__all__`."""
    root = Path(aenv_cli.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        source = path.read_text()
        if "\n__all__" in source:
            yield from (f"{name}:{item}" for item in importlib.import_module(name).__all__)
        elif _is_api(name):
            for item in _defined_names(source):
                value = getattr(importlib.import_module(name), item)
                if not item.startswith("_") and not isinstance(value, typing.TypeVar | typing.ParamSpec):
                    yield f"{name}:{item}"


def _defined_names(source: str) -> Iterator[str]:
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def _python(names: Iterable[str]) -> Facts:
    for name in names:
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        yield name, "exists"
        if _is_api(name.partition(":")[0]):
            if inspect.isclass(value) and value.__module__.startswith("aenv_cli"):
                yield from class_facts(name, value)
            elif inspect.isfunction(value):
                yield from function_facts(name, value)


def class_facts(name: str, cls: type) -> Facts:
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == cls.__module__.split(".")[0]]
    for base in cls.__mro__[1:]:
        if base not in (object, typing.Generic) and not base.__name__.startswith("_"):
            yield name, f"is a {base.__name__}"
    if issubclass(cls, tuple):
        yield name, f"unpacks as {', '.join(cls._fields)}"
    if issubclass(cls, Exception):
        yield name, f"has the code {cls.code} and the status {cls.status}"
    if any("__init__" in vars(base) or "__new__" in vars(base) for base in ours):
        yield from ((name, fact) for fact in _parameters(cls))
    for base in ours:
        for member in [*inspect.get_annotations(base), *vars(base), *_assigned_attributes(base)]:
            if not member.startswith("_") or member in _PROTOCOLS:
                yield name, f"has {member}"
            if not member.startswith("_") and inspect.isroutine(method := getattr(cls, member, None)):
                yield from function_facts(f"{name}.{member}", method)


def _assigned_attributes(cls: type) -> Iterator[str]:
    for function in filter(inspect.isfunction, vars(cls).values()):
        steps = dis.get_instructions(inspect.unwrap(function))
        yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def function_facts(name: str, function: typing.Callable) -> Facts:
    yield name, "is a coroutine function" if inspect.iscoroutinefunction(function) else "is a plain function"
    yield from ((name, fact) for fact in _parameters(function))


def _parameters(function: typing.Callable) -> Iterator[str]:
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters, 1):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"takes {one.kind.description} arguments"
            continue
        if one.kind != one.KEYWORD_ONLY:
            yield f"takes {one.name} as argument {position}"
        if one.kind != one.POSITIONAL_ONLY:
            yield f"takes {one.name} by name"
        yield DUTY + one.name if one.default is one.empty else f"{one.name} defaults to {one.default!r}"


def _commands() -> Facts:
    from aenv_cli.commands import manual, verbs

    for alias, meaning in (verbs.GROUP_ALIASES | verbs.GROUP_DEFAULTS).items():
        yield f"aenv {alias}", f"stands for {meaning}"
    for verb in verbs.VERBS:
        name, command = f"aenv {verb.name}", manual.command_of(verb)
        yield name, "exists"
        yield from ((name, f"is also spelt {alias}") for alias in verb.aliases)
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        arguments = manual.arguments_of(command)
        for one in command.params:
            is_argument = one in arguments
            terms = [f"argument {arguments.index(one) + 1}"] if is_argument else one.opts + one.secondary_opts
            for term in terms:
                yield name, f"takes {term}" + ("" if is_argument or one.is_flag else " VALUE")
                if one.multiple or one.nargs == -1:
                    yield name, f"{term} may be repeated"
                if one.required:
                    yield name, DUTY + term
                elif one.default:
                    yield name, f"{term} defaults to {getattr(one.default, 'value', one.default)}"
                words = (one.metavar or "").split("|") if "|" in (one.metavar or "") else []
                for choice in _choices(hints[one.name]) or filter(str.islower, words):
                    yield name, f"{term} accepts {choice}"


def _choices(hint: object) -> list[object]:
    if isinstance(hint, enum.EnumType):
        return [member.value for member in hint]
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def _settings() -> Facts:
    from aenv_cli.config import Settings

    for one in dataclasses.fields(Settings):
        yield f"setting {one.name}", f"defaults to {one.default!r}"
        yield from ((f"setting {one.name}", f"accepts {choice}") for choice in _choices(one.type))


def _routes() -> Facts:
    from aenv_cli.server import control, native
    from aenv_cli.server.envd import Envd

    api = FastAPI()
    for router in (*control.routers, *native.routers):
        api.include_router(router)
    yield from route_facts(api.openapi())
    envd = Envd(*(MagicMock() for _ in inspect.signature(Envd).parameters))
    yield from ((f"envd POST {path}", "exists") for path in (*envd._unary, *envd._streams))


def route_facts(description: dict) -> Facts:
    models = description.get("components", {}).get("schemas", {})
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            # A caller never sees what a part of the path is called.
            name = f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}"
            yield name, "exists"
            for place in ("query", "header"):
                given = [one for one in operation.get("parameters", []) if one["in"] == place]
                schema = {
                    "properties": {one["name"]: one["schema"] for one in given},
                    "required": [one["name"] for one in given if one.get("required")],
                }
                yield from _request(name, place, schema, models)
            body = operation.get("requestBody", {})
            if body.get("required"):
                yield name, DUTY + "a body"
            for content in body.get("content", {}).values():
                yield from _request(name, "body", content["schema"], models)
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    schema = response.get("content", {}).get("application/json", {}).get("schema", {})
                    fields = {place for place, _ in _walk("", schema, models) if place}
                    yield from ((name, f"answers {status} {field}".strip()) for field in ("", *fields))


def _request(name: str, top: str, schema: dict, models: dict) -> Facts:
    for place, part in _walk(top, schema, models):
        if "type" in part and "enum" not in part:
            yield name, f"takes {place} as {part['type']}"
        elif not part.keys() & {"$ref", "anyOf", "enum", "properties"}:
            yield name, f"takes {place}"
        if part.get("default") is not None:
            yield name, f"{place} defaults to {json.dumps(part['default'])}"
        yield from ((name, f"{place} accepts {choice}") for choice in part.get("enum", ()))
        if "properties" in part:
            # An object is a subject of its own, so that a new optional one may have required fields.
            yield f"{name} {place}", "exists"
            yield from ((f"{name} {place}", DUTY + field) for field in part.get("required", ()))


def _walk(place: str, schema: dict, models: dict) -> Iterator[tuple[str, dict]]:
    yield place, schema
    if model := schema.get("$ref", "").rpartition("/")[2]:
        # Without itself, since a model may be recursive.
        yield from _walk(place, models[model], models | {model: {}})
    for choice in schema.get("anyOf", ()):
        yield from _walk(place, choice, models)
    for field, part in schema.get("properties", {}).items():
        yield from _walk(f"{place}.{field}", part, models)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _walk(f"{place}[]", schema[key], models)


def collect(*sources: Facts) -> Surface:
    found: dict[str, set[str]] = {}
    for source in sources:
        for subject, fact in source:
            found.setdefault(subject, set()).add(fact)
    return {subject: sorted(facts) for subject, facts in sorted(found.items())}


def describe(names: Iterable[str]) -> Surface:
    return collect(_python(names), _commands(), _settings(), _routes())


def breaks(released: Surface, current: Surface) -> Iterator[str]:
    """Yield a line for each change that a program written against the release could notice."""
    for subject, facts in released.items():
        if subject not in current:
            if not re.match(r"[A-Z]+ \S+ ", subject):  # For a part of a request, its route tells.
                yield f"{subject} is gone"
            continue
        for fact in facts:
            if fact not in current[subject] and not fact.startswith(DUTY):
                yield f"{subject}: no longer true: {fact}"
        for fact in current[subject]:
            if fact not in facts and fact.startswith(DUTY):
                yield f"{subject} now {fact}"


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in describe(public_names()).items())
    print("{", ",\n".join(lines), "}", sep="\n")
