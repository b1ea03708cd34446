"""IDs, tokens, names, labels and times, as records hold them."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from aenv_cli.errors import InvalidInput

NAME_LIMIT = 255


def new_id() -> str:
    return secrets.token_hex(10)


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{20}", text))


def long_id(identifier: str) -> str:
    """An ID in the 64 digits that Docker's clients expect. It begins with the ID itself."""
    return identifier + hashlib.sha256(identifier.encode()).hexdigest()[len(identifier) :]


def shortened(reference: str) -> str:
    """Return the ID that a long ID, or enough of its beginning, stands for. Other text stays as it is."""
    identifier = reference[:20]
    return identifier if is_id(identifier) and long_id(identifier).startswith(reference) else reference


def new_token() -> str:
    """A sandbox's secret. It ends in a checksum, by which any node can keep it from a guest."""
    secret = secrets.token_hex(18)
    return secret + _checksum(secret)


def is_token(text: str) -> bool:
    return text[36:] == _checksum(text[:36])


def _checksum(secret: str) -> str:
    return hashlib.sha256(f"aenv {secret}".encode(errors="replace")).hexdigest()[:12]


def now() -> datetime:
    """The time to the millisecond, which is what the API reports and what its filters get back."""
    moment = datetime.now(UTC)
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000)


def check_name(name: str) -> None:
    if len(name) > NAME_LIMIT or not re.fullmatch(r"\w[\w.:/@+-]*", name):
        raise InvalidInput(
            f"{name!r} cannot be a name",
            hint=f"use up to {NAME_LIMIT} letters, digits and _ . : / @ + -, with a letter or digit first",
        )


def has_labels(labels: Mapping[str, str], wanted: Iterable[str]) -> bool:
    """Each that is wanted is KEY or KEY=VALUE."""
    parts = (one.partition("=") for one in wanted)
    return all(key in labels and (not equals or labels[key] == value) for key, equals, value in parts)
