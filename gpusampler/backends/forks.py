"""A forked child cannot use CUDA, and can abort if it so much as frees an inherited CUDA object."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Any

import torch

generation = 0
"""How many forks lie between this process and the one that imported us."""

_alive: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # holders need no hash


def keep_in_children(holder: object) -> None:
    """Make sure that no forked child ever frees `holder`, which refers to CUDA objects."""
    _alive[id(holder)] = holder


class Lock:
    """A reentrant lock of which a forked child, or a pickled copy, gets a free one of its own."""

    def __init__(self) -> None:
        self._by_generation: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        locks = self._by_generation
        (locks.get(generation) or locks.setdefault(generation, threading.RLock())).acquire()

    def __exit__(self, *error: object) -> None:
        self._by_generation[generation].release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def cuda_is_lost() -> bool:
    """Return whether this process was forked from one that had touched CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def _enter_child() -> None:
    global generation
    generation += 1
    for holder in list(_alive.values()):
        if hasattr(holder, "_fix_weakref"):
            holder._fix_weakref()  # older torch must be told that Python owns a storage again
        # A reference that is never given back outlasts even the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)
