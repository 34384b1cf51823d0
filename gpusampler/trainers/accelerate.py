"""What Accelerate expects of a loader that it has prepared, apart from the sharding."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from gpusampler.runtime.sampler import BaseSampler
from gpusampler.samplers.index import IndexSampler
from gpusampler.trainers.progress import Progress
from gpusampler.trainers.requirements import check_accumulation, check_ranks, check_version


@dataclass(eq=False)
class _ActivePass:
    """What `accumulate` and `gather_for_metrics` read of the loader that is being iterated."""

    end_of_dataloader: bool = False
    remainder: int = 0  # Nothing is padded, so nothing is to be trimmed.


class Accelerated:
    """An accelerator's settings for one loader. Holding the accelerator itself would make a cycle."""

    def __init__(self, accelerator: Any, progress: Progress, device_placement: bool | None) -> None:
        check_accelerator(accelerator, progress.control.sampler)
        placed = accelerator.device_placement if device_placement is None else device_placement
        self._device = accelerator.device if placed else None
        self._non_blocking = accelerator.non_blocking
        self._rng_types = [kind for kind in accelerator.rng_types if kind != "generator"]

    def serve(self, batches: Generator[Any, None, None], progress: Progress) -> Iterator[Any]:
        """Yield the batches on the device, and say which is the last without fetching the one after it."""
        from accelerate.state import GradientState
        from accelerate.utils import send_to_device, synchronize_rng_states

        synchronize_rng_states(self._rng_types)
        active, gradients = _ActivePass(), GradientState()
        gradients._add_dataloader(active)
        try:
            with contextlib.closing(batches):
                for batch in batches:
                    active.end_of_dataloader = not progress.batches_left()
                    if self._device is not None:
                        batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                    yield batch
        finally:
            if gradients.initialized:
                gradients._remove_dataloader(active)


def check_accelerator(accelerator: Any, sampler: BaseSampler) -> None:
    """Refuse an accelerator whose release, ranks or settings do not suit the sampler."""
    import accelerate

    check_version(accelerate)
    peers = _peers(accelerator)
    check_ranks(sampler, accelerator.process_index // peers, accelerator.num_processes // peers, "Accelerate")
    for option in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, option):
            raise ValueError(f"{option} must be off: each rank's sampler draws that rank's own batches")
    # `Trainer`, and many loops, accumulate by themselves and leave this at 1, so 1 proves nothing.
    if (accumulation := accelerator.gradient_accumulation_steps) != 1:
        check_accumulation(sampler, accumulation, "the accelerator's gradient_accumulation_steps")
    if isinstance(sampler, IndexSampler) and accelerator.even_batches:
        most, fewest = -(-sampler.total_size // sampler.world_size), sampler.total_size // sampler.world_size
        if most != fewest:
            raise ValueError(
                f"the sampler gives some ranks {most} indices and others {fewest}, so a collective could "
                "hang; keep ddp_drop_last_distributed_round=True, or set even_batches=False in the "
                "accelerator's DataLoaderConfiguration"
            )


def _peers(accelerator: Any) -> int:
    """Return how many neighbouring processes must see the same batches."""
    plugin = accelerator.state.deepspeed_plugin
    if plugin and (peers := plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0)) > 1:
        return int(peers)
    layout = getattr(accelerator, "parallelism_config", None)
    return int(layout.tp_size * layout.cp_size) if layout else 1
