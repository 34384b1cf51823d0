"""Keeps frameworks from sharding, batching or replacing a sampler, which has done that itself."""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any

_SHARDERS = {"BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher"}
_BATCHERS = {"torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler"}


def refuse_second_sharding(world_size: int) -> None:
    """Raise if one of Accelerate's sharders is the caller. They tell a sampler nothing, so read the stack."""
    if world_size == 1 or "accelerate.data_loader" not in sys.modules:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") != "accelerate.data_loader":
            continue
        caller = frame.f_locals.get("self")
        ways = getattr(getattr(caller, "state", caller), "num_processes", 1)
        if type(caller).__name__ in _SHARDERS and ways > 1:
            raise ValueError(
                f"Accelerate is splitting this sampler's batches among {ways} processes, but they are one "
                f"rank's share already, so training would see only 1/{ways} of the data. Give a "
                "gpusampler.Loader to accelerator.prepare; with a Trainer, use gpusampler.prepare_trainer"
            )


def warn_if_batched_again() -> None:
    """Warn if the pass that calls this gives whole batches to the batch sampler of a `DataLoader`."""
    frame = sys._getframe(1).f_back
    if frame and frame.f_globals.get("__name__") in _BATCHERS:
        source = getattr(frame.f_locals.get("self"), "sampler", None)
        if hasattr(source, "steps_per_epoch"):
            warnings.warn(
                f"a {type(source).__name__} yields whole batches, so as a DataLoader's sampler= it gives "
                "batches of batches; pass it as batch_sampler=, or use a gpusampler.Loader",
                stacklevel=3,
            )


class DropLast:
    """A batch sampler's `drop_last`, which everyone but Lightning can read.

    Lightning takes the attribute as leave to rebuild the batch sampler around a sampler of its own, in which
    the order and the rank would be lost. Without it, `predict` uses ours as it is.
    """

    def __get__(self, owner: Any, kind: type | None = None) -> bool:
        if sys._getframe(1).f_code.co_name == "_dataloader_init_kwargs_resolve_sampler":
            raise AttributeError("drop_last")
        return getattr(owner, "_drop_last", False)
