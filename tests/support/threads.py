"""Whether a process can run, by the kernel's view of each of its threads."""

import signal
from contextlib import suppress
from pathlib import Path


def can_run(pid: int) -> bool:
    """Whether any thread may execute the program without a SIGCONT.

    A process's own state is that of its first thread, and is `R` again while a stopped one is being killed.
    """
    with suppress(FileNotFoundError, ProcessLookupError):
        return any(map(_thread_can_run, Path(f"/proc/{pid}/task").iterdir()))
    return False


def _thread_can_run(task: Path) -> bool:
    try:
        status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
    except (FileNotFoundError, ProcessLookupError):
        return False

    def is_pending(field: str, number: int) -> bool:
        return bool(int(status[field], 16) >> number - 1 & 1)

    # A thread acts on its own signals before it leaves the kernel. Of the process's, only SIGKILL binds all.
    is_bound = is_pending("SigPnd", signal.SIGSTOP) or is_pending("ShdPnd", signal.SIGKILL)
    return status["State"].split()[0] not in "TZX" and not is_bound
