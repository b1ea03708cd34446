"""Finding the caller's rows, and one by a unique prefix of its ID."""

import sqlite3

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.projects import current_project


def literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def of_caller() -> str:
    """A condition for the rows that the caller sees. Its second half lets SQLite use a partial index."""
    project = current_project()
    return f"(project = {literal(project)} AND project != '')" if project else "1"


def id_with_prefix(db: sqlite3.Connection, rows: str, prefix: str, noun: str) -> str | None:
    """`rows` is a table or a subquery with an `id` column."""
    query = f"SELECT id FROM {rows} WHERE id >= ?1 AND id < ?1 || '~' ORDER BY id LIMIT 2"
    found: list[str] = [row[0] for row in db.execute(query, (prefix,))] if prefix else []
    if len(found) > 1 and found[0] != prefix:
        raise InvalidInput(f"{prefix!r} begins the ID of more than one {noun}", hint="give more of the ID")
    return found[0] if found else None
