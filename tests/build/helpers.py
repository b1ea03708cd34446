from collections.abc import Mapping
from pathlib import Path


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def steps_run(log: str) -> list[str]:
    """The steps of a log that were not cached, without their counters."""
    titles = [line.partition("] ")[2] for line in log.splitlines() if line.startswith("[")]
    return [title for title in titles if title.upper().startswith(("RUN", "COPY", "ADD", "WORKDIR"))]


def machines(node) -> list[Path]:
    return list((node.home.run / "machines").glob("*"))
