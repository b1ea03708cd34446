"""What `aenv auth` and `aenv login` save, in a file that only its owner can read."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from aenv_cli.config import Home
from aenv_cli.errors import Incompatible, InvalidInput
from aenv_cli.files import read_text, write_atomically

CREDENTIALS_VERSION = 1


def credentials_file(home: Home) -> Path:
    return home.config_dir / "credentials.toml"


@dataclass
class Credentials:
    url: str = ""
    api_key: str = ""
    # A user name and a password, by registry host.
    logins: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def load(cls, home: Home) -> "Credentials":
        path = credentials_file(home)
        if not path.exists():
            return cls()
        import tomllib

        try:
            table = tomllib.loads(read_text(path))
            if (version := table.pop("version", CREDENTIALS_VERSION)) != CREDENTIALS_VERSION:
                raise Incompatible(
                    f"{path}: version {version!r} is not one that this aenv reads", hint="upgrade aenv"
                )
            saved = cls(**table)
            secrets = [text for login in saved.logins.values() for text in login.values()]
            if all(isinstance(text, str) for text in (saved.url, saved.api_key, *secrets)):
                return saved
        except (tomllib.TOMLDecodeError, TypeError, AttributeError):
            pass
        raise InvalidInput(f"{path} is damaged", hint="delete it, then repeat `aenv auth` or `aenv login`")

    @classmethod
    @contextmanager
    def editing(cls, home: Home) -> Iterator["Credentials"]:
        import tomli_w

        home.config_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(home.config_dir, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            saved = cls.load(home)
            yield saved
            text = tomli_w.dumps({"version": CREDENTIALS_VERSION, **asdict(saved)})
            write_atomically(credentials_file(home), text.encode())
        finally:
            os.close(folder)
