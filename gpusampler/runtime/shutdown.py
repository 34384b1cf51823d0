"""Keeps daemon threads out of torch while the interpreter exits.

Python ends such a thread wherever it next takes the GIL. If that is inside torch's C++, the process aborts,
and a finished job is reported as failed.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 5.0  # seconds; never for good, since another exit handler may be waiting for the thread
_drawing: set[int] = set()
_deadline: float | None = None


def guarded(blocks: Iterator[T]) -> Iterator[T]:
    """Yield the same blocks. Once the interpreter is exiting, a daemon thread rests instead of drawing."""
    while True:
        thread = threading.get_ident()
        _drawing.add(thread)
        try:
            if _deadline is not None and threading.current_thread().daemon:
                _drawing.discard(thread)
                time.sleep(max(0.0, _deadline - time.monotonic()))
            block = next(blocks, None)
        finally:
            _drawing.discard(thread)
        if block is None:
            return
        yield block


@atexit.register
def _let_draws_finish() -> None:
    global _deadline
    _deadline = time.monotonic() + _PATIENCE
    while _drawing and time.monotonic() < _deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drawing.clear)
