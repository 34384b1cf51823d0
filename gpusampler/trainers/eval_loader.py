"""A loader for evaluation and prediction: every sample once, in as many batches on every rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.items.packed import Packed
from gpusampler.items.padded import Padded
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.placement import Device
from gpusampler.runtime.ranks import Ranks
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.source import Source
from gpusampler.tokens import Pieces, TokenFiles, Windows
from gpusampler.trainers import gathering
from gpusampler.trainers.accelerate import Accelerated, ShardedLoader, check_accelerator
from gpusampler.trainers.loader import check_map_style, refuse_sampling

WITH_LENGTHS = TokenFiles, Pieces, Windows  # the datasets that bring their own
_STRETCH = 2**18  # items that are sorted together: enough to group them well, and few enough to be instant
_CHUNK = 2**17  # about so many of a rank's ids are drawn at once


class EvalLoader(ShardedLoader):
    """A `DataLoader` whose every pass gives each sample once, in `len(loader)` batches on every rank.

    No batch is empty, so a forward pass may use collectives. Where the samples run out, a rank gets a batch
    of filler, which `indices` tells of and `gather` drops. No framework shards or pads it again.

    Args:
        dataset: A map-style dataset.
        batch_size: The most samples in one rank's batch, or a `Packed` or `Padded` budget.
        lengths: Each sample's tokens, as a `Source` takes them. A budget needs them. With an int, they group
            samples by length; without them, batches follow the dataset's order.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        device: Where indices are drawn, as for a sampler. It does not move batches.
        options: `DataLoader`'s keywords.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Packed | Padded,
        *,
        lengths: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        # Lightning's `predict` builds a loader again, around a wrapper of the first one's batch sampler.
        share = getattr(options.get("batch_sampler"), "sampler", None)
        if isinstance(share, _Share):
            batches = options.pop("batch_sampler")
        else:
            sampler = _one_pass(dataset, batch_size, lengths, rank, world_size, group, device)
            share = _Share(sampler, batch_size)
            batches = _Batches(share, share.batch_size)
        refuse_sampling(options, "every pass is whole")
        super().__init__(dataset, batch_sampler=batches, **options)
        self._share = share
        vars(self).update(sampler=share, batch_size=share.batch_size)
        # Fabric's wrapper copies a loader's attributes, but not its methods.
        for name in ("indices", "gather"):
            if getattr(type(self), name) is getattr(EvalLoader, name):
                vars(self)[name] = getattr(share, name)
        # With this record of the call, Lightning would rebuild the loader with `batch_size` given twice.
        vars(self).pop("__pl_saved_args", None)

    def indices(self, number: int) -> list[int]:
        """Return the ids in this rank's batch of that number, counted from 0; none if it is filler."""
        return self._share.indices(number)

    def gather(self, outputs: Iterable[Tensor | list[Any]]) -> Any:
        """Return the results of all samples, in the dataset's order, on every rank. All ranks must call it.

        Args:
            outputs: For each batch of a pass, a tensor with a row for each sample, or a list with an entry
                for each. The result is a tensor or a list in turn. What stands for filler is ignored.
        """
        return self._share.gather(outputs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._share.confirm(len(self.dataset))  # type: ignore[arg-type]
        batches = super().__iter__()
        if self._accelerated:
            return self._accelerated.serve(batches, lambda: len(self) - batches._num_yielded)
        return batches

    def _accelerate(self, accelerator: Any, device_placement: bool | None) -> Accelerated:
        check_accelerator(accelerator, self._share._sampler, trains=False)
        return Accelerated(accelerator, device_placement)


class _OnePass(DataSampler):
    """Its first epoch is the pass. How full its batches are, and whether any is filler, harms no result."""

    _warns = False


def _one_pass(
    dataset: Any,
    batch_size: Any,
    lengths: Any,
    rank: int | None,
    world_size: int | None,
    group: Any,
    device: Device,
) -> _OnePass:
    check_map_style(dataset)
    samples = checks.integer("the length of dataset", len(dataset), 1)
    source = Source(dataset if isinstance(dataset, WITH_LENGTHS) else samples, lengths=lengths)
    lengths_differ = "lengths" in source._arrays
    if isinstance(batch_size, Packed | Padded):
        if batch_size.too_long == "drop":
            raise ValueError(
                'too_long must not be "drop", since every sample has a result; pass "alone", or leave those '
                "samples out of the dataset"
            )
        if source._is_plain():
            raise ValueError(f"lengths must be given under {type(batch_size).__name__}")
        items = checks.integer("rows", batch_size._items_a_batch, 1)
    else:
        items = checks.integer("batch_size, unless it is Packed or Padded,", batch_size, 1)
        source = source if lengths_differ else Source(samples, shuffle=False)
    step_items = items * Ranks.find(rank, world_size, group).world_size
    return _OnePass(
        {"dataset": source},
        batch_size=batch_size,
        exact_epochs=True,
        balance=max(1, _STRETCH // step_items) if lengths_differ else None,
        rank=rank,
        world_size=world_size,
        group=group,
        device=device,
    )


class _Share(DistributedSampler[Any], SequentialSampler):
    """This rank's batches, drawn a chunk at a time and kept. It is what frameworks find as the `sampler`.

    Lightning and Fabric replace any sampler that is not distributed and, to overfit, not sequential.
    """

    def __init__(self, sampler: _OnePass, batch_size: Any) -> None:
        self._sampler, self.rank, self.num_replicas = sampler, sampler.rank, sampler.world_size
        self.batch_size = batch_size if isinstance(batch_size, int) else None
        self.batches = len(sampler)
        self._batches_a_chunk = max(1, _CHUNK * self.batches * self.num_replicas // sampler._n)
        self._chunks: dict[int, tuple[Array, Array]] = {}

    def confirm(self, samples: int) -> None:
        """Before a pass, make sure that what held at construction still does."""
        self._sampler._ranks.confirm()
        if samples != self._sampler._n:
            raise ValueError(
                f"dataset must have the {self._sampler._n:,} samples that it had when the EvalLoader was "
                f"built; found {samples:,}. Build a new one"
            )

    def to_load(self, number: int) -> Array:
        """Return the ids that a batch is made of, even if it is filler."""
        chunk, within = divmod(number, self._batches_a_chunk)
        if chunk not in self._chunks:
            first = number - within
            count = min(self._batches_a_chunk, self.batches - first)
            drawn = self._sampler._batches(Place(self._sampler.seed, 0, first), count, False)
            batches = list(itertools.chain.from_iterable(drawn))
            bounds = np.cumsum([0, *map(len, batches)])
            self._chunks[chunk] = np.fromiter(itertools.chain.from_iterable(batches), np.int64), bounds
        ids, bounds = self._chunks[chunk]
        return ids[bounds[within] : bounds[within + 1]]

    @functools.cached_property
    def _filler(self) -> set[int]:
        return self._sampler._filler

    def _counted(self, number: int) -> Array:
        is_filler = number * self.num_replicas + self.rank in self._filler
        return np.empty(0, np.int64) if is_filler else self.to_load(number)

    def indices(self, number: int) -> list[int]:
        ids: list[int] = self._counted(checks.integer("number", number, 0, self.batches - 1)).tolist()
        return ids

    def gather(self, outputs: Any) -> Tensor | list[Any]:
        self._sampler._ranks.confirm()
        batches = map(self._counted, range(self.batches))
        return gathering.gather(self._sampler._ranks, self._sampler._n, batches, outputs)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(map(self.indices, range(self.batches)))

    def __len__(self) -> int:
        return sum(len(self._counted(number)) for number in range(self.batches))


class _Batches:
    """The loader's batch sampler. Lightning builds it again with the arguments of torch's own."""

    even_batches = False  # Accelerate's `join_uneven_inputs` reads it.

    def __init__(self, sampler: _Share, batch_size: int | None, drop_last: bool = False) -> None:
        if not isinstance(sampler, _Share):
            raise TypeError(f"an EvalLoader's sampler cannot be replaced; found {type(sampler).__name__}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return (self.sampler.to_load(number).tolist() for number in range(len(self)))

    def __len__(self) -> int:
        return self.sampler.batches
