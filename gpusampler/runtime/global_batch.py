"""How a step's samples are dealt to micro-batches and ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpusampler import checks
from gpusampler.runtime.ranks import Ranks
from gpusampler.streams.base import MAX_POSITION, RankSlice

MAX_BATCH = 2**28
_MAX_GLOBAL_BATCH = 2**40


class GlobalBatch(NamedTuple):
    """A step is `accumulation` micro-batches, each cut into one contiguous slice of `batch_size` a rank."""

    batch_size: int
    accumulation: int
    rank: int
    world_size: int

    @classmethod
    def of(cls, batch_size: int, grad_accum_steps: int, ranks: Ranks) -> GlobalBatch:
        """Return the global batch of a user's arguments, or refuse them."""
        batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        accumulation = checks.integer("grad_accum_steps", grad_accum_steps, 1)
        batch = cls(batch_size, accumulation, ranks.rank, ranks.world_size)
        checks.integer("batch_size * world_size * grad_accum_steps", batch.size, 1, _MAX_GLOBAL_BATCH)
        return batch

    @property
    def micro_batch(self) -> int:
        """The samples in one batch of every rank."""
        return self.batch_size * self.world_size

    @property
    def size(self) -> int:
        return self.micro_batch * self.accumulation

    def drawn(self, repeats: int, at: str = "") -> int:
        """Return how many samples a step draws if it gives each so many times. An error ends with `at`."""
        if self.size % repeats:
            raise ValueError(
                "the global batch, batch_size * world_size * grad_accum_steps, must be a multiple of "
                f"repeats ({repeats}); found {self.size}{at}"
            )
        return self.size // repeats

    def steps_per_epoch(self, given: int | None, samples: int) -> int:
        """Return the user's number, checked, or else the steps that so many samples fill."""
        steps = -(-samples // self.size) if given is None else given
        return checks.integer("steps_per_epoch", steps, 1, MAX_POSITION // 2 // self.size)

    def rank_slice(self, position: int) -> RankSlice:
        """Return this rank's positions, from one at which a micro-batch begins."""
        return RankSlice(position + self.rank * self.batch_size, self.batch_size, self.micro_batch)

    def advice(self, saved: Any) -> str:
        """Return how to get the global batch that a refused state has, if that can be said."""
        slices = self.world_size * self.accumulation
        if not isinstance(saved, int) or saved == self.size or saved < 1:
            return ""
        setting = f"world_size={self.world_size} and grad_accum_steps={self.accumulation}"
        if saved % slices:
            return f". With {setting}, no batch_size gives a global batch of {saved}"
        return f". With {setting}, batch_size={saved // slices} would fit"

    def check_boundary(self, position: int) -> None:
        """Refuse a saved position that lies inside a micro-batch."""
        if position % self.micro_batch:
            raise ValueError(
                f"state was saved {position % self.size} samples into a step, which is not a "
                f"whole number of micro-batches of {self.micro_batch}; save between steps to change "
                "batch_size or world_size"
            )
