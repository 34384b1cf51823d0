"""Frameworks that need a `Loader` to behave otherwise, and have no way to say so but their frame."""

from __future__ import annotations

import sys
import warnings

_SHARDING_STRATEGIES = tuple(f"fabric.strategies.{name}" for name in ("model_parallel", "fsdp", "xla_fsdp"))


def batches_held_back() -> int:
    """Return how many batches the caller of `iter(loader)` fetches before training asks for them."""
    frame = sys._getframe(1).f_back
    return int(frame is not None and frame.f_globals.get("__name__") == "ray.train.torch.train_loop_utils")


def warn_if_saved_in_shards() -> None:
    """Warn if `state_dict` was called by a strategy of Fabric that may never call `load_state_dict`."""
    frame = sys._getframe(1).f_back
    if frame and frame.f_globals.get("__name__", "").endswith(_SHARDING_STRATEGIES):
        warnings.warn(
            "Fabric does not restore a loader from a sharded checkpoint, so the data would start again. Put "
            "loader.state_dict() in the state in place of the loader, and after fabric.load pass that entry "
            "to loader.load_state_dict",
            stacklevel=3,
        )
