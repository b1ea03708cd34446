import time


def failure(done, status=1) -> str:
    """Return the one line, with its hint, that a failed command printed last."""
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("aenv: ")]
    assert done.stderr.endswith(f"{line}\n") and line.endswith(")"), done.stderr
    return line


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result
