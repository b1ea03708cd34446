"""A context as the server sees it: a kernel's process, and what it says. It runs in the guest."""

import codecs
import contextlib
import json
import multiprocessing
import os
import queue
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

# A cell that outlasts its interruption by this long loses its context's state.
INTERRUPT_SECONDS = 10
_POLL_SECONDS = 0.5
_CHUNK_BYTES = 1 << 16
_DIED = {"type": "error", "name": "ContextRestarted", "value": "the context's process ended", "traceback": ""}

# A new context is a fork of a process that has imported IPython, which takes seconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["IPython", "http.server"])


def _serve(*arguments: object) -> None:
    import aenv_kernels  # Only here, since the server itself needs no IPython.

    aenv_kernels.serve(*arguments)


class _Kernel:
    def __init__(self, language: str, cwd: str) -> None:
        self.channel, far = _processes.Pipe()
        (stdout, stdout_far), (stderr, stderr_far) = _processes.Pipe(False), _processes.Pipe(False)
        self._process = _processes.Process(target=_serve, args=(language, cwd, far, stdout_far, stderr_far))
        self._process.start()
        for end in (far, stdout_far, stderr_far):
            end.close()
        self.has_ended = False
        self.is_busy = True
        self.count = 0
        # Lines of JSON, and None at a cell's end. While it is full, the cell waits for its reader.
        self.messages: queue.Queue[str | None] = queue.Queue(64)
        self._pipes = {stdout: "stdout", stderr: "stderr"}
        self._decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in self._pipes}
        threading.Thread(target=self._pump, daemon=True).start()
        while self.messages.get() is not None:
            pass

    def _pump(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                ready = wait([self.channel, self._process.sentinel, *self._pipes])
                # What was printed before a message comes before it.
                for pipe in wait(list(self._pipes), 0):
                    assert isinstance(pipe, Connection)
                    self._relay(pipe)
                if self.channel in ready:
                    message = self.channel.recv()
                    self._tell(message)
                elif self._process.sentinel in ready:
                    break
        self.has_ended = True
        self._tell(None)

    def _relay(self, pipe: Connection) -> None:
        if not (data := os.read(pipe.fileno(), _CHUNK_BYTES)):
            del self._pipes[pipe]
        elif text := self._decoders[pipe].decode(data):
            self._tell(json.dumps({"type": self._pipes[pipe], "text": text, "timestamp": time.time_ns()}))

    def _tell(self, message: str | None) -> None:
        """Between cells nobody listens, and what a background thread prints is dropped."""
        if self.is_busy:
            self.is_busy = message is not None
            self.messages.put(message)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid or 0, number)


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.description = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self._turn = threading.Lock()
        self._kernel = _Kernel(language, cwd)

    def close(self) -> None:
        self._kernel.signal(signal.SIGKILL)

    def restart(self) -> None:
        self.close()
        with self._turn:
            self._renew()

    def _renew(self) -> None:
        self.close()
        self._kernel = _Kernel(self.description["language"], self.description["cwd"])

    def execute(
        self, code: str, variables: dict[str, str], for_sandbox: dict[str, str], is_wanted: Callable[[], bool]
    ) -> Iterator[str]:
        """Yield a cell's messages. It is interrupted once its caller has gone."""
        with self._turn:
            if not is_wanted():
                return
            if self._kernel.has_ended:
                self._renew()
            kernel, deadline = self._kernel, None
            kernel.is_busy = True
            kernel.count += 1
            with contextlib.suppress(OSError):  # It has just ended, which is reported below.
                kernel.channel.send((code, variables, for_sandbox))
            yield json.dumps({"type": "number_of_executions", "execution_count": kernel.count})
            while not (kernel.has_ended and kernel.messages.empty()):
                with contextlib.suppress(queue.Empty):
                    if (message := kernel.messages.get(timeout=_POLL_SECONDS)) is None:
                        break
                    yield message
                if deadline is None and not is_wanted():
                    kernel.signal(signal.SIGINT)
                    deadline = time.monotonic() + INTERRUPT_SECONDS
                elif deadline and time.monotonic() > deadline:
                    kernel.signal(signal.SIGKILL)
            if kernel.has_ended:
                yield json.dumps(_DIED)
