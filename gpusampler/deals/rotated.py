"""The interface of a deal, and the usual one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpusampler.backends.base import Array
from gpusampler.blend.state import Dealt
from gpusampler.blend.stream import BlendStream
from gpusampler.items.base import Drawn
from gpusampler.runtime.readahead import Block
from gpusampler.streams.base import RankSlice


class Seats(NamedTuple):
    """Every `stride`-th batch from number `first`. Batches count through ranks, micro-batches and steps."""

    first: int = 0
    stride: int = 1

    def before(self, batch: int) -> int:
        """Return how many of them come before a batch."""
        return -(-(batch - self.first) // self.stride)

    def slots(self, each: int) -> RankSlice:
        """Return their slots, where a batch has `each`."""
        return RankSlice(self.first * each, each, self.stride * each)


@dataclass(frozen=True)
class Deal:
    """Maps a step's slots to its batches. This one, which others subclass, cuts them up in order.

    On 2 ranks with 2 micro-batches, rank 1 gets the slots 2, 3 and then 6, 7 of a step of 8. The stream has
    rotated the step by a random amount, so no rank favours a source.
    """

    world_size: int
    accumulation: int

    @property
    def batches(self) -> int:
        """The batches of all ranks in a step."""
        return self.world_size * self.accumulation

    def identity(self, stream: BlendStream) -> str:
        """Return what a state must match: all of the deal that decides which samples a step has."""
        return ""

    def dealt(self, stream: BlendStream, step: int) -> Dealt:
        """Return what a state must know of how its own step is dealt."""
        return Dealt()

    def stretch(self, stream: BlendStream, step: int) -> range:
        """Return the steps that share their items with a step."""
        return range(step, step + 1)

    def slots_a_batch(self, stream: BlendStream, step: int) -> int:
        return max(stream.history.sizes.at(step)[0] * stream.repeats // self.batches, 1)

    def draw(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Block:
        """Queue the batches in up to `count` seats, which count from the start of a step.

        It may stop early, at the end of any step.
        """
        each, stop = self.slots_a_batch(stream, step), stream.history.sizes.at(step)[1]
        drawn = self.pick(stream, seed, step, seats, min(count, seats.before((stop - step) * self.batches)))
        indices, ends = stream.expand(seed, drawn)
        sizes = each if ends is None else np.diff(ends[each - 1 :: each], prepend=0).tolist()
        return Block(indices, sizes, len(drawn.items) // each)

    def pick(self, stream: BlendStream, seed: int, step: int, seats: Seats, count: int) -> Drawn:
        """Queue the items of those batches, whose steps are all as large."""
        each = self.slots_a_batch(stream, step)
        return stream.draw(seed, step, seats.slots(each), count * each)

    def filler(self, stream: BlendStream, seed: int, step: int) -> range:
        """Return which of a step's batches only repeat a sample."""
        return range(0)

    def whole_steps(self, stream: BlendStream, seed: int, step: int, count: int) -> tuple[Tensor, Array]:
        """Return the indices of all ranks in `count` steps, and a row of the batches' sizes for each step."""
        blocks: list[Block] = []
        while left := count * self.batches - sum(block.batches for block in blocks):
            blocks.append(self.draw(stream, seed, step + count - left // self.batches, Seats(), left))
        sizes = np.concatenate([np.broadcast_to(block.sizes or 1, block.batches) for block in blocks])
        indices = stream.backend.join([each.indices for each in blocks]) if blocks[1:] else blocks[0].indices
        return indices, sizes.reshape(count, -1)


def parts_of(stream: BlendStream, indices: Tensor, starts: Array, stops: Array) -> Block:
    """Return batches that are ranges of some indices."""
    parts = [indices[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return Block(stream.backend.join(parts), (stops - starts).tolist(), len(parts))
