"""Samplers that yield one index at a time: shuffles, weighted draws, and the ids in order."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler, Sampler

from gpusampler import checks
from gpusampler.arrays import as_vector, is_sized
from gpusampler.backends import Backend
from gpusampler.samplers import readahead
from gpusampler.samplers.base import MAX_BATCH, BaseSampler, check_seed
from gpusampler.samplers.cursor import Cursor, Pass, Place
from gpusampler.samplers.placement import Device, Placement
from gpusampler.samplers.ranks import Ranks
from gpusampler.samplers.readahead import Draw, Items
from gpusampler.streams.base import MAX_POSITION, MAX_SAMPLES, Share, Stream
from gpusampler.streams.columns import Column, Source
from gpusampler.streams.permutation import PermutationStream, SequentialStream
from gpusampler.streams.weighted import WeightedStream, require_positive


@dataclass
class _Recipe:
    n: int
    shuffled: bool
    bytes_a_sample = 10

    def check(self, backend: Backend, columns: list[Column]) -> None:
        for weights in columns:
            require_positive(weights)

    def build(self, backend: Backend, columns: list[Column]) -> Stream:
        if columns:
            return WeightedStream(backend, columns[0])
        return PermutationStream(backend, self.n) if self.shuffled else SequentialStream(backend)


class IndexSampler(BaseSampler, DistributedSampler[int]):  # type: ignore[override]
    """From position p, rank r of W takes p + r, p + r + W, and so on.

    It is a `DistributedSampler` so that Lightning does not shard it a second time.
    """

    def __init__(self, n: int, draws: int, ranks: Ranks, drop_last: bool, seed: int) -> None:
        self._n, self._ranks = n, ranks
        self._drop_last = checks.flag("ddp_drop_last_distributed_round", drop_last)
        if self._drop_last and draws < ranks.world_size:
            raise ValueError(
                f"the number of draws must be at least world_size ({ranks.world_size}) unless "
                f"ddp_drop_last_distributed_round=False; found {draws}"
            )
        self._cursor = Cursor(seed, draws, advances=False)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.world_size

    def __len__(self) -> int:
        """The number of indices in this rank's whole epoch, wherever the sampler now is."""
        return self._count(0, self.rank)

    def __iter__(self) -> Iterator[int]:
        return self._iterate(self._plan)

    def indices(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return `list(self)[start:stop]` of the whole epoch as int64 on the device, and move nothing."""
        first = checks.integer("start", start, -MAX_POSITION)
        end = None if stop is None else checks.integer("stop", stop, -MAX_POSITION)
        span = range(len(self))[first:end]
        self._ranks.confirm()
        draw = self._draw(self._cursor.selected()._replace(position=0), len(span), None, True)
        indices: Tensor = readahead.start_block(self._placement.stream, draw, span.start, len(span))()
        return indices

    def batched(self, batch_size: int, *, drop_last: bool = False) -> Batched:
        """Return a batch sampler over these indices, which shares this sampler's epoch and state."""
        return Batched(self, batch_size, drop_last)

    def _config(self) -> dict[str, Any]:
        return {
            "samples": self._n,
            "draws": self._cursor.length,
            "drop_last_round": self._drop_last,
            "data": self._placement.digest,
        }

    def _count(self, position: int, rank: int) -> int:
        rounds, rest = divmod(self._cursor.length - position, self.world_size)
        return rounds + (rank < rest and not self._drop_last)

    def _draw(self, start: Place, count: int, batch: int | None, on_device: bool) -> Draw:
        share = Share(start.position + self.rank, 1, self.world_size)
        return Draw(start.seed, start.epoch, share, count, batch, on_device)

    def _plan(
        self, start: Place, batch: int | None = None, drop_last: bool = False, on_device: bool = False
    ) -> tuple[Pass, Iterator[Items]]:
        unit, count = batch or 1, self._count(start.position, self.rank)
        draw = self._draw(start, count // unit * unit if drop_last else count, batch, on_device)
        rounds = _batches(self._count(start.position, 0), unit, drop_last)
        blocks = readahead.read_ahead(lambda: self._placement.stream, draw)
        return Pass(start, self._cursor.length, unit * self.world_size, rounds), blocks


class DistributedRandomSampler(IndexSampler):
    """This rank's share of a shuffle of `n` samples or, with `weights`, of draws with replacement.

    Args:
        n: The number of samples, up to 2^60, or anything with a `len`.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        num_draws: The length of an epoch over all ranks; by default n. Without weights, at most n.
        weights: One for each sample. A zero is never drawn, and a positive weight always can be.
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
        seed: int = 0,
        ddp_drop_last_distributed_round: bool = True,
        group: Any = None,
        device: Device = None,
    ) -> None:
        n = _size(n)
        draws = n if num_draws is None else checks.integer("num_draws", num_draws, 1, MAX_POSITION)
        self._first_seed = check_seed(seed)
        ranks = Ranks.find(rank, world_size, group)
        super().__init__(n, draws, ranks, ddp_drop_last_distributed_round, self._first_seed)
        if weights is None and draws > n:
            raise ValueError(f"num_draws must be at most n ({n}) unless there are weights; found {draws}")
        sources = [] if weights is None else [weights_source(weights, n)]
        self._placement = Placement(device, sources, _Recipe(n, shuffled=True))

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
        n = _size(n)
        super().__init__(n, n, Ranks.find(rank, world_size, group), ddp_drop_last_distributed_round, 0)
        self._placement = Placement(device, [], _Recipe(n, shuffled=False))
        if self._drop_last and n % self.world_size:
            warnings.warn(
                f"the last {n % self.world_size} of {n} samples are never visited on {self.world_size} "
                "ranks; pass ddp_drop_last_distributed_round=False to visit them",
                stacklevel=2,
            )


class Batched(Sampler[list[int]]):
    """An index sampler's indices in batches, for `DataLoader(batch_sampler=...)`."""

    def __init__(self, sampler: IndexSampler, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        self.drop_last = checks.flag("drop_last", drop_last)

    def __len__(self) -> int:
        return _batches(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return self._iterate(on_device=False)

    def tensors(self) -> Iterator[Tensor]:
        """Iterate over the same batches as int64 tensors on the device, which the host never waits for."""
        return self._iterate(on_device=True)

    def _iterate(self, *, on_device: bool) -> Iterator[Any]:
        plan = self.sampler._plan
        return self.sampler._iterate(
            functools.partial(plan, batch=self.batch_size, drop_last=self.drop_last, on_device=on_device)
        )

    def seek(self, step: int) -> None:
        """Go to a step: one batch on every rank, counted from 0 across epochs."""
        sampler, steps = self.sampler, self.steps_per_epoch
        if steps == 0:
            raise ValueError(f"an epoch has no step to seek: its {len(sampler)} indices fill no batch")
        epoch, within = divmod(checks.integer("step", step, 0, (sampler._last_epoch + 1) * steps - 1), steps)
        sampler._cursor.seek(epoch, within * self.batch_size * sampler.world_size)

    def __getattr__(self, name: str) -> Any:
        if name in ("epoch", "seed", "rank", "world_size", "device", "backend"):
            return getattr(self.sampler, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def steps_per_epoch(self) -> int:
        """The batches of the rank that has most."""
        return _batches(self.sampler._count(0, 0), self.batch_size, self.drop_last)

    @property
    def step(self) -> int:
        """The step of the next batch to be handed out. After a load, count on from here."""
        (_, epoch, position), _ = self.sampler._cursor.saved()
        if position == self.sampler._cursor.length:
            return (epoch + 1) * self.steps_per_epoch
        return epoch * self.steps_per_epoch + position // (self.batch_size * self.sampler.world_size)

    def check_ranks_agree(self) -> None:
        self.sampler.check_ranks_agree()

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)


def weights_source(weights: Any, n: int) -> Source:
    vector = as_vector("weights", weights)
    if len(vector) != n:
        raise ValueError(f"weights must have one entry for each of the {n} samples; found {len(vector)}")
    return Source("weights", vector, weights=True)


def _size(n: Any) -> int:
    if getattr(n, "shape", None) == (1,):
        raise ValueError(f"n must be an int or a dataset; found {n!r}, which could be either")
    return checks.integer("n", len(n) if is_sized(n) else n, 1, MAX_SAMPLES)


def _batches(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)
