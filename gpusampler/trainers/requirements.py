"""What any framework must have, and agree with the sampler on, before it trains from a loader."""

from __future__ import annotations

from types import ModuleType

import torch.distributed as dist
from torch.torch_version import TorchVersion

from gpusampler.runtime.control import Control
from gpusampler.runtime.ranks import distributed
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.trainers.progress import Progress

OLDEST = {"accelerate": "0.34", "transformers": "4.52", "lightning": "2.5", "pytorch_lightning": "2.5"}


def check_version(module: ModuleType) -> None:
    """Refuse a release of a framework that would lose the loader's place."""
    name = module.__name__.partition(".")[0]
    if TorchVersion(module.__version__) < OLDEST[name]:
        raise ImportError(
            f"{name} must be {OLDEST[name]} or later, or a resumed run would not go on from the right "
            f"batch; found {module.__version__}"
        )


def check_ranks(sampler: BaseSampler, rank: int, world_size: int, framework: str, peers: int = 1) -> None:
    """Refuse a sampler that is not the framework's data-parallel rank, which `peers` neighbours share.

    A group may stand for model parallelism of which the framework does not know.
    """
    if (sampler.rank, sampler.world_size) == (rank, world_size):
        return
    if (group := Control(sampler).ranks.group) is None:
        raise ValueError(
            f"the sampler is rank {sampler.rank} of {sampler.world_size}, but this process is data-parallel "
            f"rank {rank} of {world_size}; build the sampler once {framework} has started its processes, "
            "without rank and world_size. With model parallelism, give it the data-parallel group as group=, "
            "or those two numbers"
        )
    members = dist.get_process_group_ranks(group)
    if len({process // peers for process in members}) < len(members):
        raise ValueError(
            f"group must be the data-parallel group; found one of the processes {members[:16]}, but under "
            f"{framework} every {peers} neighbours share a model, and must get the same batches"
        )


def check_agreement(progress: Progress, processes: int) -> None:
    """Refuse loaders that differ between ranks. All `processes` of the framework must call this."""
    ranks = progress.control.ranks
    if processes > 1 and distributed() and not ranks.lost_group:
        progress.end()
        progress.control.follow()
        # A peek on one rank alone asks its feedback schedule, so the answers so far may rightly differ.
        ranks.check_agree({**progress.batches._agreement(), "feedback": None})


def check_accumulation(sampler: BaseSampler, accumulation: int, setting: str) -> None:
    """Refuse a sampler whose steps are not the optimizer's. `setting` is the framework's name for it."""
    if (
        isinstance(sampler, SteppedSampler)
        and (own := len(sampler) // sampler.steps_per_epoch) != accumulation
    ):
        raise ValueError(
            f"the sampler's grad_accum_steps must be {setting} ({accumulation}), or its steps are not the "
            f"optimizer's; found {own}"
        )
