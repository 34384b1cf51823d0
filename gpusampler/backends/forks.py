"""A forked child cannot use CUDA, and can abort if it so much as frees an inherited CUDA object."""

from __future__ import annotations

import os
import weakref

import torch

generation = 0
"""How many forks lie between this process and the one that imported us."""

_alive: weakref.WeakSet[object] = weakref.WeakSet()
_inherited: list[object] = []


def keep_in_children(holder: object) -> None:
    """Make sure that no forked child ever frees `holder`, which refers to CUDA objects."""
    _alive.add(holder)


def cuda_is_lost() -> bool:
    """Return whether this process was forked from one that had touched CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def _enter_child() -> None:
    global generation
    generation += 1
    _inherited.extend(_alive)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)
