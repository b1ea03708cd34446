"""Hanging up from another thread, which is how the asynchronous API cancels a call."""

import socket
import threading
from contextlib import suppress
from contextvars import ContextVar

import httpx


class Scope:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._responses: set[httpx.Response] = set()
        self._cancelled = False

    def watch(self, response: httpx.Response) -> None:
        with self._lock:
            self._responses.add(response)
            if self._cancelled:
                hang_up(response)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for response in self._responses:
                hang_up(response)


def hang_up(response: httpx.Response) -> None:
    """Unlike closing the response, this wakes a thread that is waiting to read it."""
    if not response.is_closed:
        with suppress(OSError):
            response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)


current_scope: ContextVar[Scope | None] = ContextVar("current_scope", default=None)
