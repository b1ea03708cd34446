"""Imports take most of the time that aenv's own processes need to start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# For a node's environment. numpy would start a spinning thread for each core, for linear algebra.
ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


def skip_httpx_command_line() -> None:
    """httpx would import a command line of its own, with click, rich and pygments."""
    _skip("httpx._main")


def skip_http2() -> None:
    """httpcore would import h2, though no client of a node speaks HTTP/2."""
    _skip("httpcore._sync.http2", "httpcore._async.http2")


def _skip(*modules: str) -> None:
    for module in modules:
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make many objects and little garbage, so the collector would walk them in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or its first run would walk them all.
        if was_enabled:
            gc.enable()
