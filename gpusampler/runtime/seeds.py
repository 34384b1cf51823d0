"""Notices that ranks have different seeds, with no collective and no waiting.

Each process lists, in the process group's store, the seeds that it has given samplers of one configuration,
and reads the list of the next rank if that is there yet. A program may rightly use several seeds, and some
on one rank alone, so two ranks differ only if each has drawn with a seed that the other lacks.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from typing import Any

import torch.distributed as dist

from gpusampler.runtime.ranks import distributed
from gpusampler.runtime.sampler import BaseSampler

_listed: dict[str, dict[int, bool]] = {}  # by key, each seed and whether it has been drawn with
_inherited = False  # The store's connection is a parent process's.


def list_seed(sampler: BaseSampler, *, drawn: bool) -> None:
    if key := _key(sampler):
        seeds = _listed.setdefault(key, {})
        seeds[sampler.seed] = drawn or seeds.get(sampler.seed, False)
        with contextlib.suppress(RuntimeError):  # The process that kept the store may have finished.
            _store().set(f"{key}/{dist.get_rank()}", json.dumps(list(seeds.items())))


def compare_seeds(sampler: BaseSampler) -> bool:
    """Warn if the next rank has another seed. Return False if that is not yet known."""
    if not (key := _key(sampler)):
        return True
    rank, group = (sampler.rank + 1) % sampler.world_size, sampler._ranks.group
    theirs, seed = f"{key}/{rank if group is None else dist.get_global_rank(group, rank)}", sampler.seed
    try:
        seeds = dict(json.loads(_store().get(theirs))) if _store().check([theirs]) else {}
    except RuntimeError:
        return True
    if seed in seeds:
        return True
    if others := [each for each, drawn in seeds.items() if drawn and each not in _listed.get(key, ())]:
        warnings.warn(
            f"the sampler's seed is {seed} on rank {sampler.rank} and {min(others)} on rank {rank}, so the "
            "ranks repeat each other's samples and miss others. Pass the same seed on all ranks: each takes "
            "its own share of one order",
            stacklevel=5,
        )
    return bool(others)


def _key(sampler: BaseSampler) -> str | None:
    """Return the key of such samplers, or None unless their ranks are known to be those of a group."""
    ranks = sampler._ranks
    if ranks.world_size == 1 or not distributed() or _inherited:
        return None
    if ranks.group is None and (ranks.rank, ranks.world_size) != (dist.get_rank(), dist.get_world_size()):
        return None
    identity = repr((sampler._kind, ranks.world_size, sampler._config()))
    return f"gpusampler/seeds/{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _enter_child() -> None:
    global _inherited
    _inherited = distributed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)
