"""Samplers that yield one index at a time: shuffles, weighted draws, and the ids in order."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler, Sampler

from gpusampler import checks
from gpusampler.arrays import as_column, is_sized
from gpusampler.misuse import DatasetLengths, length_of
from gpusampler.runtime.control import Control
from gpusampler.runtime.cursor import Pass, Place
from gpusampler.runtime.global_batch import MAX_BATCH
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.readahead import EvenDraw, Handful, read_ahead
from gpusampler.runtime.sampler import BaseSampler, check_seed
from gpusampler.runtime.sharding import DropLast
from gpusampler.streams.base import MAX_POSITION, MAX_SAMPLES, RankSlice
from gpusampler.streams.columns import UserArray
from gpusampler.streams.order import IndexStream, Order
from gpusampler.streams.permutation import AscendingOrder, ShuffledOrder
from gpusampler.streams.weighted import WeightedOrder
from gpusampler.streams.weighted_shuffle import WeightedShuffleOrder


class _Default:
    """Like `property`, but a subclass may set the attribute, as it can in torch's samplers."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self if owner is None else self._getter(owner)


class IndexSampler(BaseSampler, DistributedSampler[int]):  # type: ignore[override]
    """From position p, rank r of W takes p + r, p + r + W, and so on.

    It is a `DistributedSampler` so that Lightning does not shard it a second time.
    """

    _placement: Placement[IndexStream]
    _peer_attributes = frozenset(
        {
            "dataset",
            "data_source",
            "num_samples",
            "total_size",
            "drop_last",
            "generator",
            "shuffle",
            "weights",
        }
    )

    def __init__(self, dataset: Any, draws: int | None, ranks: Ranks, drop_last: bool, seed: int) -> None:
        self._n = _size(dataset)
        self._dataset_lengths = DatasetLengths([(dataset, self._n)] if is_sized(dataset) else [])
        draws = self._n if draws is None else checks.integer("num_draws", draws, 1, MAX_POSITION)
        self._drop_last = checks.flag("ddp_drop_last_distributed_round", drop_last)
        if self._drop_last and draws < ranks.world_size:
            raise ValueError(
                f"the number of draws must be at least world_size ({ranks.world_size}) unless "
                f"ddp_drop_last_distributed_round=False; found {draws}"
            )
        super().__init__(ranks, seed, draws, advances=False)

    @_Default
    def num_samples(self) -> int:
        """The number of indices in this rank's epoch."""
        return len(self)

    @_Default
    def total_size(self) -> int:
        """The number of indices in all ranks' epochs together."""
        return self._epoch_length - (self._epoch_length % self.world_size if self._drop_last else 0)

    @_Default
    def drop_last(self) -> bool:
        """`ddp_drop_last_distributed_round`. Nothing is padded without it."""
        return self._drop_last

    @_Default
    def dataset(self) -> Any:
        """The dataset that the sampler was built from; for a number, and in a pickled copy, `range(n)`."""
        return self._dataset_lengths.datasets[0][0] if self._dataset_lengths.datasets else range(self._n)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.world_size

    def __len__(self) -> int:
        """The number of indices in this rank's whole epoch, wherever the sampler now is."""
        return self._count(0, self.rank)

    def __iter__(self) -> Iterator[int]:
        return self._iterate(self._open_pass)

    def indices(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return `list(self)[start:stop]` of the whole epoch as int64 on the device, and move nothing."""
        first = checks.integer("start", start, -MAX_POSITION)
        end = None if stop is None else checks.integer("stop", stop, -MAX_POSITION)
        span = range(len(self))[first:end]
        self._confirm()
        draw = self._draw(self._cursor.selected()._replace(position=0), max(span.stop, span.start), None)
        with self._placement.using() as stream:
            block = draw(stream, span.start, len(span))
            indices = stream.backend.hand_over(block.indices)
        return indices()

    def batched(self, batch_size: int, *, drop_last: bool = False) -> Batched:
        """Return a batch sampler over these indices, which shares this sampler's epoch and state."""
        return Batched(self, batch_size, drop_last)

    def _config(self) -> dict[str, Any]:
        return {
            "samples": self._n,
            "draws": self._epoch_length,
            "drop_last_round": self._drop_last,
            "data": self._placement.digest,
        }

    def _count(self, position: int, rank: int) -> int:
        rounds, rest = divmod(self._epoch_length - position, self.world_size)
        return rounds + (rank < rest and not self._drop_last)

    def _draw(self, start: Place, count: int, batch: int | None) -> EvenDraw:
        rank_slice = RankSlice(start.position + self.rank, 1, self.world_size)
        return EvenDraw(start.seed, start.epoch, rank_slice, count, batch)

    def _open_pass(
        self, start: Place, batch: int | None = None, drop_last: bool = False, on_device: bool = False
    ) -> tuple[Pass, Iterator[Handful]]:
        unit, count = batch or 1, self._count(start.position, self.rank)
        draw = self._draw(start, count // unit * unit if drop_last else count, batch)
        rounds = _batches(self._count(start.position, 0), unit, drop_last)
        blocks = read_ahead(self._placement.using, draw, draw.batches, on_device=on_device)
        return Pass(start, self._epoch_length, unit * self.world_size, rounds), blocks


class DistributedRandomSampler(IndexSampler):
    """This rank's share of a shuffle of `n` samples or, with `weights`, of weighted draws.

    Args:
        n: The number of samples, up to 2^60, or anything with a `len`.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        num_draws: The length of an epoch over all ranks; by default n. Without weights, at most n.
        weights: One for each sample. A zero is never drawn, and a positive weight always can be.
        replacement: With weights, whether a sample may come again in an epoch; by default it may. If
            not, each draw is by weight among the samples that remain, and each epoch costs a sort.
        seed: From 0 to 2^64 - 1, and equal on all ranks.
        ddp_drop_last_distributed_round: Drop a last round that has too few draws for all ranks. With
            False, every draw is used once and nothing is padded.
        device: Where to draw. By default a GPU if there is one.
    """

    _kind = "random"

    def __init__(
        self,
        n: int | Sized,
        /,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        num_draws: int | None = None,
        weights: Any = None,
        replacement: bool | None = None,
        seed: int = 0,
        ddp_drop_last_distributed_round: bool = True,
        group: Any = None,
        device: Device = None,
    ) -> None:
        self._first_seed = check_seed(seed)
        ranks = Ranks.find(rank, world_size, group)
        super().__init__(n, num_draws, ranks, ddp_drop_last_distributed_round, self._first_seed)
        replacement = weights is not None if replacement is None else checks.flag("replacement", replacement)
        draws = self._epoch_length
        order: Order[IndexStream]
        if weights is None:
            if replacement:
                raise ValueError(
                    "replacement=True needs weights; for uniform draws, pass weights=torch.ones(n)"
                )
            if draws > self._n:
                raise ValueError(
                    f"num_draws must be at most n ({self._n}) unless there are weights; found {draws}"
                )
            order = ShuffledOrder(self._n)
        else:
            order = (WeightedOrder if replacement else WeightedShuffleOrder)(weights_array(weights, self._n))
        self._placement = Placement(device, order)
        if isinstance(order, WeightedShuffleOrder):
            self._kind = "weighted shuffle"
            if draws > (positive := int(order.weights.data.bool().count_nonzero())):
                raise ValueError(
                    f"num_draws, which is n by default, must be at most the number of positive weights "
                    f"({positive}) without replacement; found {draws}"
                )

    def shuffle(self, seed: int) -> None:  # type: ignore[override]
        """Take the order of a new sampler built with this seed, whatever came before."""
        self._cursor.shuffle(check_seed(seed))


class DistributedDeterministicSampler(IndexSampler):
    """This rank's share of 0 .. n - 1, in order. The arguments are `DistributedRandomSampler`'s."""

    _kind = "deterministic"

    def __init__(
        self,
        n: int | Sized,
        /,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        ddp_drop_last_distributed_round: bool = True,
        group: Any = None,
        device: Device = None,
    ) -> None:
        super().__init__(n, None, Ranks.find(rank, world_size, group), ddp_drop_last_distributed_round, 0)
        self._placement = Placement(device, AscendingOrder())
        n = self._n
        if self._drop_last and n % self.world_size:
            warnings.warn(
                f"the last {n % self.world_size} of {n} samples are never visited on {self.world_size} "
                "ranks; pass ddp_drop_last_distributed_round=False to visit them",
                stacklevel=2,
            )


class Batched(Sampler[list[int]]):
    """An index sampler's indices in batches, for `DataLoader(batch_sampler=...)`."""

    drop_last = DropLast()

    def __init__(self, sampler: IndexSampler, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        self._drop_last = checks.flag("drop_last", drop_last)

    def __len__(self) -> int:
        return _batches(len(self.sampler), self.batch_size, self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler._iterate(self._open_pass)

    def tensors(self) -> Iterator[Tensor]:
        """Iterate over the same batches as int64 tensors on the device, which the host never waits for."""
        return self.sampler._iterate(functools.partial(self._open_pass, on_device=True))

    def _open_pass(self, start: Place, on_device: bool = False) -> tuple[Pass, Iterator[Handful]]:
        return self.sampler._open_pass(start, self.batch_size, self._drop_last, on_device)

    def seek(self, step: int) -> None:
        """Go to a step: one batch on every rank, counted from 0 across epochs."""
        sampler, steps = self.sampler, self.steps_per_epoch
        if steps == 0:
            raise ValueError(f"an epoch has no step to seek: its {len(sampler)} indices fill no batch")
        epoch, within = divmod(checks.integer("step", step, 0, (sampler._last_epoch + 1) * steps - 1), steps)
        Control(sampler).go_to(epoch, within * self.batch_size * sampler.world_size)

    epoch = property(lambda self: self.sampler.epoch)
    seed = property(lambda self: self.sampler.seed)
    rank = property(lambda self: self.sampler.rank)
    world_size = property(lambda self: self.sampler.world_size)
    device = property(lambda self: self.sampler.device)
    backend = property(lambda self: self.sampler.backend)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "drop_last":
            name, value = "_drop_last", checks.flag(name, value)
        elif name in ("weights", "num_draws"):
            setattr(self.sampler, name, value)  # which says that it has no effect
        super().__setattr__(name, value)

    @property
    def steps_per_epoch(self) -> int:
        """The batches of the rank that has most."""
        return _batches(self.sampler._count(0, 0), self.batch_size, self._drop_last)

    @property
    def step(self) -> int:
        """The step of the next batch to be handed out. After a load, count on from here."""
        return self._step_at(Control(self.sampler).reached())

    def _left(self, position: int) -> int:
        """Return how many batches this rank has from a position to the end of the epoch."""
        return _batches(self.sampler._count(position, self.rank), self.batch_size, self._drop_last)

    def _step_at(self, place: Place) -> int:
        _, epoch, position = place.moved_to(place.position, self.sampler._epoch_length)
        return epoch * self.steps_per_epoch + position // (self.batch_size * self.sampler.world_size)

    def check_ranks_agree(self) -> None:
        self.sampler._ranks.check_agree(self._agreement())

    def _agreement(self) -> dict[str, Any]:
        return {**self.sampler._agreement(), "batch_size": self.batch_size, "drop_last": self._drop_last}

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)


def weights_array(weights: Any, n: int) -> UserArray:
    array = as_column("weights", weights)
    if len(array.data) != n:
        raise ValueError(f"weights must have one entry for each of the {n} samples; found {len(array.data)}")
    return array._replace(weights=True)


def _size(n: Any) -> int:
    if getattr(n, "shape", None) == (1,):
        raise ValueError(f"n must be an int or a dataset; found {n!r}, which could be either")
    return checks.integer("n", length_of("n", n) if is_sized(n) else n, 1, MAX_SAMPLES)


def _batches(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)
