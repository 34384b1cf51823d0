"""Ranks that share each batch."""

from __future__ import annotations

import numpy as np

from gpusampler.blend.stream import BlendStream
from gpusampler.deals.rotated import Deal, Seats, parts_of
from gpusampler.runtime.readahead import Block


class Split(Deal):
    """Cuts the samples of each micro-batch into one equal slice a rank, across the bounds of its items.

    With one group of 8 a micro-batch, rank 1 of 2 gets that group's samples 4 to 7.
    """

    def slots_a_batch(self, stream: BlendStream, step: int) -> int:
        return Deal(1, self.accumulation).slots_a_batch(stream, step)

    def draw(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Block:
        micro_batch, rank = np.divmod(seats.first + seats.stride * np.arange(count), self.world_size)
        first, last = micro_batch[[0, -1]].tolist()
        whole = Deal(1, self.accumulation).draw(stream, seed, step, Seats(first), last - first + 1)
        sizes = np.broadcast_to(whole.sizes or 1, whole.batches)
        own = micro_batch[micro_batch < first + whole.batches] - first
        each = sizes[own] // self.world_size
        starts = (sizes.cumsum() - sizes)[own] + rank[: len(own)] * each
        return parts_of(stream, whole.indices, starts, starts + each)
