"""Which data-parallel rank this process is, and of how many."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from gpusampler import checks
from gpusampler.launchers import warn_if_launched

MAX_WORLD_SIZE = 2**31 - 1


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    group: Any = None
    assumed: bool = False
    """Nothing said who we are, so this is rank 0 of 1."""
    lost_group: bool = False
    """There was a group, which pickling left behind."""

    @classmethod
    def find(cls, rank: int | None, world_size: int | None, group: Any) -> Ranks:
        if (rank is None) != (world_size is None):
            raise ValueError(f"rank and world_size must be given together; found {rank=}, {world_size=}")
        if group is not None:
            group = _process_group(group)
            own = group.rank(), group.size()
            if rank is not None and (rank, world_size) != own:
                raise ValueError(
                    f"{rank=} and {world_size=} contradict group, where this is rank {own[0]} of {own[1]}"
                )
            return cls(*own, group)
        if rank is not None:
            world_size = checks.integer("world_size", world_size, 1, MAX_WORLD_SIZE)
            return cls(checks.integer("rank", rank, 0, world_size - 1), world_size)
        if distributed():
            return cls(dist.get_rank(), dist.get_world_size())
        rank, world_size = _from_environment("RANK"), _from_environment("WORLD_SIZE")
        if world_size is None and rank:
            raise ValueError(f"RANK is {rank} but WORLD_SIZE is not set; pass rank and world_size")
        if world_size is None or (world_size == 1 and not rank):
            return cls(0, 1, assumed=True)
        world_size = checks.integer("WORLD_SIZE", world_size, 1, MAX_WORLD_SIZE)
        if rank is None:
            raise ValueError(
                f"WORLD_SIZE is {world_size} but RANK is not set, so every process would draw the same "
                "indices; pass rank and world_size, or build the sampler after init_process_group"
            )
        return cls(checks.integer("RANK", rank, 0, world_size - 1), world_size)

    def confirm(self) -> None:
        """Before drawing, make sure that a sampler built too early does not serve every rank alike."""
        if self.assumed and not distributed():
            warn_if_launched("pass rank and world_size, or build the sampler after init_process_group")
        elif self.assumed and dist.get_world_size() > 1:
            raise ValueError(
                f"this sampler was built as rank 0 of 1, before a process group of {dist.get_world_size()} "
                "was started, so every rank would draw the same indices; build it after "
                "init_process_group, or pass rank and world_size"
            )

    def collective_group(self, purpose: str) -> Any:
        """Return the group to communicate in; None stands for the default one."""
        if self.lost_group:
            raise RuntimeError(f"{purpose} needs the process group, which a copied or pickled sampler lacks")
        if not distributed():
            raise RuntimeError(
                f"{purpose} on {self.world_size} ranks needs torch.distributed to be initialised"
            )
        return self.group

    def check_agree(self, own: dict[str, Any]) -> None:
        """Raise on all ranks unless all pass the same, and between them are all the ranks. A collective."""
        self.confirm()
        if self.world_size == 1 and not distributed():
            return
        group = self.collective_group("check_ranks_agree()")
        views: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(views, (self.rank, own), group=group)
        first = views[0][1]
        for process, (_, view) in enumerate(views):
            if keys := [key for key in {**first, **view} if view.get(key) != first.get(key)]:
                each = "; ".join(
                    f"{key} is {first.get(key)!r} on 0 and {view.get(key)!r} on {process}" for key in keys
                )
                raise ValueError(f"the samplers of processes 0 and {process} differ: {each}")
        ranks = sorted({rank for rank, _ in views})
        if len(ranks) < min(len(views), self.world_size):
            raise ValueError(f"the {len(views)} processes have only the ranks {ranks} of {self.world_size}")

    def gather(self, purpose: str, own: Tensor) -> Tensor:
        """Return every rank's tensor, stacked in rank order, on the device of this rank's."""
        group = self.collective_group(purpose)
        if (dist.get_rank(group), dist.get_world_size(group)) != (self.rank, self.world_size):
            raise ValueError(
                f"{purpose} must be able to reach the sampler's {self.world_size} ranks, in order; "
                "build it with group= in place of rank and world_size"
            )
        # The group's backends read like "cpu:gloo,cuda:nccl". One rank may have fallen back to the CPU
        # while the others have not, so the choice between them must not depend on the tensor.
        served = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
        if served.get("cpu") == served.get("cuda"):
            sent = own
        else:
            kind = "cuda" if "cuda" in served else next(iter(served))
            sent = own if own.device.type == kind else own.to(kind)
        everyone = sent.new_empty((self.world_size, *own.shape))
        dist.all_gather(list(everyone.unbind()), sent, group=group)
        return everyone.to(own.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, (
            self.rank,
            self.world_size,
            None,
            self.assumed,
            self.lost_group or self.group is not None,
        )


def _process_group(group: Any) -> Any:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be the data-parallel dimension of a mesh, such as mesh['dp']; found a mesh of "
                f"{group.ndim} dimensions. If several are data-parallel, pass rank and world_size"
            )
        group = group.get_group()
    if dist.is_available() and group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group must include this process")
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group; found {type(group).__name__}")
    return group


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {name} must be an int; found {text!r}") from None
