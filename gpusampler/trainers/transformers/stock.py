"""What we take from a trainer as its framework built it, and the checks that it is still so."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

_LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
)


def loader_options(stock: Any) -> dict[str, Any]:
    """Return the keywords of the trainer's own loader that do not choose samples."""
    return {name: getattr(stock, name) for name in _LOADER_OPTIONS}


def check_internals(trainer: Any, names: Iterable[str]) -> None:
    """Refuse a release of a framework in which a hook of ours would never be called."""
    for name in names:
        if not hasattr(trainer, name):
            raise TypeError(
                f"prepare_trainer needs {type(trainer).__name__}.{name}, which this release of its framework "
                "lacks; install one that docs/hugging-face.md lists"
            )


def overridden(trainer: Any, base: type, names: Iterable[str]) -> str | None:
    """Return the first of these methods that the trainer's class does not leave as `base` has it."""
    kind = type(trainer)
    return next((name for name in names if getattr(kind, name, None) is not getattr(base, name, None)), None)


def check_arguments(args: Any, allowed: Mapping[str, Any], reason: str) -> None:
    """Refuse an argument that would be ignored. One that this release does not have is fine."""
    for name, value in allowed.items():
        if (found := getattr(args, name, value)) != value:
            raise ValueError(
                f"{name} must be {value!r}, as {reason}; found {getattr(found, 'value', found)!r}"
            )
