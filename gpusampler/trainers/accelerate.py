"""What Accelerate expects of a loader that it has prepared, apart from the sharding."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from gpusampler.runtime.sampler import BaseSampler
from gpusampler.samplers.index import IndexSampler
from gpusampler.trainers.requirements import check_accumulation, check_ranks, check_version

Guard = Callable[[], contextlib.AbstractContextManager[None]]


class ShardedLoader(DataLoader[Any]):
    """A loader of one rank's batches, which an `Accelerator` leaves as it is."""

    _accelerated: Accelerated | None = None

    def _accelerate(self, accelerator: Any, device_placement: bool | None) -> Accelerated:
        """Check an accelerator that prepares this loader, and return its settings."""
        raise NotImplementedError

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate has no hook for loaders but this question, so the one who asks is found on the stack."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader":
            self._accelerated = self._accelerate(caller.f_locals["self"], caller.f_locals["device_placement"])
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}


class Accelerated:
    """An accelerator's settings for one loader. Holding the accelerator itself would make a cycle."""

    def __init__(self, accelerator: Any, device_placement: bool | None, *, measured: bool = False) -> None:
        """`measured` says that a training loader's length was read before it was prepared."""
        placed = accelerator.device_placement if device_placement is None else device_placement
        self.device = accelerator.device if placed else None
        self.non_blocking = accelerator.non_blocking
        self.rng_types = [kind for kind in accelerator.rng_types if kind != "generator"]
        self._processes = accelerator.num_processes
        self._schedulers = accelerator._schedulers if measured and self._processes > 1 else []

    def serve(
        self, batches: Iterator[Any], batches_left: Callable[[], int], guard: Guard = contextlib.nullcontext
    ) -> Iterator[Any]:
        """Return the batches on the device. Each is moved there under `guard()`."""
        from accelerate.scheduler import AcceleratedScheduler

        schedulers, self._schedulers, processes = self._schedulers, [], self._processes
        if any(type(each) is AcceleratedScheduler and each.step_with_optimizer for each in schedulers):
            warnings.warn(
                "len(loader) was read before accelerator.prepare, and is one rank's batches already. "
                f"Accelerate steps a prepared scheduler {processes} times a step, so a schedule of that "
                f"length ends after 1/{processes} of the run. Read the length after prepare, and multiply "
                "the schedule's steps by accelerator.num_processes",
                stacklevel=3,
            )
        return _Served(self, batches, batches_left, guard)


@dataclass(eq=False)
class _ActiveLoader:
    """What `accumulate` and `gather_for_metrics` read of the loader that is being iterated."""

    end_of_dataloader: bool = False
    remainder: int = 0  # Nothing is padded, so nothing is to be trimmed.


class _Served(Iterator[Any]):
    """Says which batch is the last without fetching the one after it, and goes on after an error."""

    def __init__(
        self, settings: Accelerated, batches: Iterator[Any], batches_left: Callable[[], int], guard: Guard
    ) -> None:
        from accelerate.state import GradientState

        self._settings, self._guard = settings, guard
        self._batches, self._batches_left = batches, batches_left
        self._gradients = GradientState()
        self._active: _ActiveLoader | None = None

    def __next__(self) -> Any:
        from accelerate.utils import send_to_device, synchronize_rng_states

        settings = self._settings
        if self._active is None:
            synchronize_rng_states(settings.rng_types)
            self._active = _ActiveLoader()
            self._gradients._add_dataloader(self._active)
        try:
            batch = next(self._batches)
        except StopIteration:
            self.close()
            raise
        if settings.device is not None:
            with self._guard():
                batch = send_to_device(batch, settings.device, non_blocking=settings.non_blocking)
        self._active.end_of_dataloader = not self._batches_left()
        return batch

    def close(self) -> None:
        self._batches, gradients = iter(()), self._gradients
        if self._active and gradients.initialized and self._active in gradients.dataloader_references:
            gradients._remove_dataloader(self._active)

    __del__ = close


def check_accelerator(accelerator: Any, sampler: BaseSampler, *, trains: bool = True) -> None:
    """Refuse an accelerator whose release, ranks or settings do not suit the sampler."""
    import accelerate

    check_version(accelerate)
    peers = model_peers(accelerator)
    rank, world_size = accelerator.process_index // peers, accelerator.num_processes // peers
    check_ranks(sampler, rank, world_size, "Accelerate", peers)
    for option in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, option):
            raise ValueError(f"{option} must be off: each rank's sampler draws that rank's own batches")
    # `Trainer`, and many loops, accumulate by themselves and leave this at 1, so 1 proves nothing.
    if trains and (accumulation := accelerator.gradient_accumulation_steps) != 1:
        check_accumulation(sampler, accumulation, "the accelerator's gradient_accumulation_steps")
    if isinstance(sampler, IndexSampler) and accelerator.even_batches:
        most, fewest = -(-sampler.total_size // sampler.world_size), sampler.total_size // sampler.world_size
        if most != fewest:
            raise ValueError(
                f"the sampler gives some ranks {most} indices and others {fewest}, so a collective could "
                "hang; keep ddp_drop_last_distributed_round=True, or set even_batches=False in the "
                "accelerator's DataLoaderConfiguration"
            )


def model_peers(accelerator: Any) -> int:
    """Return how many neighbouring processes must see the same batches."""
    plugin = accelerator.state.deepspeed_plugin
    if plugin and (peers := plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0)) > 1:
        return int(peers)
    if layout := getattr(accelerator, "parallelism_config", None):
        return int(layout.tp_size * layout.cp_size)
    plugin = getattr(accelerator.state, "torch_tp_plugin", None)  # as in Accelerate 1.4 to 1.9
    return int(plugin.tp_size) if plugin else 1
