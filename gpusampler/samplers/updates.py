"""What samplers that take updates share: reading ids and their values, and joining those of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gpusampler.arrays import as_vector
from gpusampler.backends import Backend
from gpusampler.runtime.ranks import Ranks

PADDING = -(2**63)
"""An id that the kernels of updates skip without counting it as bad."""


def as_ids(backend: Backend, indices: Any) -> Tensor:
    ids = as_vector("indices", indices, allow_empty=True)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"indices must be ints; found {ids.dtype}")
    return backend.take(ids).long()


def joined(
    backend: Backend, ranks: Ranks, room: int, indices: Any, name: str, values: Any
) -> tuple[Tensor, Tensor]:
    """Return all ranks' ids and values in rank order, from one collective, without waiting for the device.

    A rank's entries are padded to `room`. If one has more, all must have equally many.
    """
    ids, found = as_ids(backend, indices), backend.take(as_vector(name, values, allow_empty=True))
    if ids.numel() != found.numel():
        raise ValueError(f"{name} must have one entry for each of the {len(ids)} indices; found {len(found)}")
    if ranks.world_size == 1:
        return ids, found
    own = ids.new_full((2, max(len(ids), room)), PADDING)
    own[0, : len(ids)].copy_(ids)
    own[1, : len(ids)].view(torch.float64).copy_(found)
    everyone = ranks.gather("update()", own)
    return everyone[:, 0].contiguous().view(-1), everyone[:, 1].contiguous().view(-1).view(torch.float64)
