"""Reads JSON documents that may come from anywhere."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from aenv_cli.errors import CorruptData, Incompatible
from aenv_cli.registry.retry import one_line

MAX_DOCUMENT_BYTES = 16 * 2**20

Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], data: bytes, what: str, *, hint: str) -> Model:
    try:
        return model.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problems = error.errors()
        for problem in problems:
            found = problem["input"]
            if problem["type"] == "literal_error" and isinstance(found, int) and found > 1:
                message = f"{what} has format version {one_line(found)}, which this aenv cannot read"
                raise Incompatible(message, hint="upgrade aenv") from None
        cause = ": ".join(filter(None, [".".join(map(str, problems[0]["loc"])), problems[0]["msg"]]))
        raise CorruptData(f"{what} is not valid: {one_line(cause)}", hint=hint) from None
